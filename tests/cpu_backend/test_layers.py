"""What the layers' stand-ins refuse. tests/adapters holds their results to float64, as `stock`."""

import pytest
import torch


def half(*shape):
    return torch.randn(shape).half()


@pytest.mark.parametrize(
    ("x", "weight", "complaint"),
    [
        (torch.ones(2, 64), torch.ones(64), "dtype"),
        (half(2, 64), torch.ones(64), "dtype"),
        (half(2, 64), half(32), "size 64"),
        (half(64), half(64), "2D"),
        (half(2, 128)[:, ::2], half(64), "contiguous"),
    ],
)
def test_a_norm_rejects_bad_input_before_any_write(flashinfer, x, weight, complaint):
    residual = torch.zeros_like(x)
    with pytest.raises(RuntimeError, match=complaint):
        flashinfer.rmsnorm(x, weight, out=residual)
    with pytest.raises(RuntimeError, match=complaint):
        flashinfer.fused_add_rmsnorm(x, residual, weight)
    assert not residual.any()


def test_an_append_rejects_another_dtype(flashinfer):
    (k, v), cache = half(2, 1, 2, 64).bfloat16(), half(1, 2, 4, 2, 64)
    zero, indptr = torch.tensor([0]), torch.tensor([0, 1])
    with pytest.raises(RuntimeError, match="dtype"):
        flashinfer.append_paged_kv_cache(k, v, zero, zero, cache, zero, indptr, zero + 1)


def test_an_activation_rejects_a_view(flashinfer):
    with pytest.raises(RuntimeError, match="contiguous"):
        flashinfer.silu_and_mul(half(3, 64)[:, :32])


def test_a_missing_kernel_is_named(flashinfer):
    with pytest.raises(NotImplementedError, match="has no unheard_of"):
        flashinfer.norm.get_norm_module().unheard_of()


def test_autograd_does_not_see_a_kernel(flashinfer):
    assert not flashinfer.rmsnorm(half(2, 64), torch.nn.Parameter(half(64))).requires_grad


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
def test_norms_compile_into_one_graph(flashinfer):
    def layer(x, residual, weight):
        flashinfer.fused_add_rmsnorm(x, residual, weight)
        return flashinfer.rmsnorm(x, weight)

    eager = [half(4, 64), half(4, 64), half(64)]
    traced = [tensor.clone() for tensor in eager]
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close([compiled(*traced), *traced], [layer(*eager), *eager])
