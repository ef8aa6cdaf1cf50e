"""Merging captured calls. A list of launches stands in for the GPU's graph; the kernels are real.

`tests/gpu/test_fusion.py` has the same with real graphs.
"""

import contextlib
import functools
import itertools
import weakref

import pytest
import torch

import fib_apply
from fib_apply import hardware
from fib_apply.adapters.fused import overlap
from fib_apply.data import TraceSet
from fib_apply.dispatch import active, capture, fusion, graph_nodes
from fib_apply.evidence.failures import switched_off
from fib_apply.kernels.launch import launcher
from tests import chains
from tests.substitution import shipped, substituting
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = on_the_cpu_back_end


class Graph:
    """Like a real one, it holds addresses, and keeps no tensor alive unless told to."""

    numbers = itertools.count()

    def __init__(self):
        self.number, self.nodes = next(self.numbers), []

    def replay(self):
        for node in self.nodes:
            node()


@pytest.fixture
def capturing(monkeypatch):
    """`with capturing() as graph`. Inside, `CALLS` launch into that graph."""
    graphs, ordinary = [], launcher._ordinary

    @contextlib.contextmanager
    def capturing():
        graphs.append(Graph())
        try:
            yield graphs[-1]
        finally:
            graphs.pop()

    def deferring(launches):
        launch = ordinary(launches)
        return lambda *tensors: graphs[-1].nodes.append(functools.partial(launch, *tensors))

    def tip(device):
        count = len(graphs[-1].nodes)
        return graph_nodes.Tip(graphs[-1].number, count, (count - 1,))

    def replace(device, node, launch):
        with capturing() as apart:
            launch()
        (graphs[-1].nodes[node],) = apart.nodes

    def replay_once(device, work):
        with capturing() as apart:
            work()
        apart.replay()

    monkeypatch.setattr(launcher, "_ordinary", deferring)
    for function in (tip, replace, replay_once):
        monkeypatch.setattr(graph_nodes, function.__name__, function)
    monkeypatch.setattr(fusion, "_tip", tip)
    monkeypatch.setattr(capture, "aside", lambda device: contextlib.nullcontext())
    import flashinfer  # noqa: F401

    with substituting(checked=True):
        yield capturing
    switched_off.clear()


def captured_call(name, *args, **kwargs):
    site = next(each for each in active.sites if each.adapter.name == name)
    key, context, tensors = site.read(*args, **kwargs)
    call = site.adapter.describe(key)
    site.adapter.check(call, tensors)
    serve = shipped()(call).captured.prepare(site.adapter, call, context, tensors)
    return fusion.merging(site.adapter, call, serve)(context, *tensors)


CALLS = {name: functools.partial(captured_call, name) for name in chains.EXACT}


@pytest.mark.parametrize("chain", chains.CHAINS)
def test_a_chain_becomes_one_launch_that_writes_all_that_its_calls_write(capturing, chain):
    tensors, state = chains.layer(3), torch.random.get_rng_state()
    expected = chain(chains.EXACT, chains.copy_of(tensors))
    hits = fib_apply.stats()["hits"]
    with capturing() as graph:
        got = chain(CALLS, tensors)
    assert len(graph.nodes) == 1
    assert fib_apply.stats()["hits"] - hits == chains.CHAINS[chain] - 1
    assert torch.equal(state, torch.random.get_rng_state())
    graph.replay()
    chains.assert_alike(got, expected)


def test_a_foreign_op_in_between_keeps_its_place(capturing):
    tensors = chains.layer(1)
    copies = chains.copy_of(tensors)
    expected = chains.projection(chains.EXACT, copies, copies["x"].neg_)
    with capturing() as graph:
        got = chains.projection(CALLS, tensors, lambda: graph.nodes.append(tensors["x"].neg_))
    assert len(graph.nodes) == 3
    graph.replay()
    chains.assert_alike(got, expected)


def test_calls_that_do_not_feed_one_another_or_are_in_two_graphs_stay_apart(capturing):
    t = chains.layer(1)
    with capturing() as first:
        CALLS["fused_add_rmsnorm"](t["x"], t["residual"], t["gain"], chains.EPS)
        CALLS["linear"](t["residual"], t["up"], t["bias"])
        CALLS["fused_add_rmsnorm"](t["x"], t["residual"], t["gain"], chains.EPS)
    with capturing() as second:
        second.nodes += first.nodes
        CALLS["linear"](t["x"], t["up"], t["bias"])
    assert (len(first.nodes), len(second.nodes)) == (3, 4)


def test_an_output_that_lies_on_an_earlier_input_is_not_merged(capturing):
    t = chains.layer(1)
    with capturing() as graph:
        product = CALLS["linear"](t["x"], t["up"], None)
        CALLS["silu_and_mul"](product, out=t["x"][:, :64])
    assert len(graph.nodes) == 2


def test_a_node_that_does_not_change_fails_the_check(capturing, monkeypatch, caplog):
    monkeypatch.setattr(graph_nodes, "replace", lambda *_: None)
    tensors = chains.layer(1)
    expected = chains.head_norms(chains.EXACT, chains.copy_of(tensors))
    with capturing() as graph:
        got = chains.head_norms(CALLS, tensors)
    assert len(graph.nodes) == 3
    assert "is not that of the separate calls" in caplog.text
    graph.replay()
    chains.assert_alike(got, expected)


def test_a_call_that_may_yet_be_merged_keeps_no_tensor_alive(capturing):
    t = chains.layer(1)
    with capturing() as graph:
        CALLS["linear"](t["x"], t["up"], None)
    weights = weakref.ref(t.pop("up").untyped_storage())
    graph.nodes.clear()
    assert weights() is None


def test_overlap_is_never_missed_and_views_of_one_row_are_apart():
    whole = torch.arange(96).view(4, 24)
    views = [whole[a:b, c:d] for a, b in [(0, 4), (1, 2), (2, 4)] for c, d in [(0, 8), (8, 24)]]
    views += [whole.view(-1)[20:30], whole.view(8, 12)[1:3]]
    for a, b in itertools.product(views, views):
        assert overlap(a, b) or not torch.isin(a, b).any()
    assert not overlap(views[0], views[1])


def test_tracing_records_each_chain_and_at_no_more_rows_than_it_serves(monkeypatch, tmp_path):
    import flashinfer

    monkeypatch.setattr(fusion, "follows", lambda adapter, _: fusion.chains_of(adapter))
    monkeypatch.setenv("FIB_PATCH_TORCH", "1")
    assert not hardware.capturing(hardware.CPU_INDEX)
    with fib_apply.enable_tracing(tmp_path):
        calls = {name: getattr(flashinfer, name, torch.nn.functional.linear) for name in CALLS}
        for chain in (chains.mlp, chains.head_norms):
            chain(calls, chains.layer(8))
    dataset = TraceSet.from_path(tmp_path)
    fused = [name for name, each in dataset.definitions.items() if each.op_type == "fused"]
    rows = {name: min(dataset.workloads[name][0].workload.axes.values()) for name in fused}
    assert rows == {
        "add_rmsnorm_gemm_n128_k512": 4,
        "add_rmsnorm_gemm_silu_and_mul_n128_k512": 4,
        "gemm_silu_and_mul_n128_k512": 8,
        "qk_rmsnorm_h4_kv2_d64": 8,
        "qk_rmsnorm_rope_h4_kv2_d64": 8,
    }
