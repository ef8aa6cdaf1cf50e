"""Merging calls in real graphs."""

import functools

import pytest
import torch

import fib_apply
from fib_apply import ops
from fib_apply.dispatch import graph_nodes
from fib_apply.evidence.table import Table
from tests import chains
from tests.substitution import shipped, substituting


@pytest.fixture
def calls(monkeypatch, request):
    """The application's functions, with a configuration of every shipped kernel forced."""
    import flashinfer

    monkeypatch.setenv("FIB_PATCH_TORCH", "1")
    monkeypatch.setattr(Table, "measured_kinds", lambda *_: set(ops.kinds()))
    with substituting(shipped(getattr(request, "param", 0)), checked=True):
        yield {name: getattr(flashinfer, name, torch.nn.functional.linear) for name in chains.EXACT}


def captured(work, warm_up):
    """The graph, what `work` returned, and how many nodes it made."""
    for _ in range(3):
        warm_up()
        fib_apply.wait_for_builds()
    graph, device = torch.cuda.CUDAGraph(), torch.cuda.current_device()
    with torch.cuda.graph(graph):
        before = graph_nodes.tip(device).count
        returned = work()
        count = graph_nodes.tip(device).count - before
    return graph, returned, count


def run(chain, calls, tensors, between=lambda: None):
    warm_up = functools.partial(chain, calls, chains.copy_of(tensors))
    return captured(lambda: chain(calls, tensors, between), warm_up)


@pytest.mark.parametrize("calls", [0, 1], indirect=True)
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("chain", chains.CHAINS)
def test_a_chain_is_one_node_and_right_on_new_values(calls, chain, rows):
    make = functools.partial(chains.layer, rows, 1024, 3072, (16, 8), 128)
    graph, got, nodes = run(chain, calls, tensors := make())
    assert nodes == 1
    for _ in range(3):
        fresh = make()
        for name, values in fresh.items():
            tensors[name].copy_(values)
        graph.replay()
        chains.assert_alike(got, chain(chains.EXACT, fresh))


def test_past_four_rows_the_norm_stays_apart(calls):
    _, _, nodes = run(chains.mlp, calls, chains.layer(16, 1024, 3072))
    assert nodes == 2


@pytest.mark.parametrize("where", ["here", "on a side stream", "joined later"])
def test_a_foreign_op_in_between_keeps_its_place(calls, where):
    tensors, side = chains.layer(1, 1024, 3072), torch.cuda.Stream()
    copies, seen = chains.copy_of(tensors), torch.empty_like(tensors["x"])
    expected = chains.projection(chains.EXACT, copies)

    def between():
        if where == "here":
            return seen.copy_(tensors["x"])
        side.wait_stream(main := torch.cuda.current_stream())
        with torch.cuda.stream(side):
            seen.copy_(tensors["x"])
        return where == "on a side stream" and main.wait_stream(side)

    def work():
        returned = chains.projection(calls, tensors, between)
        if where == "joined later":
            torch.cuda.current_stream().wait_stream(side)
        return returned

    graph, got, nodes = captured(work, lambda: chains.projection(calls, chains.copy_of(tensors)))
    graph.replay()
    assert nodes == 3
    chains.assert_alike([*got, seen], [*expected, expected[0]])


def test_a_result_is_not_put_where_an_earlier_call_read(calls):
    """The input is freed between the calls, and is the very size of the activation."""
    t = chains.layer(16, 1024, 1024)

    def work(call=calls):
        x = t["x"] * 2
        address, product = x.data_ptr(), call["linear"](x, t["up"], None)
        del x
        return address, product, call["silu_and_mul"](product)

    graph, (address, *got), nodes = captured(work, work)
    graph.replay()
    assert nodes == 2
    assert got[1].data_ptr() != address
    chains.assert_alike(got, work(chains.EXACT)[1:])


def test_long_replays_beside_other_work_never_vary(calls):
    """Sixteen layers feed one another, in two graphs that replay at once."""
    graphs = []
    for _ in range(2):
        t = chains.layer(2, 1024, 1024)

        def layers(t=t):
            x, residual = t["x"] * 1, t["residual"] * 1
            for _ in range(16):
                *_, x = chains.mlp(calls, t | {"x": x, "residual": residual})
            return x, residual

        graph, got, nodes = captured(layers, layers)
        graph.replay()
        assert nodes == 2 + 16
        first, wrong = [x.clone() for x in got], torch.zeros((), dtype=torch.int64, device="cuda")
        graphs.append((graph, torch.cuda.Stream(), got, first, wrong, t))
    torch.cuda.synchronize()
    for _ in range(5000):
        for graph, stream, got, first, wrong, _ in graphs:
            with torch.cuda.stream(stream):
                graph.replay()
                wrong += (got[0] != first[0]).sum() + (got[1] != first[1]).sum()
    torch.cuda.synchronize()
    assert [each[4].item() for each in graphs] == [0, 0]
