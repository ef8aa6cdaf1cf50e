"""Takes the decode loop through the three steps in a scratch dataset, and narrates them."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich import box
from rich.table import Table

from fib_apply import settings
from fib_apply.bench.config import BenchmarkConfig
from fib_apply.bench.scheduling.workers import child_environment
from fib_apply.data import BuildSpec, Solution, SourceFile, SupportedLanguages, TraceSet
from fib_apply.data.trace_set import counts_of
from fib_apply.demo.subjects import DemoModel
from fib_apply.errors import UserError
from fib_apply.report.terminal import NARROW, plain_console, run_and_report

# Runs the model as `fib-apply exec` would, and saves its measurements and the counters.
LAUNCHER = """
import importlib, json, sys, fib_apply, fib_apply.cpu_backend, torch
if not torch.cuda.is_available():
    fib_apply.cpu_backend.install()
else:  # the run is too short to time if it begins while kernels are being built
    import flashinfer
    torch.cuda.init()
    fib_apply.wait_for_builds()
module, arguments, output = sys.argv[1:]
torch.set_grad_enabled(False)
rates, logits = {}, {}
for name, rate, values in importlib.import_module(module).measure(*json.loads(arguments)):
    rates[name], logits[name] = rate, values
stats = fib_apply.stats()
torch.save((rates, logits, stats["hits"], stats["misses"]), output)
"""
WRONG_EPS = """
import torch

def run(hidden_states, weight):
    return torch.nn.functional.rms_norm(hidden_states, weight.shape, weight, eps={eps})
"""


class DemoRun(NamedTuple):
    rates: dict[str, float]
    logits: dict[str, torch.Tensor]
    hits: int
    misses: int


def tour(subject: DemoModel) -> int:
    on_gpu, patch_torch = torch.cuda.is_available(), settings.toggle(settings.PATCH_TORCH)
    say = plain_console(width=NARROW).print
    if not on_gpu:
        say(
            "There is no GPU, so flashinfer runs on the CPU back end and Triton interprets the "
            "kernels.\nThey are checked for real, but they are slow, and the speeds mean nothing.\n"
        )
    with tempfile.TemporaryDirectory(prefix="fib-apply-demo-") as scratch:
        root, output = Path(scratch, "dataset"), Path(scratch, "run.pt")

        def model(arguments: list[Any], **variables: str) -> DemoRun:
            launcher = [sys.executable, "-c", LAUNCHER]
            command = [*launcher, subject.module, json.dumps(arguments), str(output)]
            environment = child_environment(FIB_DATASET_PATH=str(root), **variables)
            if subprocess.run(command, env=environment, stdout=subprocess.DEVNULL).returncode:
                raise UserError(
                    "the model failed, as shown above. Without a GPU, it needs the `cpu` extra."
                )
            return DemoRun(*torch.load(output))

        say(f"1. Trace: {settings.TRACING}=1, on {subject.description}")
        model(subject.traced_arguments, **{settings.TRACING: "1"})
        dataset = TraceSet.from_path(root)
        say(_traced(dataset))

        say("2. Measure: fib-apply run. To show a refusal, we add a solution with the wrong eps.")
        _add_wrong_solution(dataset, 1e-5 if subject.eps < 5e-6 else 1e-6)
        run_and_report(root, BenchmarkConfig(num_trials=3 if on_gpu else 1), width=NARROW)

        forced = {} if on_gpu else {"FIB_MIN_SPEEDUP": "0"}
        toggles = [settings.APPLY] if subject.decode else [settings.APPLY, settings.SAMPLING]
        shown = " ".join(f"{name}=1" for name in toggles)
        say(f"\n3. Apply: {shown}" + ("" if on_gpu else ", forced by FIB_MIN_SPEEDUP=0"))
        before = model(subject.timed_arguments)
        variables = dict.fromkeys(toggles, "1") | forced
        afters = {
            value: model(subject.timed_arguments, **variables, **{settings.PATCH_TORCH: value})
            for value in (["0", "1"] if patch_torch else ["0"])
        }
    for value, after in afters.items():
        if patch_torch:
            say(f"\nWith {settings.PATCH_TORCH}={value}:")
        _compare(subject, before, after)
    say("The logits agree, to within rounding.")
    return 0


def _compare(subject: DemoModel, before: DemoRun, after: DemoRun) -> None:
    say = plain_console(width=NARROW).print
    error_of = _error_until_parting if subject.decode else _error
    errors = {name: error_of(before.logits[name], after.logits[name]) for name in before.logits}
    for line in _texts(subject, before, after):
        say(line, soft_wrap=True)
    say(_speeds(before, after, errors))
    say(f"{after.hits} calls were substituted; {after.misses} had no winner.")
    if not all(error <= subject.most_logit_error for error in errors.values()):
        raise UserError("the logits differ by more than rounding explains. Please report this.")


def _error(before: torch.Tensor, after: torch.Tensor) -> float:
    return float((after - before).norm() / before.norm())


def _error_until_parting(before: torch.Tensor, after: torch.Tensor) -> float:
    """Rounding may decide a near tie otherwise, and later rows then continue different texts."""
    same = [bool(a.argmax() == b.argmax()) for a, b in zip(before, after, strict=False)]
    comparable = len(same) if all(same) else same.index(False) + 1
    return _error(before[:comparable], after[:comparable])


def _texts(subject: DemoModel, before: DemoRun, after: DemoRun) -> Iterator[str]:
    if subject.decode is None:
        return
    # The last mode is the fastest.
    old, new = ([*run.logits.values()][-1].argmax(-1).tolist() for run in (before, after))
    yield f"\nPrompt: {subject.prompt}"
    yield f"Before: {subject.decode(old)}"
    yield f"After:  {subject.decode(new)}"
    if old != new:
        yield "The texts part at one token, and the logits are compared up to there."


def _add_wrong_solution(dataset: TraceSet, eps: float) -> None:
    spec = BuildSpec(
        language=SupportedLanguages.PYTHON,
        target_hardware=["any"],
        entry_point="main.py::run",
        destination_passing_style=False,
    )
    definition = next(name for name in dataset.definitions if name.startswith("rmsnorm"))
    sources = [SourceFile(path="main.py", content=WRONG_EPS.format(eps=eps))]
    dataset.add_solution(
        Solution(name="wrong_eps", definition=definition, author="demo", spec=spec, sources=sources)
    )


def _traced(dataset: TraceSet) -> Table:
    table = Table("Definition", "Workloads", "Calls", "Replays", box=box.SIMPLE_HEAD)
    counts = counts_of(dataset)
    for name in dataset.definitions:
        own = [count for (definition, _), count in counts.items() if definition == name]
        totals = (sum(each[kind] for each in own) for kind in ("calls", "replays"))
        table.add_row(name, str(len(own)), *map(str, totals))
    return table


def _speeds(before: DemoRun, after: DemoRun, errors: dict[str, float]) -> Table:
    headings = ("Batch x context", "Tokens/s before", "Tokens/s after", "Ratio", "Logits differ by")
    table = Table(*headings, box=box.SIMPLE_HEAD)
    for name, rate in before.rates.items():
        new = after.rates[name]
        rates = (f"{each:.0f}" if each >= 10 else f"{each:.2g}" for each in (rate, new))
        table.add_row(name, *rates, f"{new / rate:.3g}x", f"{errors[name]:.2%}")
    return table
