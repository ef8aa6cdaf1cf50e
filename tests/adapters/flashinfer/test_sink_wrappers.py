"""flashinfer's wrappers for attention with sinks, against float64."""

import functools

import pytest
import torch

from fib_apply.adapters.base import Form
from fib_apply.bench.harness.through_adapter import AdapterHarness
from fib_apply.ops.sinks import SinkDecode, SinkPagedPrefill
from tests.adapters.shared import expecting, reference_as_solution
from tests.attention import assert_output, workspace
from tests.prefill import starts
from tests.servers.calls import Step
from tests.substitution import assert_declined, substituting

DECODES, PROMPTS = ((1, 150), (1, 1)), ((9, 40), (1, 20))
each_wrapper = pytest.mark.parametrize("requests", [DECODES, PROMPTS], ids=["decode", "prefill"])


@pytest.fixture(autouse=True)
def core(flashinfer):
    return pytest.importorskip("flashinfer.attention._core")


def planned(core, step, **plan):
    """The wrapper's `run`, which still needs the sinks and the scale."""
    indptr, indices, last = step.page_table()
    table, sizes = (indptr, indices, last[:-2]), (step.heads, step.kv_heads, step.dim, step.page)
    options = {"q_data_type": step.dtype, "kv_data_type": step.dtype, "window_left": step.left}
    given = options | {"backend": "fa2", "head_dim_qk": 64, "head_dim_vo": 64}
    if max(step.queries) == 1:
        wrapper = core.BatchDecodeWithAttentionSinkWrapper(workspace(), **given)
        wrapper.plan(*table, *sizes, **options | plan)
    else:
        wrapper = core.BatchAttentionWithAttentionSinkWrapper(workspace(), **given)
        wrapper.plan(starts(step.queries), *table, *sizes, causal=True, **options | plan)
    cache = step.k.nan_to_num(), step.v.nan_to_num()
    return functools.partial(wrapper.run, step.q.contiguous(), cache)


@each_wrapper
@pytest.mark.parametrize("choose", [None, reference_as_solution], ids=["kernel", "solution"])
def test_a_run_is_served_with_its_scales(core, requests, choose):
    step = Step(requests, left=15, sink_dtype=torch.float32)
    options = {"k_scale": 0.5, "v_scale": 2.0}
    assert_output(planned(core, step)(step.sinks, 0.2, **options), 2 * step.expected())
    with expecting(hits=1, choose=choose):
        got = planned(core, step)(step.sinks, 0.2, out=step.out, **options)
    assert got is step.out
    assert_output(got, 2 * step.expected())


@each_wrapper
@pytest.mark.parametrize(
    ("plan", "run", "reason"),
    [
        ({}, {"return_lse": True}, "the LSE is asked for with sinks"),
        ({"logits_soft_cap": 2.0}, {}, "the kernel with sinks has no cap, ALiBi or custom mask"),
        ({"window_left": -1}, {}, "the wrapper was made for another plan"),
    ],
)
def test_what_its_kernel_would_not_honour_is_declined(core, requests, plan, run, reason):
    step = Step(requests, left=15, sink_dtype=torch.float32)
    assert_declined(lambda: planned(core, step, **plan)(step.sinks, 0.1, **run), reason)


@pytest.mark.parametrize("flags", [(), ("graph", "out")])
@pytest.mark.parametrize(
    ("kind", "adapter"), [(SinkDecode, "batch_decode"), (SinkPagedPrefill, "paged_prefill")]
)
def test_a_rebuilt_call_is_read_as_its_op(kind, adapter, flags):
    op, form = kind("bfloat16", 4, 2, 64, 16, window_left=15), Form(adapter, flags, "fa2")
    with substituting():
        harness = AdapterHarness(op, form, kind.samples()[0][1])
        call = harness.read()[0]
        output = harness.results(harness.stock[0]())["output"]
    assert (call.op, call.form) == (op, form)
    assert not op.mismatches("output", output, *op.reference(harness.values)).any()
