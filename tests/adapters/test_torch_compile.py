"""Whatever compiled with flashinfer alone still does, in as many graphs, with the same result."""

import pytest
import torch

import fib_apply
from tests.attention import Problem
from tests.substitution import DEVICE, normal, substituting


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


@pytest.mark.usefixtures("flashinfer")
@pytest.mark.parametrize(("step", "fullgraph"), [(norms, True), (norms, False), (attention, False)])
def test_same_as_without_fib_apply(step, fullgraph, caplog):
    fib_apply.uninstall()
    try:
        expected, expected_operations = compile_and_run(step, fullgraph)
    finally:
        fib_apply.install()
    with substituting(), fib_apply.enable_tracing():
        got, operations = compile_and_run(step, fullgraph)
    if expected_operations is None:
        assert DEVICE == "cuda" and type(got) is type(expected)
        pytest.skip(f"flashinfer alone does not compile: {expected!r:.300}")
    assert sum(operations, []) == sum(expected_operations, [])  # noqa: RUF017
    torch.testing.assert_close(got, expected)
    assert not [record for record in caplog.records if record.name == "fib_apply"]
