"""MLA calls that are substituted, against a float64 attention."""

import pytest
import torch

from fib_apply.bench.harness import timing
from tests.adapters.shared import expecting
from tests.latent import CKV, KPE, Problem, drawn
from tests.substitution import DEVICE, shipped, substituting

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.usefixtures("trusted_plans"),
]
ON_GPU = DEVICE == "cuda"


@pytest.fixture
def recent(flashinfer):
    if not hasattr(flashinfer.mla, "MLAPlanMetadata"):
        pytest.skip("this flashinfer has no packed operands")
    return flashinfer


@pytest.mark.parametrize("seed", range(12))
def test_drawn_problems(one_call, seed):
    # A GPU needs a build of flashinfer for each dtype: tests/gpu has fp16 without it.
    problem = drawn(seed, 3000, [torch.bfloat16]) if ON_GPU else drawn(seed, 160)
    wrapper = problem.planned(problem.wrapper(graph=seed % 3 == 0))
    problem.assert_solved(*wrapper.run(*problem.operands, return_lse=True))


def test_the_callers_own_tensors_are_filled_and_returned(one_call):
    problem = Problem((9, 70))
    padded = torch.full((2, 16, CKV + KPE), 7.0, dtype=problem.dtype, device=DEVICE)
    out, lse = padded[..., :CKV], torch.empty(2, 16, device=DEVICE)
    returned = problem.planned().run(*problem.operands, out=out, lse=lse, return_lse=True)
    assert returned[0] is out and returned[1] is lse
    problem.assert_solved(out, lse)
    assert (padded[..., CKV:] == 7).all()


def test_an_lse_is_filled_without_being_returned(one_call):
    problem, lse = Problem((9,)), torch.empty(1, 16, device=DEVICE)
    problem.assert_solved(problem.planned().run(*problem.operands, lse=lse), lse)


def test_the_output_is_laid_out_like_the_query(one_call):
    problem = Problem((9, 3), head_major=True)
    out = problem.planned().run(*problem.operands)
    assert out.stride() == (CKV, 2 * CKV, 1)
    problem.assert_solved(out)


def test_lengths_are_those_of_the_plan_though_the_callers_tensors_change(one_call):
    problem = Problem((9, 30))
    wrapper, table = problem.planned(), problem.table
    problem.table = [each.clone() for each in table]
    table[1][1:] -= 4
    table[3].fill_(1)
    problem.assert_solved(wrapper.run(*problem.operands))


def test_what_lies_past_a_request_is_never_read(flashinfer):
    problem = Problem((17,), page_size=16)
    for part in problem.operands[2:]:
        part[problem.table[2][-1], 1:] = torch.nan
    with expecting(hits=1):
        problem.assert_solved(problem.planned().run(*problem.operands))


@pytest.mark.parametrize("cache_form", ["packed", "split"])
def test_packed_operands_and_plan_metadata(recent, one_call, cache_form):
    problem = Problem((40, 5), (2, 3), page_size=16)
    wrapper, metadata = problem.wrapper(), recent.mla.MLAPlanMetadata.csr(*problem.table)
    wrapper.plan(metadata=metadata, kv_cache_layout=cache_form, lse_mode="base2", **problem.options)
    cache = problem.cache if cache_form == "packed" else tuple(problem.operands[2:])
    problem.assert_solved(*wrapper.run(query=problem.query, kv_cache=cache, return_lse=True))


@pytest.mark.parametrize("queries", [(), (2, 2, 2)], ids=["decode", "prefill"])
@pytest.mark.parametrize("number", range(3 if ON_GPU else 1))
def test_a_graph_is_replayed_with_other_lengths(flashinfer, monkeypatch, queries, number):
    """Without a GPU, a replay is the same launches on the same tensors."""
    from fib_apply.kernels.launch import launcher

    scale = 40 if ON_GPU else 1
    problem, bound, bind = Problem((70 * scale,) * 3, queries, page_size=2), [], launcher.bind
    monkeypatch.setattr(launcher, "bind", lambda steps: bound.extend(steps) or bind(steps))
    out = torch.empty_like(problem.operands[0])
    problem.change((2, 2, 2))
    with substituting(shipped(number)), torch.cuda.stream(torch.cuda.Stream() if ON_GPU else None):
        timing.synchronize()
        wrapper = problem.planned(problem.wrapper(graph=True))
        wrapper.run(*problem.operands, out=out)
        if ON_GPU:
            graph, _ = timing.capture(lambda: wrapper.run(*problem.operands, out=out))
    for lengths, counts in (((4, 200 * scale, 1), (1, 4, 1)), ((65, 0, 3), (3, 0, 3))):
        problem.change(lengths, queries and counts)
        problem.planned(wrapper)  # with apply off by now
        out.fill_(torch.nan)
        for replay in [graph.replay] if ON_GPU else [step.run for step in bound]:
            replay()
        problem.assert_solved(out)


@pytest.mark.parametrize(("queries", "kpe_scale"), [((), 0.125), ((2, 1), 0.5)])
def test_a_cache_in_fp8_is_scaled(flashinfer, monkeypatch, queries, kpe_scale):
    common = pytest.importorskip("flashinfer.mla._batch_mla._backends._fa_common")
    if DEVICE == "cpu":  # flashinfer takes it only on Hopper
        monkeypatch.setattr(common, "get_compute_capability", lambda device: (9, 0))
        monkeypatch.setattr(common, "_get_fa_shared_memory_limits", lambda _: (227 << 10,) * 2)
    problem, scales = Problem((70, 5), queries), {"ckv_scale": 0.5, "kpe_scale": kpe_scale}
    cache = [each.to(torch.float8_e4m3fn) for each in problem.operands[2:]]
    problem.cache = torch.cat([cache[0].double() * 0.5, cache[1].double() * kpe_scale], -1)

    def run():
        wrapper = problem.planned(kv_data_type=torch.float8_e4m3fn)
        return wrapper.run(*problem.operands[:2], *cache, return_lse=True, **scales)

    problem.assert_solved(*run())
    with expecting(hits=1):
        problem.assert_solved(*run())
