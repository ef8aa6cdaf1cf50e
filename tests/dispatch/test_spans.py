"""Batch sizes of a sampler share a route, and each still gets its own choice and result."""

import contextlib
from unittest import mock

import pytest
import torch

import fib_apply
from fib_apply.candidates.candidate import Candidate
from fib_apply.dispatch import active
from fib_apply.dispatch.site import REPEAT_CALLS
from fib_apply.hardware import default_index, identify
from fib_apply.kernels.launch.catalog import kernels
from tests.evidence.measured import Dataset
from tests.substitution import DEVICE, normal

VOCABULARY = 300
KERNELS = {
    "top_k_mask_logits": "fib_apply.row_filter",
    "sampling_from_probs": "fib_apply.token_draw",
}


def measure(root, site, arguments, *sizes, more_programs=0):
    """Evidence that the kernel wins such calls at these sizes. Returns its configuration."""
    call, gpu = site.adapter.describe(site.read(*arguments)[0]), identify(default_index())
    facts = {"op": call.op.constants, "form": [*call.form], "gpu": gpu.model}
    config = kernels()[name := KERNELS[site.adapter.name]].space(gpu.arch)[0]
    config["programs_per_unit"] += more_programs
    Dataset(root).measure(name, *sizes, config=config, **facts)
    return config


@pytest.fixture
def winning(flashinfer, tmp_path, monkeypatch):
    """Applies evidence by which the function wins from 3 to 12 rows. Returns its site."""
    monkeypatch.setenv("FIB_APPLY_SAMPLING", "1")

    def start(name, *arguments):
        site = next(each for each in active.sites if each.adapter.name == name)
        measure(tmp_path, site, arguments, 3, 12)
        fib_apply.enable_apply(tmp_path)
        for _ in range(3):
            getattr(flashinfer, name)(*arguments)
            fib_apply.wait_for_builds()
        return site

    yield start
    fib_apply.disable_apply()


def logits(rows):
    return normal(rows, VOCABULARY, dtype=torch.float32)


def ks(rows):
    return torch.arange(1, rows + 1, device=DEVICE, dtype=torch.int32)


def test_each_size_gets_its_own_choice_and_result(flashinfer, winning):
    site, served = winning("top_k_mask_logits", logits(9), ks(9)), []
    for rows in (10, 14, 11, 12, 13, 9, 15):
        x, hits = logits(rows), site.counts()[0]
        least = x.sort(descending=True).values.diagonal()[:, None]
        exact = x.masked_fill(x < least, -torch.inf)
        for _ in range(2):
            torch.testing.assert_close(flashinfer.top_k_mask_logits(x, ks(rows)), exact)
        served += [rows] * (site.counts()[0] > hits)
    assert served == [10, 11, 12, 9]
    assert len({*site.routes.values()}) == 2


@pytest.mark.parametrize(("first", "other", "counted"), [(9, 11, (1, 0)), (13, 16, (0, 1))])
def test_a_new_size_opens_no_route_and_is_a_repeat_if_it_hits(
    flashinfer, winning, first, other, counted
):
    site = winning("top_k_mask_logits", logits(9), 4)
    for _ in range(max(REPEAT_CALLS)):
        flashinfer.top_k_mask_logits(logits(first), 4)
    before, (hits, misses, _) = {**site.routes}, site.counts()
    kept = flashinfer.top_k_mask_logits(x := logits(other), 4).isfinite()
    assert kept.equal(x >= x.topk(4).values[:, -1:])
    assert {*site.routes.values()} == {*before.values()}
    assert len(site.routes) == len(before) + counted[1]  # a repeat is not even read
    assert site.counts()[:2] == (hits + counted[0], misses + counted[1])


def test_each_size_advances_the_generator_as_stock_does(flashinfer, winning):
    site = winning("sampling_from_probs", logits(5).softmax(-1))
    ours, theirs = (torch.Generator(DEVICE).manual_seed(1) for _ in range(2))
    before = site.counts()
    for rows in (8, 5, 7):
        certain = torch.eye(VOCABULARY, device=DEVICE)[rows : 2 * rows]
        tokens = flashinfer.sampling_from_probs(certain, generator=ours)
        site.original(certain, generator=theirs)
        assert tokens.tolist() == [*range(rows, 2 * rows)]
        assert ours.get_state().equal(theirs.get_state())
    assert site.counts() == (before[0] + 3, *before[1:])


@pytest.mark.parametrize("repeats", [0, max(REPEAT_CALLS)])
def test_a_threshold_for_other_rows_is_declined(flashinfer, winning, repeats):
    site = winning("top_k_mask_logits", logits(5), ks(5))
    for _ in range(repeats):
        flashinfer.top_k_mask_logits(logits(5), ks(5))
    hits, _, declines = site.counts()
    with contextlib.suppress(ValueError, RuntimeError):  # if that is what flashinfer makes of it
        flashinfer.top_k_mask_logits(logits(5), ks(6))
    assert site.counts()[0] == hits
    assert site.counts()[2] - declines == {"a threshold has an unexpected shape": 1}


def test_tracing_hears_of_every_size(flashinfer, winning, tmp_path):
    winning("top_k_mask_logits", logits(5), 4)
    with fib_apply.enable_tracing(tmp_path / "traced"):
        for rows in (5, 6, 7):
            flashinfer.top_k_mask_logits(logits(rows), 4)
    (workloads,) = fib_apply.TraceSet.from_path(tmp_path / "traced").workloads.values()
    assert sorted(each.workload.axes["batch_size"] for each in workloads) == [5, 6, 7]


def test_sizes_with_one_winner_share_a_route_across_measured_sizes(flashinfer, winning):
    site = winning("top_k_mask_logits", logits(3), 4)
    for rows in (12, 4, 8, 13, 2):
        flashinfer.top_k_mask_logits(logits(rows), 4)
    spans = {route.span: any(route.choice) for route in site.routes.values()}
    assert spans == {range(3, 13): True, range(13, 17): False, range(2, 3): False}


def test_a_first_call_also_loads_the_winners_of_other_sizes(flashinfer, winning, tmp_path):
    site = winning("top_k_mask_logits", logits(3), 4)
    other = measure(tmp_path, site, (logits(3), 4), 32, more_programs=1)
    fib_apply.enable_apply(tmp_path)
    with mock.patch.object(
        Candidate, "prepare", autospec=True, side_effect=Candidate.prepare
    ) as prepare:
        flashinfer.top_k_mask_logits(logits(3), 4)
    assert other in [each.args[0].config for each in prepare.call_args_list]
