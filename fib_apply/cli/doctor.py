"""Describe this machine, the dataset and the evidence, and name the next command.

It needs no GPU, flashinfer or Triton. Nothing in a dataset is executed.
"""

import argparse
import json
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fib_apply import settings
from fib_apply.cli import _datasets
from fib_apply.log import printable
from fib_apply.report.text import counts_in_words

EXAMPLE = "fib-apply doctor --json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _datasets.add_local(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--check",
        action="store_true",
        help="print one line, and exit with 1 if apply would substitute nothing here, or if "
        "--local is no dataset",
    )


def main(options: argparse.Namespace) -> int:
    from fib_apply.report.doctor import doctor_facts
    from fib_apply.report.survey import Survey

    if options.check and options.local:  # even where the shipped evidence would serve
        _datasets.existing_root(options.local)
    facts = doctor_facts(Survey(settings.dataset_path(options.local)))
    if options.json:
        print(json.dumps(facts, indent=2))
    elif options.check:
        print(printable(_verdict(facts)))
    else:
        for heading, text in _rows(facts):
            if text:
                print(f"{heading:12}{text}")
    return int(options.check and not facts["check"]["substituted"])


def _verdict(facts: Mapping[str, Any]) -> str:
    count, model = len(facts["check"]["substituted"]), facts["gpu"]["model"]
    if count:
        return f"Ready: apply would substitute calls of {count} definitions on {model}."
    return f"Not ready: apply would substitute nothing on {model}: {facts['check']['why_nothing']}."


def _rows(facts: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    gpu, dataset, evidence = facts["gpu"], facts["dataset"], facts["evidence"]
    count = f"{gpu['count']} x" if gpu["count"] else "none, so"
    yield "GPU", f"{count} {gpu['name']}, model {gpu['model']}"
    yield "Versions", ", ".join(map(" ".join, facts["versions"].items()))
    yield from facts["unusable"].items()
    for name, consequence in facts["torch_lacks"].items():
        yield "Torch lacks", f"{name}, so {consequence}"
    yield "Settings", " ".join(map("=".join, facts["settings"].items()))
    for state in ("adapted", "missing", "unpatched"):
        yield state.title(), _listed(n for n, each in facts["adapters"].items() if each == state)
    if "off" in facts["adapters"].values():
        yield "Off", f"torch's linear, which {settings.PATCH_TORCH}=1 adapts"
    counts = counts_in_words(
        {kind: dataset[kind] for kind in ("definitions", "workloads", "solutions")}
    )
    yield "Dataset", f"{dataset['path']}: {counts if dataset['exists'] else 'no such folder yet'}"
    if dataset["problems"]:
        yield "", f"faulty records: {dataset['problems']}, which `fib-apply validate` lists"
    yield "Evidence", f"in the dataset: {counts_in_words(evidence['dataset'])}"
    yield "", f"shipped: {counts_in_words(evidence['shipped'])}"
    yield "Winning", _listed(evidence["winning"]) or "none"
    yield "Unmeasured", _listed(evidence["unmeasured"])
    yield "Banned", _listed(ban["solution"] for ban in facts["bans"])
    yield "Next", f"{facts['next']['why']}:"
    yield "", facts["next"]["command"]


def _listed(names: Iterable[str]) -> str:
    text = printable(", ".join(names))
    lines = textwrap.wrap(text, 88, break_long_words=False, break_on_hyphens=False)
    return f"\n{'':12}".join(lines)
