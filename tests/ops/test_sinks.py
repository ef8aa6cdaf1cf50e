"""Attention with sinks: its references and kernels against float64, and what its checks catch."""

import math

import pytest
import torch

from fib_apply.hardware import Gpu
from fib_apply.kernels.launch import catalog
from fib_apply.ops.naming import op_named
from fib_apply.ops.prefill_ladder import batch_of
from fib_apply.ops.sinks import SinkDecode, SinkPagedPrefill, SinkRaggedPrefill
from fib_apply.ops.sizes import Case
from tests.attention import assert_output
from tests.bench.faults import solution_of
from tests.bench.test_seeded_faults import fails_on_edges
from tests.servers.stand_ins.server_maths import attend
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = on_the_cpu_back_end
CPU = torch.device("cpu")
PROBLEMS = [
    (SinkDecode("bfloat16", 4, 2, 64, 16, window_left=127), Case(3, (150, 0, 1))),
    (SinkDecode("float16", 4, 1, 64, 1, "HND", soft_cap=2.0), Case(1, (40,))),
    (SinkPagedPrefill("bfloat16", 4, 2, 64, 16, window_left=5), batch_of((9, 30), (0, 3), (1, 1))),
    (SinkRaggedPrefill("bfloat16", 4, 1, 64, causal=False), batch_of((3, 20), (2, 0))),
]


def in_float64(op, case, inputs):
    """A softmax over one more column, where the references rescale a result without sinks."""
    results, starts = [], inputs["kv_indptr"].tolist()
    for n, q in enumerate(inputs["q"].split(case.queries or 1)):
        own = slice(starts[n], starts[n + 1])
        if "kv_indices" in inputs:
            pages, axis = inputs["kv_indices"][own], 1 + op.layout.index("N")
            k, v = (inputs[x][pages].movedim(axis, 1).flatten(0, 1) for x in op.looked_up)
        else:
            k, v = inputs["k"][own], inputs["v"][own]
        options = {"causal": getattr(op, "causal", True), "left": op.window_left}
        options |= {"cap": op.soft_cap, "sinks": inputs["sinks"]}
        results.append(attend(q, k[: case.lengths[n]], v[: case.lengths[n]], **options))
    return torch.cat(results).nan_to_num()


def with_a_missing_sink(op, case):
    inputs = op.inputs(case, CPU)
    inputs["sinks"][1] = -math.inf
    return inputs


@pytest.mark.parametrize(("op", "case"), PROBLEMS)
def test_the_reference_against_float64(op, case):
    inputs = with_a_missing_sink(op, case)
    (output,) = op.reference(inputs)
    assert_output(output, in_float64(op, case, inputs))


@pytest.mark.parametrize("launches", [1, 2])
def test_a_split_request_counts_its_sink_once(launches):
    op, case = SinkDecode("bfloat16", 4, 1, 64, 16), Case(3, (100, 0, 2))
    inputs, kernel = with_a_missing_sink(op, case), catalog.kernels()["fib_apply.gqa_decode"]
    config = kernel.space("cpu")[0] | {"tile_elements": 1024, "launches": launches}
    steps, (output,) = kernel.module.from_inputs(op, config, Gpu("cpu", 4, 0, 32), inputs)
    partials = steps[0].tensors[4].fill_(math.nan)
    for step in steps:
        step.run()
    assert partials.isfinite().sum() > 2 * op.num_qo_heads * op.head_dim
    assert_output(output, in_float64(op, case, inputs))


@pytest.mark.parametrize(
    "misread",
    [
        lambda sinks: sinks - math.inf,
        lambda sinks: sinks + math.log(2),
        lambda sinks: sinks * math.log(2),
        lambda sinks: sinks.roll(1),
        lambda sinks: sinks.exp().log() + 0 * sinks.exp(),
    ],
    ids=["ignored", "counted twice", "in base 2", "another head's", "overflowing"],
)
def test_the_edges_catch_sinks_that_are(misread):
    op, case = SinkDecode("bfloat16", 4, 1, 64, 4), Case(2, (16, 16))
    faulty = solution_of(op, lambda _, right, x: right(x | {"sinks": misread(x["sinks"])}))
    assert fails_on_edges(op, case, faulty, far=False)


@pytest.mark.parametrize(("op", "case"), PROBLEMS[1:3])
def test_a_right_solution_passes_the_edges(op, case):
    assert not fails_on_edges(op, case, solution_of(op), far=False)


def test_a_name_leads_to_the_op():
    name = "gqa_paged_decode_sinks_h64_kv8_d64_ps16_window127"
    assert op_named(name) == SinkDecode("bfloat16", 64, 8, 64, 16, window_left=127)
