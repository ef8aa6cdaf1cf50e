import pytest
import torch

DTYPES = [torch.float16, torch.bfloat16]


def exact_norm(x, weight, eps):
    x = x.double()
    return x / ((x * x).sum(-1, keepdim=True) / x.shape[-1] + eps).sqrt() * weight.double()


def half(*shape):
    return torch.randn(shape).half()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "bias", "rows"),
    [("rmsnorm", 0, (5,)), ("rmsnorm", 0, (5, 3)), ("gemma_rmsnorm", 1, (5,))],
    ids=["rows", "per_head", "gemma"],
)
def test_norm_of_a_strided_view(flashinfer, assert_rounded_once, dtype, name, bias, rows):
    x = (torch.randn(*rows, 192) * 0.01).to(dtype)[..., 64:128]  # Small, so that eps matters.
    weight = torch.randn(64).to(dtype)
    result = getattr(flashinfer, name)(x, weight, 1e-4)
    assert_rounded_once(result, exact_norm(x, weight.double() + bias, 1e-4))


def test_out_may_be_the_input(flashinfer, assert_rounded_once):
    x, weight = half(3, 64), half(64)
    expected = exact_norm(x, weight, 1e-6)
    assert flashinfer.rmsnorm(x, weight, out=x) is x
    assert_rounded_once(x, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "bias"), [("fused_add_rmsnorm", 0), ("gemma_fused_add_rmsnorm", 1)]
)
def test_fused_add_normalises_the_unrounded_sum(flashinfer, assert_rounded_once, dtype, name, bias):
    x, residual = torch.randn(2, 5, 64).to(dtype)
    weight = torch.randn(64).to(dtype)
    total = x.double() + residual.double()
    assert getattr(flashinfer, name)(x, residual, weight, 1e-2) is None
    assert_rounded_once(residual, total)
    assert_rounded_once(x, exact_norm(total, weight.double() + bias, 1e-2))


def test_autograd_does_not_see_the_kernel(flashinfer):
    assert not flashinfer.rmsnorm(half(2, 64), torch.nn.Parameter(half(64))).requires_grad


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
def test_bad_input_is_rejected_before_any_write(flashinfer, x, weight, complaint):
    residual = torch.zeros_like(x)
    with pytest.raises(RuntimeError, match=complaint):
        flashinfer.rmsnorm(x, weight, out=residual)
    with pytest.raises(RuntimeError, match=complaint):
        flashinfer.fused_add_rmsnorm(x, residual, weight)
    assert not residual.any()


def test_a_missing_kernel_is_named(flashinfer):
    with pytest.raises(NotImplementedError, match="has no unheard_of"):
        flashinfer.norm.get_norm_module().unheard_of()


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
def test_compiles_into_one_graph(flashinfer):
    def layer(x, residual, weight):
        flashinfer.fused_add_rmsnorm(x, residual, weight)
        return flashinfer.rmsnorm(x, weight)

    eager = [half(4, 64), half(4, 64), half(64)]
    traced = [tensor.clone() for tensor in eager]
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close([compiled(*traced), *traced], [layer(*eager), *eager])
