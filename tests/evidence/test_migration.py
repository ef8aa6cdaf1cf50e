"""Records that dataset format 1's first release wrote, before decode had all its constants."""

from pathlib import Path

import pytest

from fib_apply.data import TraceSet
from fib_apply.evidence.reader import EvidenceReader
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.tracing.workloads import Origin
from tests.evidence.measured import DECODE, GPU

OP = GqaDecode("bfloat16", 4, 2, 64, 4)
# Each with the uuid that that release gave a workload of 3 requests of 64 tokens.
STORED = [
    ({}, "b2ca567e-1312-57b3-8bfc-8556b5467834"),
    ({"kv_dtype": "float8_e4m3fn"}, "b2163d38-30cf-5863-9f37-c6d82c2c423c"),
]


@pytest.mark.parametrize(("more", "uuid"), STORED)
def test_a_workload_keeps_its_op_and_its_uuid(more, uuid):
    op = GqaDecode("bfloat16", 4, 2, 64, 4, **more)
    stored = Origin(op=DECODE["op"] | more, form=DECODE["form"])
    assert stored.op == op.constants
    assert Origin(op=op.constants, form=DECODE["form"]).uuid(3, 64, 0) == uuid


@pytest.mark.parametrize("load", [Path, TraceSet.from_path], ids=["in a folder", "in memory"])
@pytest.mark.parametrize("stored", [DECODE["op"], OP.constants], ids=["then", "now"])
def test_evidence_is_found_for_its_op_and_no_other(dataset, load, stored):
    dataset.measure("fib_apply.gqa_decode", (2, 64), **DECODE | {"op": stored})
    reader = EvidenceReader.of(load(dataset.root))
    (found,) = reader.findings(GPU, OP.constants)
    assert found.evidence.op == OP.constants
    assert not reader.findings(GPU, OP.constants | {"alibi": True})
    assert reader.measured_ops(GPU) == [DECODE["op"]]
