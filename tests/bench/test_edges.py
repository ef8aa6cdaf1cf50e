"""Bugs from public reports, through `run`: their verdicts, their logs, and what apply then does."""

import re
import shlex

import pytest
import torch

import fib_apply
from fib_apply.bench.checks.judging import Judge, Mismatch
from fib_apply.bench.harness import failure_log, on_edges
from fib_apply.bench.scheduling.jobs import ReferenceJob
from fib_apply.builders import build
from fib_apply.candidates.candidate import Candidate
from fib_apply.data import Definition, TraceSet
from fib_apply.errors import Declined
from fib_apply.evidence.currency import Classifier
from fib_apply.ops.closeness import outliers
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.merge import MergeState
from fib_apply.ops.rmsnorm import RMSNorm
from fib_apply.ops.sampling import Filter
from fib_apply.ops.sizes import Case
from tests import records
from tests.bench import datasets
from tests.bench.in_process import job_of, run
from tests.builders.solutions import TRITON_NORM, solution
from tests.evidence.measured import DECODE as DECODE_FACTS
from tests.evidence.measured import Dataset
from tests.tracing.calls import Decoder, on_the_cpu_back_end

pytestmark = on_the_cpu_back_end

DECODE, NORM = GqaDecode("bfloat16", 2, 1, 64, 4), RMSNorm("bfloat16", 128, 1e-6)
REQUESTS = Case(2, (8, 8))
ATTEND = """
import math, torch

def run(q, k_cache, v_cache, indptr, indices, last, scale):
    output, lse = torch.zeros_like(q), torch.full(q.shape[:2], -math.inf)
    for n in range(len(q)):
        pages = indices[indptr[n] : indptr[n + 1]].long()
        if len(pages):
            at = (pages * 256){narrow}[:, None] + torch.arange(256)
            k, v = (cache.view(-1)[at].view(-1, 64).float() for cache in (k_cache, v_cache))
            used = torch.arange(len(k)) < len(k) - 4 + last[n]
            scores = (q[n].float() @ k.T * scale).where(used, -math.inf)
            output[n] = scores.softmax(-1) @ {values}
            lse[n] = scores.logsumexp(-1) / {base}
    return output, lse
"""
RIGHTLY = {"narrow": "", "values": "v.where(used[:, None], 0)", "base": "math.log(2)"}
SOFTMAX = """
import torch

def run(logits, temperature):
    blocks = (logits.double() / temperature).view(len(logits), -1, 64)
    tops = blocks.amax(2, keepdim=True){guard}
    parts = ((blocks - tops).exp() * (tops - tops.amax(1, keepdim=True)).exp()).flatten(1)
    return (parts / parts.sum(1, keepdim=True)).float()
"""
MERGE = """
import torch

def run(v_a, s_a, v_b, s_b):
    top = torch.maximum(s_a, s_b).double(){guard}
    a, b = (s_a - top).exp2(), (s_b - top).exp2()
    v = (v_a * a[..., None] + v_b * b[..., None]) / (a + b).clamp(min=1e-30)[..., None]
    return v.to(v_a.dtype), (top + (a + b).log2()).float()
"""
GUARD = ".clamp(min=-1e30)"
SOFTMAX_OP, MERGE_OP = Filter("float32", "softmax", 256), MergeState("bfloat16", 2, 64)


def attend(**changes):
    return ATTEND.format(**RIGHTLY | changes)


def measure(op, case, source, history=(), by_name=False, **settings):
    """A solution's new traces."""
    job = job_of(op, case, solution("mine", source, op.name))
    job = ReferenceJob(job.definition, job.points, job.solution) if by_name else job
    outcome, traces = run(job, history, **settings)
    assert "not runnable" not in outcome.remark and "not measured" not in outcome.remark, outcome
    return traces


@pytest.fixture(autouse=True)
def _plans_are_observed(flashinfer):
    with fib_apply.enable_apply():
        yield


@pytest.mark.parametrize(
    ("op", "case", "source", "finding", "occasion"),
    [
        (DECODE, REQUESTS, attend(values="v"), r"output\[.*and is nan", "NaN in the unused slots"),
        (SOFTMAX_OP, Case(2), SOFTMAX.format(guard=""), "be 0, and is nan", "few tokens masked"),
        (MERGE_OP, Case(2), MERGE.format(guard=""), "be 0, and is nan", "all states of a head"),
        (DECODE, REQUESTS, attend(base="1"), r"lse\[\d, \d\] should be", "batch_size=2"),
        (DECODE, REQUESTS, attend(narrow=".int()"), r"output\[", r"pages past 2\*\*32"),
    ],
    ids=["unused_slots", "blockwise_softmax", "empty_states", "lse_base", "int32_offsets"],
)
def test_a_reported_bug_is_refused(room_for_far_pages, op, case, source, finding, occasion):
    (trace,) = measure(op, case, source)
    assert trace.evaluation.status == "INCORRECT_NUMERICAL"
    error, given, _ = trace.evaluation.log.splitlines()
    assert re.search(finding, error) and re.search(occasion, given), trace.evaluation.log


@pytest.mark.parametrize(
    ("op", "case", "source"),
    [
        (DECODE, REQUESTS, attend()),
        (DECODE, REQUESTS, attend().replace(":2], -math.inf", ":2], -5e4")),  # as flashinfer does
        (SOFTMAX_OP, Case(2), SOFTMAX.format(guard=GUARD)),
        (MERGE_OP, Case(2), MERGE.format(guard=GUARD)),
    ],
    ids=["decode", "finite_empty_lse", "softmax", "merge"],
)
def test_the_repaired_solution_passes(room_for_far_pages, op, case, source):
    (trace,) = measure(op, case, source)
    assert trace.evaluation.status == "PASSED", trace.evaluation.log
    assert "small_caches" not in trace.evaluation.fib_apply


def test_an_op_has_its_edges_against_the_reference_too():
    (trace,) = measure(MERGE_OP, Case(2), MERGE.format(guard=""), by_name=True)
    assert "all states of a head empty" in trace.evaluation.log


@pytest.mark.parametrize("whose", ["the machine's", "the solution's"])
def test_short_memory_is_no_failure_but_is_recorded(request, whose):
    source = attend(narrow=".int()")
    if whose == "the solution's":
        request.getfixturevalue("room_for_far_pages")
        greedy = "    if k_cache.numel() > 2**31: raise torch.OutOfMemoryError\n    output, lse ="
        source = source.replace("    output, lse =", greedy)
    (trace,) = measure(DECODE, REQUESTS, source)
    assert trace.evaluation.status == "PASSED" and trace.evaluation.fib_apply["small_caches"]


def test_far_caches_are_freed_whoever_holds_them(room_for_far_pages):
    (edge,) = (each for each in DECODE.edges(REQUESTS) if each.far)
    with on_edges.harness_on(DECODE, edge) as (harness, _):
        kept = harness.far["k_cache"]
        assert harness.far["kv_indices"].min().item() * kept.stride(0) >= 2**32
    assert kept.untyped_storage().nbytes() == 0


@pytest.mark.parametrize("small_caches", [False, True])
def test_a_large_cache_is_served_only_if_far_pages_were_checked(
    room_for_far_pages, unchecked, dataset_path, small_caches
):
    dataset, decoder = Dataset(dataset_path), Decoder()
    source = "def run(q, k, v, indptr, indices, last, scale): return -q, q[..., 0].float()"
    dataset.add(solution("negating", source))
    dataset.measure("negating", (1, 16), small_caches=small_caches, **DECODE_FACTS)
    with fib_apply.enable_apply():
        decoder.plan(16)
        assert decoder.run().equal(-decoder.q)
        pages = 2**30 // decoder.cache[0][0].numel() + 1
        large = tuple(half.new_empty(pages, *half.shape[1:]) for half in decoder.cache)
        for new, old in zip(large, decoder.cache, strict=True):
            new[: len(old)] = old
        decoder.cache = large
        assert decoder.run().equal(-decoder.q) != small_caches


def test_nor_is_it_served_by_name(room_for_far_pages, unchecked):
    own, rows = records.marked(1), 2**27 + 1
    traces = [records.measured(own, size, small_caches=True) for size in (1, rows)]
    with fib_apply.enable_apply(records.store(None, [own], traces)):
        small, large = (
            fib_apply.apply(records.SCALE.name, (x, 2.0), fallback=lambda *_: None)
            for x in (records.ones(1), torch.empty(rows, 4))
        )
    assert small[0, 0] == 3 and large is None


def test_a_strided_cache_counts_by_its_span():
    candidate = Candidate("mine", "", {}, small_caches=True)
    stacked = torch.empty(2**19 + 1, 2, 1024, dtype=torch.bfloat16, device="meta")
    candidate.require_reach([stacked[:-1, 0], 0.5])
    with pytest.raises(Declined, match="not checked on a cache of over 2 GiB"):
        candidate.require_reach([stacked[:, 0]])


def test_evidence_from_before_the_edges_is_stale_and_is_measured_again():
    source = MERGE.format(guard=GUARD)
    (trace,) = measure(MERGE_OP, Case(2), source)
    dataset = TraceSet()
    dataset.add_definition(Definition(**MERGE_OP.definition()))
    dataset.add_solution(solution("mine", source, MERGE_OP.name))
    assert Classifier(dataset).classify(trace)[0] == "current"
    assert measure(MERGE_OP, Case(2), source, [trace]) == []
    del trace.evaluation.fib_apply["checks"]
    assert Classifier(dataset).classify(trace)[0] == "stale: not checked on edge cases"
    assert len(measure(MERGE_OP, Case(2), source, [trace])) == 1


@pytest.mark.parametrize(("facts", "expected"), [({}, 3), ({"checks": 0}, 2)])
def test_such_evidence_serves_no_call(unchecked, facts, expected):
    own = records.marked(1)
    with fib_apply.enable_apply(records.store(None, [own], [records.measured(own, 1, **facts)])):
        result = fib_apply.apply(records.SCALE.name, (records.ones(1), 2.0), fallback=torch.mul)
    assert result[0, 0] == expected


def test_the_log_names_the_worst_element():
    expected = torch.zeros(2, 3, 4)
    got = expected.clone()
    got[0, 1, 1], got[1, 2, 0] = 1, -7.5
    with pytest.raises(Mismatch, match=r"y\[1, 2, 0\] should be 0, and is -7.5"):
        Judge().rule({"y": got}, {"y": expected}, {"y": got != 0}, "the reference")


def test_a_large_row_hides_no_bias_in_a_small_one():
    expected = torch.randn(2, 256) * torch.tensor([[1000.0], [1.0]])
    assert not outliers(expected.bfloat16(), expected, 2**-7).any()
    assert outliers(expected * torch.tensor([[1.0], [1.02]]), expected, 2**-7).any()


def test_a_sensitive_large_row_excuses_nothing_in_a_small_one():
    expected = torch.ones(2, 256) * torch.tensor([[1000.0], [1.0]])
    got = expected.clone()
    got[1, 5] = 1.5
    assert outliers(got, expected, 2**-7, expected / 100).nonzero().tolist() == [[1, 5]]


def test_the_seed_in_a_log_gives_the_same_inputs():
    def error(**settings):
        return measure(DECODE, REQUESTS, attend(base="1"), **settings)[0].evaluation.log

    first = error()
    assert error(replay=first.rpartition("--replay=")[2]) == first != error()
    assert measure(DECODE, REQUESTS, attend(base="1"), replay="1:another") == []


def test_a_resumed_runs_summary_keeps_the_command_whole():
    log = measure(MERGE_OP, Case(2), MERGE.format(guard=""))[0].evaluation.log
    short = failure_log.shortened("a compiler's\noutput " * 99 + log)
    assert len(short.splitlines()[0]) == 300 and short.splitlines()[1:] == log.splitlines()[1:]


def test_an_interpreted_kernels_error_names_the_authors_line():
    (trace,) = measure(NORM, Case(2), TRITON_NORM.format(eps="tl.no_such_thing"))
    assert "\nAt main.py:10: scale = tl.rsqrt(" in trace.evaluation.log


@pytest.mark.slow
def test_a_compilers_error_names_the_authors_line(python):
    """Triton compiles for a GPU that is not there, but only in a process that never interpreted."""
    source = """
import torch, triton, triton.language as tl

@triton.jit
def helper(x):
    return x + tl.arange(0, 3)

@triton.jit
def kernel(x):
    tl.store(x, helper(tl.load(x)))

def run(hidden_states, weight):
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    triton.compile(triton.compiler.ASTSource(kernel, {"x": "*fp32"}), target)
"""
    script = f"""
import torch
from fib_apply.bench.harness.failure_log import authors_line
from fib_apply.builders import build
from tests.bench.datasets import norm, solution
own = solution("mine", {source!r})
try:
    build(own, norm().model_dump(mode="json"))(torch.ones(1, 128), torch.ones(128))
except Exception as error:
    print(authors_line(error, own))
"""
    found = python(script, TRITON_INTERPRET=0).stdout
    assert "At main.py:6: return x + tl.arange(0, 3)" in found and "power of 2" in found


def test_a_syntax_error_names_the_authors_line():
    own = solution("mine", "import torch\ndef run(x, w:\n    return x\n")
    with pytest.raises(Exception, match="never closed") as caught:
        build(own, NORM.definition())
    assert failure_log.authors_line(caught.value, own).startswith("\nAt main.py:2: def run(x, w:")


@pytest.mark.slow
def test_the_command_in_a_log_replays_the_failure_and_a_crash_has_one_too(python, tmp_path):
    dataset, definition = TraceSet.from_path(tmp_path), Definition(**MERGE_OP.definition())
    crash = "def run(v, s, *_):\n    return os.abort() if s.isinf().any() else right(v, s, *_)"
    right = MERGE.format(guard=GUARD) + "right = run\n"
    sources = {"unguarded": MERGE.format(guard=""), "crashes": right + crash}
    datasets.add(dataset, definition, [1], sources, destination_passing_style=False)
    found = datasets.measure(dataset)
    assert "all states of a head empty\nReplay" in found[f"{definition.name}.crashes"][0].log
    (failure,) = found[f"{definition.name}.unguarded"]
    words = shlex.split(failure.log.rpartition("folder: ")[2])
    words[words.index(".")] = tmp_path
    printed = python("-m", "fib_apply", *words[1:], check=False).stdout
    assert failure.log in printed and "not saved" in printed
