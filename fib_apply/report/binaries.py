"""`fib-apply compile`: builds kernels for AMD GPUs, and prints what their binaries use."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rich import box
from rich.progress import track
from rich.table import Table

from fib_apply.bench.scheduling import amd_builds
from fib_apply.bench.scheduling.selection import JobFilter
from fib_apply.data import Solution, TraceSet
from fib_apply.errors import UserError
from fib_apply.evidence.records import toolchain_versions
from fib_apply.kernels.aot import amd_survey, trials
from fib_apply.kernels.aot.amd_report import Binary
from fib_apply.report.terminal import plain_console
from fib_apply.report.text import settings_in_words

HEADINGS = ("#", "Function", "VGPRs", "SGPRs", "LDS KiB", "Spills", "Waves", "MFMA", "Load", "Loop")
LEGEND = (
    "A row spans the problems that a configuration was built for, on storage under and over "
    "2 GiB. Waves: resident on a SIMD, by registers and LDS. Load: the widest, in bytes a lane. "
    "Loop: the main loop's instructions, then its branches, barriers and waits."
)


class BuildRow(NamedTuple):
    """Those of one configuration and function are shown as one."""

    function: str
    configuration: int
    settings: str
    faults: Sequence[str]
    binary: Binary | None


class BuildReport:
    def __init__(self, architectures: Sequence[str], everything: bool, jobs: int) -> None:
        self._architectures, self._everything, self._jobs = architectures, everything, jobs
        self.facts: list[dict[str, Any]] = []  # of each build, for `--json`
        self.failed = False

    def on_shipped_kernels(self) -> None:
        for arch in self._architectures:
            chosen, errors = trials.trials(arch, self._everything), plain_console(stderr=True)
            surveyed = track(
                amd_survey.survey(arch, chosen, self._jobs),
                f"Compiling for {arch}",
                total=len(chosen),
                console=errors,
                transient=True,
                disable=not errors.is_terminal,
            )
            builds = [build for of_trial in surveyed for build in of_trial]
            faults = []
            for name in dict.fromkeys(trial.kernel.name for trial in chosen):
                own = [build for build in builds if build.trial.kernel.name == name]
                faults += self._show_kernel(arch, name, own)
            self._conclude(arch, len(builds), faults)

    def on_dataset(
        self, root: Path, definitions: Sequence[str], names: Sequence[str], timeout: float
    ) -> None:
        dataset = TraceSet.from_path(root)
        chosen = _chosen(dataset, definitions, names)
        selection = JobFilter(dataset, [each.definition for each in chosen], (), strict=False)
        bundles = {bundle.definition.name: bundle for bundle in selection.bundles}
        idle = [each for each in chosen if each.definition not in bundles]
        for note in selection.notes:
            print(f"Note: {note}")
        for arch in self._architectures:
            limits = self._everything, timeout
            requests = [
                amd_builds.Request(arch, each, bundles[name], selection.root_of(name), *limits)
                for each in chosen
                if (name := each.definition) in bundles
            ]
            builds, faults = 0, [f"{x.name}: {x.definition} has no workloads" for x in idle]
            for request, answer in zip(
                requests, amd_builds.survey(requests, self._jobs), strict=True
            ):
                faults += self._show_solution(arch, request.solution.name, answer)
                builds += len(answer.builds)
            self._conclude(arch, builds, faults)
            if not faults and not builds:
                raise UserError("no Triton kernel was launched, so nothing was built")

    def _show_kernel(self, arch: str, name: str, builds: list[amd_survey.BuildResult]) -> list[str]:
        """Returns its faults."""
        rows, faults = [], []
        for build in builds:
            trial, settings = build.trial, settings_in_words(build.trial.config)
            rows.append(
                BuildRow(build.function, trial.number, settings, build.faults, build.binary)
            )
            problem = {"definition": trial.op.name, "over_2_gib": trial.large}
            self.facts.append(_facts_of(arch, name, rows[-1]) | problem)
            place = f"{build.function}, configuration {trial.number}, {trial.op.name}"
            faults += [f"{place}{' over 2 GiB' * trial.large}: {fault}" for fault in build.faults]
        _print_table(f"{name} on {arch}", rows)
        return faults

    def _show_solution(self, arch: str, name: str, answer: amd_builds.Answer) -> list[str]:
        """Returns its faults."""
        numbers: dict[str, int] = {}
        rows, seen, notes = [], set(), list[str]()
        faults = [f"{name}: {fault}" for fault in answer.faults]
        for build, sizes in answer.builds.items():
            number = numbers.setdefault(build.settings, len(numbers))
            rows.append(
                BuildRow(build.function, number, build.settings, build.faults, build.binary)
            )
            self.facts.append(_facts_of(arch, name, rows[-1]))
            place = f"{name}: {build.function}, configuration {number}"
            for fault in build.faults:
                if (place, fault, build.avoidable) not in seen:  # other sizes often repeat it
                    seen.add((place, fault, build.avoidable))
                    (notes if build.avoidable else faults).append(f"{place}, {sizes}: {fault}")
        if rows:
            _print_table(f"{name} on {arch}", rows)
        elif not faults:
            print(f"Note: {name} launches no Triton kernel")
        for note in notes:
            print(f"Note: {note}. Its autotuner has a sound configuration too.")
        return faults

    def _conclude(self, arch: str, builds: int, faults: Sequence[str]) -> None:
        console, version = plain_console(), toolchain_versions()["triton"]
        if builds:
            console.print(LEGEND, style="dim")
        for fault in faults:
            console.print(f"{arch}: {fault}", style="red", soft_wrap=True)
        outcome = f"{len(faults)} fault{'' if len(faults) == 1 else 's'}"
        console.print(f"{arch}: {builds} builds with Triton {version}, {outcome}\n")
        self.failed |= bool(faults)


def _chosen(dataset: TraceSet, definitions: Sequence[str], names: Sequence[str]) -> list[Solution]:
    if unknown := [name for name in names if not dataset.get_solution(name)]:
        raise UserError(f"{dataset.root} has no solution of its own named {', '.join(unknown)}")
    if unknown := [name for name in definitions if not dataset.solutions.get(name)]:
        raise UserError(f"{dataset.root} has no solution for {', '.join(unknown)}")
    listed = (dataset.solutions[name] for name in dict.fromkeys(definitions or dataset.solutions))
    asked = [each for group in listed for each in group if each.name in names or not names]
    # What is said to be plain Python may launch kernels all the same.
    chosen = [each for each in asked if each.spec.language in ("triton", "python")]
    if not chosen:
        raise UserError(f"{dataset.root} has no such solution in Triton, the one language built")
    for each in asked:
        if each not in chosen:
            print(f"Note: {each.name} is in {each.spec.language}, so it is left out")
    return chosen


def _print_table(title: str, rows: Sequence[BuildRow]) -> None:
    console = plain_console()
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True)
    for heading in HEADINGS:
        justify: Literal["left", "right"] = "left" if heading in ("Function", "MFMA") else "right"
        table.add_column(heading, justify=justify, overflow="fold")
    groups: dict[tuple[int, str], list[BuildRow]] = {}
    for row in rows:
        groups.setdefault((row.configuration, row.function), []).append(row)
    for (number, function), group in groups.items():
        binaries = [row.binary for row in group if row.binary]
        table.add_row(
            str(number),
            function,
            _span(binary.vgprs for binary in binaries),
            _span(binary.sgprs for binary in binaries),
            _span(-(-binary.lds // 1024) for binary in binaries),
            _span(binary.spills for binary in binaries),
            _span(binary.occupancy for binary in binaries),
            "\n".join(sorted({shape for binary in binaries for shape in binary.mfma_shapes})),
            _span(max(binary.loads, default=0) for binary in binaries),
            _loop(binaries),
            style="red" if any(row.faults for row in group) else None,
        )
    console.print(table)
    for number, settings in {row.configuration: row.settings for row in rows}.items():
        console.print(f"{number:>4}: {settings or 'the defaults'}", style="dim", soft_wrap=True)
    console.print()


def _facts_of(arch: str, solution: str, row: BuildRow) -> dict[str, Any]:
    facts = {"arch": arch, "solution": solution, **row._asdict()}
    if binary := facts.pop("binary"):
        names = ("vgprs", "sgprs", "lds", "spills", "occupancy", "mfma_shapes")
        facts |= {name: getattr(binary, name) for name in names}
        facts["main_loop"] = (loop := binary.main_loop) and loop._asdict()
    return facts


def _loop(binaries: Sequence[Binary]) -> str:
    loops = [loop[:4] for binary in binaries if (loop := binary.main_loop)]
    size, *counts = map(_span, zip(*loops, strict=True)) if loops else [""]
    return f"{size}\n{'/'.join(counts)}".strip()


def _span(values: Iterable[float]) -> str:
    ordered = sorted(values)
    return "-".join(dict.fromkeys(f"{value:g}" for value in ordered[:1] + ordered[-1:]))
