"""Where the ROCm port departs from upstream: ops that it lacks, and aiter on its main branch."""

import sys

import pytest
import torch

import fib_apply
from tests.attention import Problem
from tests.substitution import assert_declined, normal, substituting
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = on_the_cpu_back_end


@pytest.mark.parametrize(("error", "lines"), [("ImportError", 0), ("RuntimeError", 1)])
def test_a_submodule_that_raises_costs_only_its_own_ops(
    flashinfer, stock, tmp_path, caplog, error, lines
):
    (tmp_path / "decode.py").write_text(f"raise {error}('not ported')")
    stock.setattr(flashinfer, "__path__", [str(tmp_path), *flashinfer.__path__])
    stock.delitem(sys.modules, "flashinfer.decode")
    stock.delattr(flashinfer.norm, "fused_add_rmsnorm")
    fib_apply.install()
    with substituting() as tally:
        flashinfer.rmsnorm(normal(2, 128), normal(128))
    assert tally.hits == 1
    assert caplog.text.count("not ported") == len(caplog.records) == lines
    with pytest.raises(Exception, match="not ported"):
        __import__("flashinfer.decode")


def test_rmsnorm_asked_of_aiter_is_declined(flashinfer, stock):
    native = flashinfer.norm.rmsnorm

    def rmsnorm(input, weight, eps=1e-6, out=None, enable_pdl=None, backend="auto"):
        return input * weight if backend == "aiter" else native(input, weight, eps, out)

    stock.setattr(flashinfer.norm, "rmsnorm", rmsnorm)
    fib_apply.install()
    x, weight = normal(2, 128), normal(128)
    with substituting() as tally:
        flashinfer.norm.rmsnorm(x, weight, backend="auto")
    assert tally.hits == 1
    assert_declined(
        lambda: flashinfer.norm.rmsnorm(x, weight, backend="aiter"), "backend was given"
    )


def test_decode_is_declined_when_plan_resolves_auto_to_aiter(flashinfer, monkeypatch):
    get_module = flashinfer.decode.get_batch_decode_module

    def scenario():
        problem = Problem(dtype=torch.float16)
        wrapper = problem.wrapper(backend="auto")

        def choose_aiter(*arguments):
            wrapper._backend = "aiter"
            return get_module(*arguments)

        monkeypatch.setattr(flashinfer.decode, "get_batch_decode_module", choose_aiter)
        return problem.planned(wrapper).run(problem.q, problem.cache)

    assert_declined(scenario, "the back end is aiter")
