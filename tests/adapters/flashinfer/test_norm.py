"""The contract of the norms: each rule is honoured, or declined."""

import inspect

import pytest
import torch

from tests.adapters.shared import expecting
from tests.substitution import DEVICE, assert_declined, normal

WIDTH = 256
both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
# Gemma's forms scale by one more than the weight.
both_forms = pytest.mark.parametrize(("prefix", "bias"), [("", 0), ("gemma_", 1)])
has_layernorm = pytest.mark.skipif(bool(torch.version.hip), reason="the ROCm port has no kernel")


def exact(rows, weight, eps=1e-6):
    rows = rows.double()
    return rows / (rows.square().mean(-1, keepdim=True) + eps).sqrt() * weight.double()


def assert_rounded_once(got, expected):
    """Half a unit in the last place, and float32's own error in the sum."""
    limits = torch.finfo(got.dtype)
    slack = limits.smallest_normal * limits.eps
    torch.testing.assert_close(got.double(), expected, rtol=limits.eps / 2 + 1e-5, atol=slack)


@both_dtypes
@pytest.mark.parametrize("width", [WIDTH, 1001, 5376])
def test_returns_a_new_tensor(flashinfer, one_call, dtype, width):
    x, weight = normal(3, width, dtype=dtype), normal(width, dtype=dtype)
    before = x.clone()
    assert_rounded_once(flashinfer.rmsnorm(x, weight), exact(before, weight))
    assert x.equal(before)


@pytest.mark.parametrize("eps", [1e-6, 1e-5, 0.25, 0])
def test_eps(flashinfer, one_call, eps):
    x, weight = normal(3, WIDTH, scale=1e-3), normal(WIDTH)
    assert_rounded_once(flashinfer.norm.rmsnorm(x, weight, eps), exact(x, weight, eps))


def test_keywords_and_pdl(flashinfer, one_call):
    x, weight = normal(2, WIDTH, scale=1e-3), normal(WIDTH)
    got = flashinfer.rmsnorm(enable_pdl=False, eps=1e-4, weight=weight, input=x)
    assert_rounded_once(got, exact(x, weight, 1e-4))


def test_out_is_filled_and_returned(flashinfer, one_call):
    x, weight = normal(3, WIDTH), normal(WIDTH)
    wide = torch.zeros(3, 3 * WIDTH, dtype=x.dtype, device=DEVICE)
    left, out, right = wide.chunk(3, 1)
    assert flashinfer.rmsnorm(x, weight, out=out) is out
    assert_rounded_once(out, exact(x, weight))
    assert not left.any() and not right.any()


@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.view_as(x)], ids=["same", "view"])
def test_out_may_be_the_input(flashinfer, one_call, alias):
    x, weight = normal(3, WIDTH), normal(WIDTH)
    expected, out = exact(x, weight), alias(x)
    assert flashinfer.rmsnorm(x, weight, out=out) is out
    assert_rounded_once(x, expected)


@both_dtypes
@both_forms
def test_a_view_of_a_fused_projection(flashinfer, one_call, dtype, prefix, bias):
    x = normal(3, 3 * 1152, dtype=dtype, scale=1e-3).chunk(3, 1)[1]
    weight = normal(1152, dtype=dtype, scale=0.01)
    got = getattr(flashinfer, f"{prefix}rmsnorm")(x, weight, 1e-5)
    assert_rounded_once(got, exact(x, weight.double() + bias, 1e-5))


def test_a_parameter_as_weight(flashinfer, one_call):
    x, weight = normal(2, WIDTH), torch.nn.Parameter(normal(WIDTH))
    with torch.inference_mode():
        assert_rounded_once(flashinfer.rmsnorm(x, weight), exact(x, weight))


@both_dtypes
@both_forms
@pytest.mark.parametrize("strided", [False, True])
def test_fused_add_writes_both_in_place(flashinfer, one_call, dtype, prefix, bias, strided):
    wide, weight = normal(2, 4, 2 * WIDTH, dtype=dtype, scale=0.01), normal(WIDTH, dtype=dtype)
    x, residual = wide[:, :, :WIDTH] if strided else wide[:, :, :WIDTH].clone()
    beside, total = wide[:, :, WIDTH:].clone(), x.float() + residual.float()
    assert getattr(flashinfer, f"{prefix}fused_add_rmsnorm")(x, residual, weight, 1e-5) is None
    assert residual.equal(total.to(dtype))
    assert_rounded_once(x, exact(total, weight.double() + bias, 1e-5))  # of the unrounded sum
    assert wide[:, :, WIDTH:].equal(beside)


def test_one_shape_with_changing_strides(flashinfer):
    weight, wide = normal(WIDTH), normal(3, 4 * WIDTH)
    inputs = [wide[:, :WIDTH], normal(3, WIDTH), wide.view(6, -1)[:3, :WIDTH], wide[:, -WIDTH:]]
    with expecting(hits=8):
        for x in inputs * 2:
            assert_rounded_once(flashinfer.rmsnorm(x, weight), exact(x, weight))


@pytest.mark.skipif(bool(torch.version.hip), reason="the ROCm port takes matrices only")
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("tokens", "heads"), [(5, 7), (1, 3), (2, 1)])
def test_each_head_of_a_fused_projection(flashinfer, one_call, tokens, heads, in_place):
    fused, weight = normal(tokens, heads + 2, 128), normal(128)
    q, before = fused[:, :heads], fused.clone()
    got = flashinfer.rmsnorm(q, weight, out=q if in_place else None)
    assert got is q if in_place else got.is_contiguous()
    assert_rounded_once(got, exact(before[:, :heads], weight))
    assert fused[:, heads * in_place :].equal(before[:, heads * in_place :])


def test_gemma_takes_heads_only_where_flashinfer_does(flashinfer):
    if not getattr(flashinfer.norm, "_USE_CUDA_NORM", True):
        pytest.skip("this back end takes them")
    arguments = usual(input=normal(2, 3, WIDTH))
    assert_declined(lambda: flashinfer.gemma_rmsnorm(**arguments), "input is not a matrix")


def layer(width=WIDTH, **changed):
    gamma, beta = (normal(width, dtype=torch.float32) for _ in range(2))
    return {"input": normal(3, width), "gemma": gamma, "beta": beta, **changed}


@has_layernorm
@pytest.mark.parametrize(("width", "eps"), [(64, 1e-6), (1001, 0.25), (5376, 1e-5)])
def test_layernorm(flashinfer, one_call, width, eps):
    arguments = layer(width, input=normal(3, width) + 5)
    x, gamma, beta = (each.double() for each in arguments.values())
    expected = torch.nn.functional.layer_norm(x, [width], gamma, beta, eps)
    got = flashinfer.norm.layernorm(**arguments, eps=eps)
    torch.testing.assert_close(got.double(), expected, rtol=2**-8, atol=2e-5)


@has_layernorm
@pytest.mark.parametrize(
    ("reason", "changed"),
    [
        ("the dtype is not bfloat16", {"input": normal(3, WIDTH).half()}),
        ("input is not contiguous", {"input": normal(3, 2 * WIDTH)[:, :WIDTH]}),
        ("gamma has an unexpected dtype", {"gemma": normal(WIDTH)}),
        ("beta has an unexpected shape", {"beta": normal(WIDTH + 8).float()}),
    ],
)
def test_layernorm_declined(flashinfer, reason, changed):
    assert_declined(lambda: flashinfer.norm.layernorm(**layer(**changed)), reason)


class Subclass(torch.Tensor):
    pass


def usual(**changed):
    return {"input": normal(3, WIDTH), "weight": normal(WIDTH), **changed}


DECLINED = {
    "input is not a matrix": lambda: usual(input=normal(1, 2, 3, WIDTH)),
    "the heads of hidden_states are not adjacent": lambda: usual(
        input=normal(3, 2, 2 * WIDTH)[..., :WIDTH]
    ),
    "the dtype is neither bfloat16 nor float16": lambda: {k: v.float() for k, v in usual().items()},
    "weight has an unexpected shape": lambda: usual(weight=normal(WIDTH + 8)),
    "the last dimension of hidden_states is not contiguous": lambda: usual(
        input=normal(3, 2 * WIDTH)[:, ::2]
    ),
    "out has an unexpected shape": lambda: usual(out=normal(4, WIDTH)),
    "eps is not a number": lambda: usual(eps="small"),
    "an argument is not a plain tensor": lambda: usual(
        input=normal(3, WIDTH).as_subclass(Subclass)
    ),
    "gradients are needed": lambda: usual(weight=normal(WIDTH).requires_grad_()),
    "the arguments are not understood": lambda: {"input": normal(3, WIDTH)},
}


@pytest.mark.parametrize("reason", DECLINED)
def test_declined(flashinfer, reason):
    if "heads" in reason and torch.version.hip:
        pytest.skip("the ROCm port takes matrices only")
    assert_declined(lambda: flashinfer.rmsnorm(**DECLINED[reason]()), reason)


@pytest.mark.skipif(DEVICE == "cuda", reason="flashinfer's own kernel faults on these")
@pytest.mark.parametrize(
    ("reason", "arguments"),
    [
        ("weight has an unexpected dtype", lambda: usual(weight=normal(WIDTH).float())),
        ("input is empty", lambda: usual(input=normal(0, WIDTH))),
        (
            "the rows of hidden_states are unaligned",
            lambda: usual(input=normal(3, WIDTH + 1)[:, :WIDTH]),
        ),
        ("a tensor is not aligned to 16 bytes", lambda: usual(weight=normal(WIDTH + 1)[1:])),
    ],
)
def test_declined_where_flashinfer_would_misread(flashinfer, reason, arguments):
    assert_declined(lambda: flashinfer.rmsnorm(**arguments()), reason)


def test_a_residual_that_is_the_input_is_declined(flashinfer):
    def scenario():
        x = normal(3, WIDTH)
        flashinfer.fused_add_rmsnorm(x, x, normal(WIDTH))
        return x

    assert_declined(scenario, "one tensor is passed twice")


def test_an_explicit_back_end_is_declined(flashinfer):
    if "backend" not in inspect.signature(flashinfer.rmsnorm).parameters:
        pytest.skip("this flashinfer has one back end")
    assert_declined(lambda: flashinfer.rmsnorm(**usual(), backend="cuda"), "backend was given")
