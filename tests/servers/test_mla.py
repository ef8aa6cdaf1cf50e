"""aiter's latent attention against float64. Its kernels are assembly, so these are stand-ins."""

import pytest
import torch

from fib_apply.adapters.base import adapters
from fib_apply.bench.checks.checker import Checker
from fib_apply.bench.harness.through_adapter import AdapterHarness
from fib_apply.ops.mla import MlaDecode
from fib_apply.ops.mla_fp8 import Fp8MlaDecode
from fib_apply.ops.sizes import Case
from tests.adapters.shared import expecting, reference_as_solution
from tests.attention import assert_output, int32
from tests.prefill import starts
from tests.servers.calls import UNWRITTEN, function
from tests.servers.stand_ins.server_maths import attend
from tests.substitution import DEVICE, assert_declined, normal, shipped, substituting

DECODE, PREFILL = ((1, 150), (1, 1), (1, 9)), ((3, 70), (0, 0), (5, 5))


def call(requests, padding=0, fp8=None, **options):
    """Returns what the call wrote, and what it should have."""
    (queries, lengths), name = zip(*requests, strict=True), "aiter_mla_decode"
    q, cache = normal(sum(queries) + padding, 16, 576), normal(sum(lengths), 1, 1, 576)
    out = q.new_full((len(q), 16, 512), UNWRITTEN)
    indices = torch.randperm(len(cache), device=DEVICE).int()
    table = (starts(queries), starts((*lengths, 0)), indices, int32([1] * 8), max(queries))
    name = name if max(queries) == 1 or options else "aiter_mla_prefill"
    if fp8:
        cache, options["kv_scale"] = cache.to(fp8), int32([1]) / 4
    function(name)(q, cache, out, *table, sm_scale=0.1, **options)
    cache = cache.double() / 4 if fp8 else cache
    pairs = zip(q.split([*queries, padding]), cache[indices, 0].split(lengths), strict=False)
    expected = [attend(own, keys, keys[..., :512], 0.1) for own, keys in pairs if len(own)]
    return out, torch.cat([*expected, out.new_full((padding, 16, 512), UNWRITTEN).double()])


@pytest.mark.parametrize("choose", [shipped(), reference_as_solution], ids=["shipped", "dataset"])
@pytest.mark.parametrize(
    ("requests", "fp8"), [(DECODE, None), (PREFILL, None), (DECODE[1:], torch.float8_e4m3fn)]
)
def test_a_solution_serves(requests, fp8, choose):
    with expecting(hits=1, choose=choose):
        assert_output(*call(requests, fp8=fp8))


def test_the_rows_that_pad_a_graphs_batch_are_left_alone():
    with expecting(hits=1):
        assert_output(*call(((1, 20), (1, 3), (0, 0)), padding=1))


def test_the_live_check_ignores_the_scratch_memory_that_aiter_returns(caplog):
    with substituting(checked=True) as tally:
        for _ in range(3):
            assert_output(*call(DECODE, q_scale=int32([2]).float()))
    assert (tally.hits == 3 or DEVICE == "cuda") and "differ" not in caplog.text


@pytest.mark.parametrize("kind", [MlaDecode, Fp8MlaDecode])
def test_run_rebuilds_a_call_with_a_schedule(kind):
    form = adapters()["aiter_mla_decode"].usual_forms()[0]
    form = form._replace(flags=("intra_batch", "scheduled", "splits_32"))
    harness = AdapterHarness(kind("bfloat16", 16, 1), form, Case(2, (40, 9)))
    assert harness.form() == form
    ours = harness.substituted(shipped()(harness.read()[0]).eager)[0]
    harness.shorten(Case(2, (3, 20)))
    Checker().check(harness, ours)


@pytest.mark.parametrize(
    ("requests", "options", "reason"),
    [
        (DECODE, {"return_lse": True}, "return_lse was given"),
        (DECODE, {"num_kv_splits": 8}, "num_kv_splits was given"),
        (PREFILL, {"causal": True}, "a request has several queries"),
    ],
)
def test_what_no_kernel_honours_is_declined(requests, options, reason):
    assert_declined(lambda: call(requests, **options)[0], reason)
