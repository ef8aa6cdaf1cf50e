"""The bytes of the memory floor, against those of real tensors."""

import pytest
import torch

from fib_apply import ops
from fib_apply.data import Definition, TraceSet, Workload
from fib_apply.evidence.records import Evidence
from fib_apply.ops.append import AppendPagedKV
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.rmsnorm import FusedAddRMSNorm
from fib_apply.ops.rope import CachedRope
from fib_apply.ops.sizes import Case
from fib_apply.report.page.traffic import bytes_moved

FACTS = {"gpu": "", "digest": "", "sweep": "", "rows": 1, "length": 1, "longest": 1}
MEASURED_HERE = Evidence(op={}, form=("any", (), ""), **FACTS)
DECODE = GqaDecode("bfloat16", 4, 2, 64, 16)
TOKEN = 2 * 2 * 64 * 2  # K and V of two heads


def moved(op, case, root=None, inputs=None, evidence=MEASURED_HERE, **axes):
    workload = Workload(uuid="u", axes=op.axes(case) | axes, inputs=inputs or {})
    return bytes_moved(root, Definition.model_validate(op.definition()), workload, evidence)


@pytest.mark.parametrize("kind", ops.kinds().values(), ids=ops.kinds())
def test_no_op_is_said_to_move_more_than_its_tensors_hold(kind):
    op, case = kind.samples()[0]
    inputs = op.inputs(case, torch.device("cpu"))
    tensors = [x for x in (*inputs.values(), *op.reference(inputs)) if torch.is_tensor(x)]
    held = sum(x.nbytes for x in tensors) + inputs.get("residual", torch.empty(0)).nbytes
    found = moved(op, case)
    if op.op_type in ("rmsnorm", "layernorm", "activation", "cascade", "gqa_single"):
        assert found == held
    else:
        assert found is None or 0 < found <= held


def test_only_flashinfers_call_writes_the_residual():
    op = FusedAddRMSNorm("bfloat16", 100, 1e-6)
    assert (moved(op, Case(1)), moved(op, Case(1), evidence=None)) == (5 * 200, 4 * 200)


def test_a_cache_that_is_only_indexed_does_not_count():
    assert moved(AppendPagedKV("bfloat16", 2, 64, 16), Case(5), num_pages=10**6) == 2 * 5 * TOKEN
    turned = 2 * 5 * (4 + 2) * 32 * 2
    assert moved(CachedRope("bfloat16", 4, 2, 64, 32, False), Case(5)) == turned + 32 * 4 + 5 * 4


def test_a_shared_page_counts_once_and_a_last_page_by_its_tokens(tmp_path):
    dataset = TraceSet(tmp_path)
    dataset.add_definition(Definition.model_validate(DECODE.definition()))
    table = {
        "kv_indptr": torch.tensor([0, 3, 3, 5]),
        "kv_indices": torch.tensor([70, 8, 900, 70, 2, 11, 12]),  # with spare room
        "kv_last_page_len": torch.tensor([5, 0, 16]),
    }
    path = dataset.add_workload_blob_tensor(DECODE.name, "u", table)
    inputs = {name: {"type": "safetensors", "path": path, "tensor_key": name} for name in table}
    case, rest = Case(3, (37, 0, 32)), 2 * 3 * 4 * 64 * 2 + 3 * 4 * 4 + (4 + 4 + 3) * 4
    assert moved(DECODE, case, tmp_path, inputs, num_pages=1000) == (37 + 16) * TOKEN + rest
    (tmp_path / path).write_bytes(b"damaged")
    assert moved(DECODE, case, tmp_path, inputs) is None


def test_without_a_page_table_only_our_own_workloads_are_known():
    case = Case(2, (33, 33))
    assert moved(DECODE, case, num_pages=10**6) == pytest.approx(66 * TOKEN, rel=0.1)
    assert moved(DECODE, case, evidence=None) is None
    assert moved(GqaDecode("bfloat16", 4, 2, 64, 16, window_left=7), case) is None


def test_a_group_of_matrices_may_have_some_that_are_not_read():
    assert moved(*ops.kinds()["grouped_gemm"].samples()[0]) is None


def test_an_op_type_that_no_op_has_is_counted_only_if_an_op_vouches_for_it():
    op, case = ops.kinds()["gqa_single_decode"].samples()[0]
    workload = Workload(uuid="u", axes=op.axes(case), inputs={})
    related, unknown = (
        bytes_moved(None, Definition(**op.definition() | {"op_type": name}), workload, None)
        for name in ("mla_ragged", "unheard_of")
    )
    assert related == moved(op, case) > 0 and unknown is None


def test_the_public_families(corpus):
    public = TraceSet.from_path(corpus / "public")

    def first(name):
        workload = public.workloads[name][0].workload
        return workload.axes, bytes_moved(public.root, public.definitions[name], workload, None)

    axes, found = first("gemm_n128_k2048")
    assert found == 2 * (axes["M"] * (128 + 2048) + 128 * 2048)
    axes, found = first("mla_paged_decode_h16_ckv512_kpe64_ps1")
    read = axes["num_kv_indices"] * 576 * 2
    assert axes["num_pages"] > 900_000 and read < found < read + 40_000 * axes["batch_size"]
    assert first("moe_fp8_block_scale_ds_routing_topk8_ng8_kg4_e32_h7168_i2048")[1] is None
