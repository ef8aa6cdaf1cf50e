"""What each op means: against float64, and against the public definitions."""

import json
import random

import pytest
import torch

from fib_apply import ops
from fib_apply.data import Definition
from fib_apply.ops import fp8
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.rmsnorm import FusedAddRMSNorm, RMSNorm
from fib_apply.ops.single_decode import SingleDecode
from fib_apply.ops.sizes import Case
from tests.attention import assert_output, attend
from tests.ops import exact

CPU = torch.device("cpu")
SAMPLES = [sample for kind in ops.kinds().values() for sample in kind.samples()]
each_sample = pytest.mark.parametrize(("op", "case"), SAMPLES, ids=[op.name for op, _ in SAMPLES])


def run_of(definition):
    scope = {}
    exec(definition["reference"], scope)

    def run(inputs):
        outputs = scope["run"](*(inputs[name] for name in definition["inputs"]))
        return outputs if isinstance(outputs, tuple) else (outputs,)

    return run


@pytest.mark.parametrize("kind", [RMSNorm, FusedAddRMSNorm])
@pytest.mark.parametrize(("dtype", "width", "eps"), [("bfloat16", 200, 1e-5), ("float16", 7, 1e-6)])
def test_norms_against_float64(kind, dtype, width, eps):
    op = kind(dtype, width, eps)
    for magnitude in op.magnitudes:
        inputs = op.inputs(Case(5), CPU, magnitude)
        x, weight, residual = map(inputs.get, ("hidden_states", "weight", "residual"))
        (output,) = op.reference(inputs)
        assert output.dtype == op.torch_dtype
        exact.assert_rounded(output, exact.rmsnorm(x, weight, eps, residual))


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("page_size", [1, 3, 16])
@pytest.mark.parametrize(("window", "cap"), [(-1, 0.0), (0, 0.0), (15, 0.0), (-1, 2.0), (4, 30.0)])
def test_decode_against_float64(layout, page_size, window, cap):
    op = GqaDecode("float16", 6, 2, 8, page_size, layout, window, cap)
    case = Case(6, (17, 0, 1, 16, 48, 2), scalars={"sm_scale": 0.7})
    inputs = op.inputs(case, CPU)
    (output, lse), expected = op.reference(inputs), exact.decode(op, inputs, case.lengths)
    assert inputs["sm_scale"] == 0.7
    exact.assert_rounded(output, expected[0], atol=2e-6)
    exact.assert_rounded(lse, expected[1], atol=2e-6)


@pytest.mark.parametrize(("op", "case"), SingleDecode.samples())
def test_the_single_reference_is_attention(op, case):
    inputs = op.inputs(case, CPU)
    k, v = (fp8.as_stored(inputs[name]).movedim(op.token_axis, 0) for name in "kv")
    exact, exact_lse = attend(inputs["q"], k, v, None, op.window_left, op.soft_cap, op.alibi)
    output, lse = op.reference(inputs)
    assert_output(output, exact)
    torch.testing.assert_close(lse.double(), exact_lse, rtol=1e-5, atol=1e-5)


def test_flashinfer_bench_accepts_the_definition_of_an_e4m3fnuz_cache():
    theirs = pytest.importorskip("flashinfer_bench.data")
    op = GqaDecode("bfloat16", 8, 2, 128, 1, kv_dtype=fp8.E4M3FNUZ)
    assert theirs.Definition.model_validate(op.definition()).inputs["k_cache"].dtype == "int8"


@each_sample
def test_a_definition_describes_its_op(op, case):
    """Its source stands alone, and its shapes and dtypes are those of the real tensors."""
    fields = json.loads(json.dumps(op.definition()))
    definition, inputs, axes = Definition(**fields), op.inputs(case, CPU), op.axes(case)
    outputs = run_of(fields)(inputs)
    assert all(map(torch.equal, outputs, op.reference(inputs)))
    assert list(inputs) == list(definition.inputs)
    tensors = [*inputs.values(), *outputs]
    shapes = definition.get_input_shapes(axes) + definition.get_output_shapes(axes)
    assert [list(t.shape) if torch.is_tensor(t) else None for t in tensors] == shapes
    dtypes = definition.torch_input_dtypes + definition.torch_output_dtypes
    for value, dtype in zip(tensors, dtypes, strict=True):
        given = torch.as_tensor(value).dtype
        assert given == dtype or (type(value) is int and dtype == torch.int32)
    assert ops.from_constants(fields["fib_apply"]["op"]) == op


@each_sample
def test_a_case_comes_back_from_what_a_workload_stores(op, case):
    assert op.case(op.axes(case), op.index_tensors(case)) == case


def public_op(definition):
    sizes = {name: axis.get("value") for name, axis in definition["axes"].items()}
    if "hidden_size" not in sizes:
        names = ("num_qo_heads", "num_kv_heads", "head_dim", "page_size")
        return GqaDecode("bfloat16", *map(sizes.get, names)), Case(3, (65, 0, 3))
    kind = FusedAddRMSNorm if "residual" in definition["inputs"] else RMSNorm
    eps = 1e-5 if "1e-5" in definition["reference"] else 1e-6
    return kind("bfloat16", sizes["hidden_size"], eps), Case(2)


@pytest.mark.parametrize(("pattern", "count"), [("*rmsnorm_h*", 15), ("gqa_paged_decode_*", 17)])
def test_a_public_name_has_the_public_maths(corpus, pattern, count):
    paths = list(corpus.glob(f"public/definitions/*/{pattern}.json"))
    assert len(paths) == count
    for path in paths:
        theirs = json.loads(path.read_text())
        op, case = public_op(theirs)
        ours = op.definition()
        assert (ours["name"], ours["op_type"]) == (theirs["name"], theirs["op_type"])
        for part in ("inputs", "outputs"):
            specs = [
                [(n, s["shape"], s["dtype"]) for n, s in d[part].items()] for d in (ours, theirs)
            ]
            assert specs[0] == specs[1]
        inputs = op.inputs(case, CPU, 1.0 if case.lengths else 1e-3)
        torch.testing.assert_close(op.reference(inputs), run_of(theirs)(inputs), msg=op.name)


def test_different_maths_never_shares_a_name():
    draw = random.Random(0).choice
    different = set()
    for _ in range(2000):
        dtype = draw(["bfloat16", "float16"])
        eps = draw([1e-5, 1e-6, 1.0000001e-6, 0.0])
        different.add(draw([RMSNorm, FusedAddRMSNorm])(dtype, draw([128, 4096]), eps))
        sizes = draw([8, 16]), draw([1, 8]), draw([64, 128]), draw([1, 16])
        options = draw(["NHD", "HND"]), draw([-1, 0, 1]), draw([0.0, 30.0, 30.5])
        different.add(GqaDecode(dtype, *sizes, *options))
    assert len({op.name for op in different}) == len(different) > 500


def test_a_recorded_page_table_is_compacted_and_keeps_its_sharing():
    op = GqaDecode("bfloat16", 2, 1, 8, 4)
    stored = {
        "kv_indptr": torch.tensor([1, 3, 3, 6]),
        "kv_indices": torch.tensor([-1, 90000, 7, 90000, 500, 8, -1]),
        "kv_last_page_len": torch.tensor([2, 4, 4]),
    }
    case = op.case({}, stored)
    inputs = op.inputs(case, CPU)
    assert case.lengths == (6, 0, 12)
    assert inputs["kv_indptr"].tolist() == [0, 2, 2, 5]
    assert inputs["kv_indices"].tolist() == [3, 0, 3, 2, 1]
    assert len(inputs["k_cache"]) == 4


@pytest.mark.parametrize("indptr", [[0, 9], [2, 1], [0, 3, 2]])
def test_a_page_table_that_makes_no_sense_is_refused(indptr):
    stored = {"kv_indptr": torch.tensor(indptr), "kv_indices": torch.arange(4)}
    with pytest.raises(ValueError, match="kv_indptr"):
        GqaDecode("bfloat16", 2, 1, 8, 1).case({}, stored)
