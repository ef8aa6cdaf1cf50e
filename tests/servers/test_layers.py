"""vLLM's and aiter's products and norms against float64. Without ROCm they are stand-ins."""

import pytest
import torch

from tests.adapters.shared import expecting
from tests.attention import assert_output
from tests.servers.calls import function
from tests.servers.stand_ins.server_maths import norm
from tests.substitution import assert_declined, normal


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("name", "shape", "call"),
    [
        ("vllm_wvsplitk", (3,), lambda f, x, weight, bias: f(weight, x, 304, bias)),
        ("vllm_wvsplitkrc", (12,), lambda f, x, weight, bias: f(x, weight, 256, bias)),
        ("aiter_gemm_a16w16", (2, 3), lambda f, x, w, bias: f(x, w, bias=bias, otype=x.dtype)),
    ],
)
def test_a_product(name, shape, call, biased):
    x, weight, bias = normal(*shape, 64), normal(32, 64), normal(32) if biased else None
    exact = x.double() @ weight.double().T + (bias if biased else 0)
    with expecting(hits=1):
        assert_output(call(function(name), x, weight, bias), exact)


@pytest.mark.parametrize("name", ["aiter_rms_norm", "aiter_rmsnorm2d"])
def test_a_norm(name):
    x, weight = normal(3, 128, scale=0.003), normal(128)
    with expecting(hits=1):
        assert_output(function(name)(x, weight, 1e-5), norm(x, weight, 1e-5))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_norm_after_adding(in_place):
    x, residual, weight = normal(3, 128), normal(3, 128), normal(128)
    before, total = (x.clone(), residual.clone()), x.double() + residual
    out, summed = (x, residual) if in_place else (normal(3, 128), normal(3, 128))
    add = function("aiter_rmsnorm2d_with_add")
    with expecting(hits=1):
        assert add(out, x, residual, summed, weight, 1e-5, gemma_norm=False) is None
    assert_output(out, norm(total, weight, 1e-5))
    assert summed.equal(total.bfloat16())
    assert in_place or (x.equal(before[0]) and residual.equal(before[1]))


def shuffled():
    weight = normal(32, 64)
    weight.is_shuffled = True
    return function("aiter_gemm_a16w16")(normal(2, 64), weight)


DECLINED = {
    "the weights are shuffled": shuffled,
    "the output has another dtype": lambda: function("aiter_gemm_a16w16")(
        normal(2, 64), normal(32, 64), None, torch.float32
    ),
    "vLLM's kernel is for another number of rows": lambda: function("vllm_wvsplitk")(
        normal(32, 64), normal(6, 64), 304
    ),
    "use_model_sensitive_rmsnorm was given": lambda: function("aiter_rms_norm")(
        normal(2, 64), normal(64), 1e-5, 1
    ),
    "gemma_norm was given": lambda: function("aiter_rmsnorm2d_with_add")(
        *(normal(2, 64) for _ in range(4)), normal(64), 1e-5, True
    ),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_no_kernel_honours_is_declined(reason):
    assert_declined(DECLINED[reason], reason)


def test_a_call_is_reached_inside_a_servers_custom_op_in_a_compiled_graph():
    @torch.library.custom_op("server::linear", mutates_args=())
    def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return function("vllm_wvsplitk")(weight, x, 304)

    linear.register_fake(lambda x, weight: x.new_empty(len(x), len(weight)))
    model = torch.compile(lambda x, w: linear(-x, w), backend="aot_eager", fullgraph=True)
    x, weight = normal(2, 64), normal(32, 64)
    function("vllm_wvsplitk")
    with expecting(hits=1):
        assert_output(model(x, weight), -x.double() @ weight.double().T)
