"""Norms, activations and RoPE compile as custom ops. The rest compiles as without fib_apply."""

import contextlib

import pytest
import torch

import fib_apply
from fib_apply.adapters.base import adapters
from fib_apply.bench.checks.checker import Checker
from fib_apply.bench.harness.through_adapter import AdapterHarness
from fib_apply.candidates.candidate import Choice
from fib_apply.data import TraceSet
from fib_apply.ops.sizes import Case
from tests.adapters.shared import expecting
from tests.attention import Problem
from tests.compiled import assert_as_eager, layer_and_inputs
from tests.substitution import DEVICE, normal, substituting

LAYERS = ("rmsnorm", "layernorm", "activation", "rope")
COMPILED = [
    name
    for name, each in adapters().items()
    if each.op_class.op_type in LAYERS and not each.host.lazy
]
pytestmark = pytest.mark.usefixtures("flashinfer")


@pytest.fixture(autouse=True)
def _afresh():
    torch.compiler.reset()


def compile_and_run(step, fullgraph):
    """The results of two calls, and the operations in the graphs; or the error."""
    operations = []

    def backend(graph, _inputs):
        operations.append([str(node.target) for node in graph.graph.nodes if "call" in node.op])
        return graph.forward

    torch.compiler.reset()
    torch.manual_seed(0)
    compiled = torch.compile(step(), backend=backend, fullgraph=fullgraph)
    try:
        return [compiled(normal(3, 1024)) for _ in range(2)], operations
    except Exception as error:
        return error, None


def norms():
    import flashinfer

    weight = normal(1024)

    def step(x):
        residual = x * 2
        x = flashinfer.rmsnorm(x + 1, weight, 1e-5)
        flashinfer.fused_add_rmsnorm(x, residual, weight, 1e-5)
        return x * 2, residual

    return step


def attention():
    problem = Problem()
    wrapper, cache = problem.planned(), problem.cache
    wrapper.run(problem.q, cache)  # a process's first run fills flashinfer's cache of ALiBi slopes
    return lambda x: wrapper.run((x + 1).view(3, 8, 128), cache) * 2


@pytest.mark.parametrize(
    ("step", "fullgraph", "on"),
    [(norms, True, False), (norms, False, False), (attention, False, True)],
)
def test_same_as_without_fib_apply(step, fullgraph, on, caplog):
    fib_apply.uninstall()
    try:
        expected, expected_operations = compile_and_run(step, fullgraph)
    finally:
        fib_apply.install()
    with contextlib.ExitStack() as toggles:
        for toggle in (substituting, fib_apply.enable_tracing) * on:
            toggles.enter_context(toggle())
        got, operations = compile_and_run(step, fullgraph)
    if expected_operations is None:
        assert DEVICE == "cuda" and type(got) is type(expected)
        pytest.skip(f"flashinfer alone does not compile: {expected!r:.300}")
    assert sum(operations, []) == sum(expected_operations, [])  # noqa: RUF017
    torch.testing.assert_close(got, expected)
    assert not [record for record in caplog.records if record.name == "fib_apply"]


@pytest.mark.parametrize("name", COMPILED)
def test_each_function_is_substituted_in_one_graph(name):
    op = adapters()[name].op_class.samples()[0][0]
    with expecting(hits=1):
        harness = AdapterHarness(op, adapters()[name].usual_forms()[0], Case(2))
        (args, kwargs), function = harness.setup.calls[0], harness.site.wrapper
        step = torch.compile(lambda: function(*args, **kwargs), backend="aot_eager", fullgraph=True)
        Checker().check(harness, step)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"backend": "aot_eager"},
        pytest.param({"mode": "reduce-overhead"}, marks=pytest.mark.exhaustive),
    ],
    ids=["aot_eager", "inductor"],
)
def test_one_dynamic_graph_serves_every_size_and_writes_in_place(options):
    layer, inputs = layer_and_inputs()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, **options)
    with substituting() as tally:
        assert_as_eager(layer, compiled, inputs(3))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_as_eager(layer, compiled, inputs(5))
    assert (tally.hits, tally.misses, tally.declined) == (20, 0, {})


def test_compiled_calls_are_traced_and_a_miss_is_flashinfers(dataset_path):
    layer, inputs = layer_and_inputs()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    with substituting(lambda _: Choice()) as tally:
        with fib_apply.enable_tracing():
            compiled(*inputs(3))
        assert_as_eager(layer, compiled, inputs(3))
    assert (tally.hits, tally.misses) == (0, 15)
    assert set(TraceSet.from_path(dataset_path).workloads) == {
        "fused_add_rmsnorm_h256_eps1e-05",
        "rmsnorm_h256",
        "rope_with_cos_sin_cache_h2_kv1_d64",
        "silu_and_mul_i128",
    }


def test_a_call_that_needs_gradients_compiles_as_before(flashinfer):
    weight = torch.nn.Parameter(normal(1024))
    with substituting():
        step = lambda: lambda x: flashinfer.rmsnorm(x, weight)  # noqa: E731
        _, with_gradients = compile_and_run(step, False)
        with torch.no_grad():
            _, without = compile_and_run(step, True)
    assert without == [["fib_apply.rmsnorm.default"]] and "fib_apply" not in str(with_gradients)
