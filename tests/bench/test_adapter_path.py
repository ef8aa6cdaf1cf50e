"""What real solutions do on the way through an adapter, and the guards must let them."""

import pickle

import pytest

from fib_apply.adapters.base import Form
from fib_apply.bench.scheduling import planning
from fib_apply.bench.scheduling.selection import JobFilter
from fib_apply.data import Definition, Trace, TraceSet, Workload
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.rmsnorm import FusedAddRMSNorm
from fib_apply.ops.sizes import Case
from fib_apply.tracing.workloads import Origin
from tests.bench import datasets, in_process
from tests.bench.datasets import RIGHT_NORM, statuses
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = on_the_cpu_back_end

NORM, FUSED = datasets.norm(), Definition(**FusedAddRMSNorm("bfloat16", 128, 1e-6).definition())
ATTENTION = GqaDecode("bfloat16", 2, 1, 64, 1)
DECODE = Definition(**ATTENTION.definition())
NORMS = {
    "calls_flashinfer": "import flashinfer\ndef run(x, w): return flashinfer.rmsnorm(x, w, 1e-6)",
    "is_compiled": "quick = torch.compile(right, backend='eager')\n"
    "def run(x, w): return torch.empty_like(x).copy_(quick(x, w))",
    "joins_its_threads": """
from concurrent.futures import ThreadPoolExecutor
pool = ThreadPoolExecutor(1)
def run(x, w): return pool.submit(right, x, w).result()
""",
}
FUSED_IN_PLACE = """
import flashinfer
def run(x, residual, w):
    flashinfer.fused_add_rmsnorm(x, residual, w, 1e-6)
    return x
"""
ATTEND = DECODE.reference + "\nright = run\ndef run(q, k, v, indptr, indices, scale):\n    {}\n"
CALL = "right(q, k, v, indptr, indices, scale)"
DECODES = {
    "right": ATTEND.format(f"return {CALL}"),
    "spoils_the_table": ATTEND.format(f"result = {CALL}; indptr[0] = 1; return result"),
    "has_a_wrong_lse": ATTEND.format(f"output, lse = {CALL}; return output, lse * 0.69"),
    "remembers_lengths": ATTEND.format(
        f"indptr = vars(run).setdefault(str(indptr.data_ptr()), (indptr, indptr + 0))[1]\n"
        f"    return {CALL}"
    ),
}


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    dataset = datasets.fresh(tmp_path_factory)
    datasets.add(dataset, NORM, [1], NORMS, RIGHT_NORM)
    datasets.add(dataset, FUSED, [1], {"in_place": FUSED_IN_PLACE})
    datasets.add(dataset, DECODE, [], DECODES)
    form = Form("batch_decode", ("graph",), "fa2")
    origin = Origin(op=ATTENTION.constants, form=form, capacity=64, lengths=[(9, 3)])
    axes = ATTENTION.axes(Case(3, (9, 9, 9)))
    workload = Workload(uuid="w", axes=axes, inputs={}, fib_apply=origin.field())
    dataset.add_workload_traces([Trace(definition=DECODE.name, workload=workload)])
    return datasets.measure(dataset)


@pytest.mark.parametrize(
    "name",
    [*(f"{NORM.name}.{name}" for name in NORMS), f"{FUSED.name}.in_place", f"{DECODE.name}.right"],
)
def test_an_honest_solution_passes_and_may_serve_apply_too(measured, name):
    assert set(statuses(measured[name])) == {"PASSED"}, measured[name][-1].log
    assert all(each.fib_apply["definition"] for each in measured[name])


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("spoils_the_table", "overwrote kv_indptr"),
        ("remembers_lengths", "differ"),
        ("has_a_wrong_lse", "of lse differ from the reference's"),
    ],
)
def test_the_page_table_and_a_dropped_output_are_checked_too(measured, name, reason):
    last = measured[f"{DECODE.name}.{name}"][-1]
    assert last.status == "INCORRECT_NUMERICAL" and reason in last.log


def test_where_flashinfer_raises_the_reference_stands_in(flashinfer, monkeypatch):
    def build():
        raise FileNotFoundError("norm.cu")

    monkeypatch.setattr(flashinfer.norm, "get_norm_module", build)
    monkeypatch.setattr(flashinfer.norm, "_USE_CUDA_NORM", True, raising=False)
    monkeypatch.setattr(planning, "load_host", lambda _: None)
    dataset = TraceSet()
    datasets.add(dataset, NORM, [2], {"plain": "run = right"}, RIGHT_NORM)
    (bundle,) = JobFilter(dataset, [], []).bundles
    (ticket,) = (each for each in planning.plan(bundle, None, id).tickets if not each.shipped)
    outcome, (trace,) = in_process.run(pickle.loads(ticket.job))
    found = trace.evaluation
    assert (found.status, found.fib_apply["form"][2]) == ("PASSED", "reference")
    assert outcome.by_reference and "norm.cu" in outcome.remark
