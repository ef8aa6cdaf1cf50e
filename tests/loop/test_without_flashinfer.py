"""One `run` without flashinfer measures kernels that are called by name, and torch's linear."""

import json
import os
import shutil

import pytest
import torch

from fib_apply import apply, enable_apply, enable_tracing, hardware, settings
from fib_apply.bench.scheduling import planning
from fib_apply.bench.scheduling.selection import JobFilter
from fib_apply.data import Definition, TraceSet
from fib_apply.dispatch import active
from fib_apply.evidence.records import REFERENCE
from fib_apply.kernels.launch.catalog import kernels
from fib_apply.ops.append import AppendPagedKV
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.rmsnorm import RMSNorm, rmsnorm
from fib_apply.ops.sizes import Case
from tests.cli import commands
from tests.conftest import CHECKOUT
from tests.dispatch.counting import counted
from tests.evidence.measured import Dataset
from tests.loop.applications import QUICKLY
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = pytest.mark.slow

DEVICE = hardware.torch_device(hardware.default_index())
NORM, DECODE = RMSNorm("bfloat16", 96, 1e-6), GqaDecode("bfloat16", 2, 1, 64, 1)
APPEND = AppendPagedKV("bfloat16", 1, 64, 1)
THEIRS = {
    **NORM.definition(),
    "name": "my_norm",
    "fib_apply": None,
    "reference": "import torch\ndef run(hidden_states, weight):\n"
    "    x = hidden_states.float()\n"
    "    return (x / (x.pow(2).mean(-1, True) + 1e-6).sqrt() * weight).to(weight.dtype)\n",
}
TRACED = [
    (NORM.name, NORM, Case(2)),
    ("my_norm", NORM, Case(2)),
    (DECODE.name, DECODE, Case(2, (3, 4))),
    (APPEND.name, APPEND, Case(1)),
]
LINEAR = "gemm_n48_k64_bias"
APPLICATION = f"""
import json, sys
{{first}}
if {DEVICE.type == "cpu"}:
    import fib_apply.cpu_backend
    fib_apply.cpu_backend.install()
import torch
torch.manual_seed(0)
layer = torch.nn.Linear(64, 48, dtype=torch.float16, device={DEVICE.type!r})
x = torch.randn(1, 2, 64, dtype=torch.float16, device={DEVICE.type!r})
with torch.inference_mode():
    error = (layer(x).double() - x.double() @ layer.weight.double().T - layer.bias).abs().max()
assert error < 2e-3 and "flashinfer" not in sys.modules
print(json.dumps(fib_apply.stats()))
"""


def linear(python, root, first, **variables):
    """Runs that application in a process of its own. Returns its counters."""
    source = APPLICATION.format(first=first)
    return json.loads(python(source, FIB_PATCH_TORCH=1, FIB_DATASET_PATH=root, **variables).stdout)


@pytest.fixture(scope="module")
def measured(tmp_path_factory, python):
    root, hidden = tmp_path_factory.mktemp("dataset"), tmp_path_factory.mktemp("hidden")
    (hidden / "flashinfer.py").write_text("raise ModuleNotFoundError(name='flashinfer')")
    TraceSet(root).add_definition(Definition(**THEIRS))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FIB_CACHE_PATH", str(hidden / "cache"))
        with enable_tracing(root):
            for name, op, case in TRACED:
                apply(name, [*op.inputs(case, DEVICE).values()], fallback=lambda *_: None)
        linear(python, root, "import fib_apply", FIB_ENABLE_TRACING=1)
        path = os.pathsep.join([str(hidden), str(CHECKOUT), os.getenv("PYTHONPATH", "")])
        output = python("-m", "fib_apply", "run", "--local", root, *QUICKLY, PYTHONPATH=path).stdout
    return root, output


def served(root, name, inputs):
    """The result, or None if the fallback got the call."""
    with enable_apply(root):
        return apply(name)(lambda *_: None)(*inputs)


@pytest.fixture(autouse=True)
def _even_if_slower(monkeypatch, request):
    monkeypatch.setenv("FIB_MIN_SPEEDUP", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")  # so that a first call waits for its build
    if "check" not in request.node.originalname:
        request.getfixturevalue("unchecked")


def test_run_holds_each_kernel_to_the_reference_on_a_ladder(measured):
    root, output = measured
    traces = TraceSet.from_path(root).traces
    assert "Against the reference" in output and "flashinfer cannot be imported" in output
    assert set(traces) == {LINEAR, *(name for name, *_ in TRACED)}
    for found in (traces[name] for name, *_ in TRACED):
        assert len({str(each.workload.axes) for each in found}) > 1
        for evaluation in (each.evaluation for each in found):
            assert evaluation.status == "PASSED", evaluation.log
            assert evaluation.fib_apply["form"] == json.loads(json.dumps(REFERENCE))
            assert "flashinfer" not in evaluation.environment.libs


@pytest.mark.parametrize(
    ("name", "op", "case"),
    [
        (NORM.name, NORM, Case(3)),
        ("my_norm", NORM, Case(3)),
        (DECODE.name, DECODE, Case(2, (9, 2))),
    ],
)
def test_a_size_between_the_measured_ones_is_served(measured, name, op, case):
    inputs = op.inputs(case, DEVICE)
    got = served(measured[0], name, inputs.values())
    got = got if isinstance(got, tuple) else (got,)
    for each in zip(op.definition()["outputs"], got, op.reference(inputs), strict=True):
        assert not op.mismatches(*each).any()


def test_caches_are_updated_in_place_whatever_the_tables_size(measured):
    inputs = APPEND.inputs(Case(2), DEVICE)
    inputs["kv_indices"] = inputs["kv_indices"].repeat(50)
    expected = APPEND.reference(inputs)
    k, v = served(measured[0], APPEND.name, inputs.values())
    assert k is inputs["k_cache"] and k.equal(expected[0]) and v.equal(expected[1])


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda x: x.repeat(1, 2)[:, ::2], "hidden_states is not contiguous"),
        (lambda x: x.repeat(2, 1).view(-1)[1:193].view(2, 96), "hidden_states is unaligned"),
        (lambda x: x.float(), "hidden_states is not bfloat16"),
        (lambda x: x.requires_grad_(), "gradients are needed"),
    ],
)
def test_odd_tensors_go_to_the_fallback(measured, spoil, reason):
    x, weight = NORM.inputs(Case(2), DEVICE).values()
    with counted() as counts:
        assert served(measured[0], NORM.name, (spoil(x), weight)) is None
    assert counts[reason] == 1


def test_sizes_beyond_the_ladder_and_excluded_kernels_are_misses(measured, monkeypatch):
    assert served(measured[0], NORM.name, NORM.inputs(Case(99), DEVICE).values()) is None
    monkeypatch.setenv("FIB_EXCLUDE", "fib_apply.rmsnorm")
    assert served(measured[0], NORM.name, NORM.inputs(Case(2), DEVICE).values()) is None


def test_shipped_evidence_needs_no_dataset(measured, dataset_path, monkeypatch):
    monkeypatch.setattr(settings, "SHIPPED_DATASET", measured[0])
    inputs = NORM.inputs(Case(3), DEVICE)
    out = torch.empty_like(inputs["hidden_states"])
    with enable_apply():
        assert apply(NORM.name, (*inputs.values(), out)) is None
    assert not NORM.mismatches("output", out, NORM.reference(inputs)[0]).any()
    assert not dataset_path.exists()


def test_an_edited_definition_gets_no_kernel(measured, tmp_path):
    root = shutil.copytree(measured[0], tmp_path / "edited")
    for name in (NORM.name, "my_norm"):
        (path,) = (root / "definitions").rglob(f"{name}.json")
        path.write_text(path.read_text().replace("1e-0", "1e-").replace("1e-6", "0.5"))
        assert served(root, name, NORM.inputs(Case(2), DEVICE).values()) is None


def test_a_kernel_that_cannot_be_built_is_switched_off(measured, monkeypatch, caplog):
    monkeypatch.setattr(kernels()["fib_apply.rmsnorm"].module, "launches", None)
    assert served(measured[0], NORM.name, NORM.inputs(Case(2), DEVICE).values()) is None
    assert "fib_apply.rmsnorm failed" in caplog.text


@pytest.mark.parametrize(("eps", "hits"), [(1e-6, 2), (0.5, 0)])
def test_a_check_holds_a_kernel_to_the_fallback(measured, dataset_path, monkeypatch, eps, hits):
    monkeypatch.setattr(settings, "SHIPPED_DATASET", measured[0])
    calls = []

    @apply(NORM.name)
    def norm(x, weight, out):
        calls.append(out.copy_(rmsnorm(x, weight, eps)))

    x, weight = NORM.inputs(Case(2), DEVICE).values()
    with enable_apply(), counted() as counts:
        for out in torch.zeros_like(torch.stack([x, x])):
            assert norm(x, weight, out) is None
            assert not NORM.mismatches("output", out, rmsnorm(x, weight, eps)).any()
    assert (counts.get("hits", 0), len(calls)) == (hits, 1 if hits else 2)
    assert bool([*dataset_path.rglob(f"{NORM.name}.jsonl")]) == (not hits)


@pytest.mark.parametrize(("shift", "hits"), [(0, 1), (1, 0)])
def test_a_check_holds_an_append_to_the_fallback(measured, monkeypatch, shift, hits):
    monkeypatch.setattr(settings, "SHIPPED_DATASET", measured[0])
    inputs = APPEND.inputs(Case(2), DEVICE)
    expected = APPEND.reference(inputs | {"append_key": inputs["append_key"] + shift})

    @apply(APPEND.name)
    def append(*values):
        return values[4].copy_(expected[0]), values[5].copy_(expected[1])

    with enable_apply(), counted() as counts:
        k, v = append(*inputs.values())
    assert counts.get("hits", 0) == hits and k.equal(expected[0]) and v.equal(expected[1])


@pytest.mark.parametrize(
    ("name", "caller", "kernel"),
    [(NORM.name, "@apply", "rmsnorm"), (LINEAR, "linear, torch", "gemm")],
)
def test_explain_shows_the_kernel(measured, name, caller, kernel):
    printed = commands.output("explain", "--local", measured[0], name)
    assert caller in printed and f"fib_apply.{kernel}" in printed


def test_linear_is_traced_measured_and_substituted(measured, python, monkeypatch):
    dataset = TraceSet.from_path(measured[0])
    assert [each.workload.axes for each in dataset.workloads[LINEAR]] == [{"M": 2}]
    for trace in dataset.traces[LINEAR]:
        assert (trace.solution, trace.evaluation.status) == ("fib_apply.gemm", "PASSED")
        assert "flashinfer" not in trace.evaluation.environment.libs
    monkeypatch.delenv("WORLD_SIZE")
    # Here it is one of the package's own modules that imports torch.
    stats = linear(python, measured[0], "import fib_apply.ops; fib_apply.enable_apply()")
    assert (stats["hits"], stats["misses"], stats["declined"]) == (1, 0, {})


@on_the_cpu_back_end
def test_evidence_against_any_flashinfer_counts_unless_the_reference_was_measured(
    flashinfer, dataset_path, monkeypatch
):
    monkeypatch.setenv("FIB_MIN_SPEEDUP", "1.02")
    dataset, op = Dataset(dataset_path), RMSNorm("bfloat16", 128, 1e-6)
    config = kernels()["fib_apply.rmsnorm"].space("cpu")[0]
    dataset.measure("fib_apply.rmsnorm", 1, 8, config=config, libs={"flashinfer": "0.1"})
    dataset.measure(
        "fib_apply.rmsnorm", 2, 4, config=config, device=0.5, form=[*REFERENCE], sweep="2025"
    )
    dataset.file.write_text(dataset.file.read_text().replace('"any"', f'"{op.name}"'))
    results = [
        served(dataset_path, op.name, op.inputs(Case(n), DEVICE).values()) for n in (1, 3, 5, 9)
    ]
    assert [each is not None for each in results] == [True, False, True, False]


def test_a_function_that_this_flashinfer_lacks_is_planned_against_the_reference(
    flashinfer, monkeypatch
):
    others = [each for each in active.sites if each.adapter.name != "rmsnorm"]
    monkeypatch.setattr(active, "sites", others)
    monkeypatch.setattr(planning, "load_host", lambda _: None)
    wanted = ["fused_add_rmsnorm_h4096", "rmsnorm_h4096"]
    bundles = JobFilter(TraceSet(), wanted, []).bundles
    present, (absent,) = (planning.plan(each, None, lambda _: None).tickets for each in bundles)
    assert {each.label.form == "reference" for each in present} == {False}
    assert absent.label.form == "reference"
