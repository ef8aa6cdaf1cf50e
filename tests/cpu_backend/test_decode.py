"""Decode's stand-ins round only once, and refuse what the compiled modules do."""

import pytest
import torch

from tests.attention import Problem

pytestmark = pytest.mark.usefixtures("flashinfer")


@pytest.fixture(params=[False, True], ids=["plain_cores", "tensor_cores"])
def cores(request):
    return {"use_tensor_cores": request.param}


def assert_rounded_once(got, exact):
    half_unit = torch.finfo(got.dtype).eps / 2
    torch.testing.assert_close(got.double(), exact, rtol=half_unit, atol=2e-6)


@pytest.mark.parametrize(("layout", "dtype"), [("NHD", torch.float16), ("HND", torch.bfloat16)])
@pytest.mark.parametrize(
    ("options", "maths"),
    [
        ({}, {}),
        ({"sm_scale": 0.2}, {"scale": 0.2}),
        ({"window_left": 0}, {"window": 0}),
        ({"window_left": 5, "logits_soft_cap": 0.5}, {"window": 5, "cap": 0.5}),
        ({"kv_data_type": torch.float8_e4m3fn}, {}),
    ],
    ids=str,
)
def test_output_and_lse_even_under_autocast(cores, layout, dtype, options, maths):
    problem = Problem((13, 0, 1, 8), page=4, layout=layout, dtype=dtype)
    stored = options.get("kv_data_type", dtype)
    problem.k, problem.v = problem.k.to(stored), problem.v.to(stored)
    wrapper = problem.planned(problem.wrapper(**cores), **options)
    with torch.autocast("cpu"):
        out, lse = wrapper.run(problem.q, problem.cache, return_lse=True)
    exact_out, exact_lse = problem.exact(**maths)
    assert_rounded_once(out, exact_out)
    torch.testing.assert_close(lse, exact_lse.float())


def test_window_and_cap_act_only_if_planned(cores):
    problem = Problem()
    wrapper = problem.planned(problem.wrapper(**cores))
    out = wrapper.forward(problem.q, problem.cache, window_left=2, logits_soft_cap=0.5)
    assert_rounded_once(out, problem.exact()[0])


def test_a_graph_wrapper_follows_each_plan(cores):
    problem = Problem((17, 6), page=4)
    wrapper = problem.wrapper(graph=True, **cores)
    for lengths in ([1, 1], [17, 6], [2, 3]):
        problem.resize(lengths)
        out = problem.planned(wrapper).run(problem.q, problem.cache)
        assert_rounded_once(out, problem.exact()[0])


def test_fast_plan_gives_a_new_plan(flashinfer, cores):
    problem = Problem((7, 10), page=4, dtype=torch.float16)
    wrapper = Problem((1, 1), page=4, dtype=torch.float16).planned(problem.wrapper(**cores))
    first_plan = wrapper._plan_info
    flashinfer.decode.fast_decode_plan(wrapper, *problem.arguments)
    assert wrapper._plan_info is not first_plan
    assert_rounded_once(wrapper.run(problem.q, problem.cache), problem.exact()[0])


@pytest.mark.parametrize(
    ("complaint", "change"),
    [
        ("strides", lambda q, k, v: (q, (k, v.repeat(1, 2, 1, 1)[:, :1]))),
        ("contiguous", lambda q, k, v: (q.repeat(1, 1, 2)[..., ::2], (k, v))),
        ("size 128", lambda q, k, v: (q[..., :32], (k[..., :32], v[..., :32]))),
    ],
)
def test_bad_tensors_are_rejected(cores, complaint, change):
    problem = Problem()
    wrapper = problem.planned(problem.wrapper(**cores))
    with pytest.raises(RuntimeError, match=complaint):
        wrapper.run(*change(problem.q, *problem.cache))


@pytest.mark.parametrize(
    ("heads", "options", "error", "complaint"),
    [
        (8, {"q_data_type": torch.float32}, RuntimeError, "float32"),
        (5, {}, RuntimeError, "divisible"),
        (8, {"pos_encoding_mode": "ROPE_LLAMA"}, NotImplementedError, "positional"),
    ],
)
def test_bad_plans_are_rejected(cores, heads, options, error, complaint):
    problem = Problem(heads=heads)
    with pytest.raises(error, match=complaint):
        problem.planned(problem.wrapper(**cores), **options)


def test_plain_cores_take_only_some_group_sizes():
    with pytest.raises(RuntimeError, match="Unsupported group_size: 7"):
        Problem(heads=14).planned()
