"""vLLM's and aiter's attention against float64: their stand-ins', unless they are installed."""

import pytest
import torch

from fib_apply.candidates.candidate import Choice
from tests.adapters.shared import expecting, reference_as_solution
from tests.attention import assert_output, int32
from tests.servers import calls
from tests.servers.calls import Step
from tests.substitution import assert_declined, normal, substituting

pytestmark = pytest.mark.usefixtures("flashinfer")
DECODE = ((1, 700), (1, 1), (1, 37))
PADDED = {"requests": ((1, 20), (0, 0), (1, 300), (0, 0)), "padding": 2}
MIXED = ((1, 70), (0, 0), (19, 19), (5, 40))
INTERLEAVED = {"use_interleaved_v_cache": True}
LONG = {"lengths": torch.int64}
XQA = {"requests": DECODE, "heads": 8, "dim": 128}
SINKS, SHORT_SINKS = ({"sink_dtype": dtype} for dtype in (torch.float32, torch.bfloat16))
CASES = [
    ("vllm_paged_decode", {"requests": DECODE}, {}),
    ("vllm_paged_decode", PADDED | {"page": 48, "left": 150, "dtype": torch.float16}, {}),
    ("vllm_paged_decode", PADDED | {"fp8": True}, INTERLEAVED),
    ("vllm_paged_decode", {"requests": (*MIXED, (70, 270)), "padding": 1}, {}),
    ("vllm_paged_decode", {"requests": MIXED, "left": 9, "fp8": True}, INTERLEAVED),
    ("vllm_paged_decode", {"requests": MIXED, "page": 48}, {"key": None, "value": None}),
    ("vllm_paged_decode", PADDED | SHORT_SINKS, {}),
    ("vllm_paged_decode", {"requests": MIXED, "left": 9, "fp8": True} | SINKS, {}),
    ("vllm_unified_attention", PADDED | {"fp8": True, "left": 200}, {}),
    ("vllm_unified_attention", {"requests": MIXED, "cap": 2.0}, {}),
    ("vllm_unified_attention", {"requests": MIXED, "left": 9, "fp8": True, "page": 5}, {}),
    ("aiter_unified_attention", {"requests": DECODE, "heads": 20, "kv_heads": 1, "cap": 2.0}, {}),
    ("aiter_unified_attention", {"requests": ((1, 1100), (2, 2)), "kv_heads": 1}, LONG),
    ("aiter_unified_attention", {"requests": DECODE}, LONG),
    ("aiter_paged_decode", {"requests": DECODE, "page": 1}, {}),
    ("aiter_paged_decode", {"requests": DECODE[1:], "page": 4, "fp8": True}, {}),
    ("aiter_paged_prefill", {"requests": MIXED, "page": 1, "left": 30}, {}),
    ("aiter_paged_prefill", {"requests": MIXED, "page": 4}, {}),
    ("aiter_ragged_prefill", {"requests": MIXED, "cap": 2.0}, {}),
    ("xqa_decode", XQA, {"kv_layout": "HND"}),
    ("xqa_decode", XQA | SINKS, {}),
    ("vllm_unified_attention", {"requests": MIXED, "cap": 2.0} | SHORT_SINKS, {}),
    ("aiter_unified_attention", {"requests": DECODE, "left": 127, "fp8": True} | SINKS, {}),
    ("aiter_paged_prefill", {"requests": ((1, 1100), (2, 2)), "kv_heads": 1} | SINKS, {}),
    ("aiter_ragged_prefill", {"requests": MIXED, "left": 9} | SHORT_SINKS, {}),
]


@pytest.mark.parametrize(
    ("choose", "name", "problem", "options"),
    [
        *((None, *case) for case in CASES),
        *((reference_as_solution, *case) for case in CASES if case[0] != "vllm_paged_decode"),
    ],
)
def test_a_shipped_kernel_serves_and_so_does_a_datasets_solution(choose, name, problem, options):
    step = Step(**problem)
    with expecting(hits=1, choose=choose):
        assert_output(getattr(calls, name)(step, **options), step.expected())


@pytest.mark.parametrize(("name", "problem", "options"), CASES)
def test_the_original_agrees(name, problem, options):
    step = Step(**problem)
    if name in ("aiter_unified_attention", "xqa_decode"):  # which weigh unused slots by zero
        step.k, step.v = (x.float().nan_to_num().to(x.dtype) for x in (step.k, step.v))
    rounding = torch.finfo(step.dtype).eps  # the real kernels round scaled keys and values
    assert_output(getattr(calls, name)(step, **options), step.expected(), step.fp8 * rounding)


@pytest.mark.parametrize("queries", [1, 3])
def test_later_calls_follow_other_lengths_and_a_wider_table(queries):
    first, second = Step(((queries, 40), (1, 3))), Step(((1, 33), (queries, 17)))
    first.k, first.v = (torch.cat([x, x[:1]]) for x in (first.k, first.v))
    second.table = torch.cat([second.table, second.table[:, :2]], 1)
    with expecting(hits=2):
        for step in (first, second):
            assert_output(calls.vllm_unified_attention(step, max_seqlen_k=64), step.expected())


def test_a_capture_finds_the_call_that_its_warm_up_made():
    """vLLM passes the true greatest length in the one, and the model's limit in the other."""
    sizes, step = [], Step(((1, 1), (1, 1)))
    with substituting(lambda call: sizes.append(call.size) or Choice()):
        for longest in (1, 131072):
            calls.vllm_unified_attention(step, max_seqlen_k=longest)
    assert [(size.rows, size.capacity) for size in sizes] == [(2, 2 * 4 * 16)]


NO_SINKS = "the host may not apply sinks to such a call"
# By function: what is unusual about the problem and about the call, and the reason.
DECLINED = {
    "xqa_decode": [
        (XQA | {"fp8": True, "left": 200}, {}, "the cache is fp8"),
        (XQA, {"bmm2_scale": 0.5}, "bmm2_scale was given"),
        (XQA | SHORT_SINKS, {}, "the sinks are not float32"),
    ],
    "vllm_paged_decode": [
        ({"sink_dtype": torch.float16}, {}, "the sinks are neither float32 nor like q"),
        ({}, {"sinks": normal(8)[::2]}, "the sinks are not one dense row on the device"),
        ({}, {"causal": False}, "causal was given"),
    ],
    "vllm_unified_attention": [
        ({}, {"window_size": (4, 4)}, "the window is not a causal one"),
        ({}, {"chunk_lookback": 0}, "chunk_lookback was given"),
        ({}, {"seqused_k": int32([9]).long()}, "an index tensor is not int32"),
        ({"fp8": True}, {"kv_quant_mode": 2}, "the cache's mode is unusual"),
    ],
    "aiter_unified_attention": [
        ({"requests": MIXED, "dtype": torch.float16}, {}, "float16 prefill has scales"),
        ({}, {"v_descale": None}, "a scale is not one float32 on the device"),
    ],
    "aiter_paged_decode": [({}, {"mtp": 2}, "mtp was given")],
    "aiter_paged_prefill": [
        ({"cap": 2.0} | SINKS, {}, NO_SINKS),
        ({}, {"deterministic": True}, "deterministic was given"),
        ({"fp8": True}, {}, "an fp8 cache has no scales"),
    ],
    "aiter_ragged_prefill": [
        ({"dim": 128} | SINKS, {}, NO_SINKS),
        ({}, {"window_size": (4, 0, 2)}, "the window is not a causal one"),
    ],
}


@pytest.mark.parametrize(
    ("name", "problem", "options", "reason"),
    [(name, *case) for name, cases in DECLINED.items() for case in cases],
)
def test_what_no_kernel_honours_is_declined(name, problem, options, reason):
    problem = {"requests": ((1, 9),)} | problem
    assert_declined(lambda: getattr(calls, name)(Step(**problem), **options), reason)
