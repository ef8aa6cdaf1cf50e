"""The facts that `fib-apply doctor` prints, as plain data."""

import importlib.util
import os
import pkgutil
import platform
import shlex
from collections.abc import Mapping
from typing import Any

import torch

from fib_apply import settings, torch_internals
from fib_apply.adapters.base import Adapter, adapters
from fib_apply.adapters.hosts import hosts
from fib_apply.dispatch import active
from fib_apply.evidence.absence import why_unmounted
from fib_apply.evidence.currency import CURRENT
from fib_apply.evidence.records import installed_versions, optional_host
from fib_apply.report.explanation import Explainer
from fib_apply.report.overview import Overview, most_common
from fib_apply.report.records import freshness_counts
from fib_apply.report.survey import Survey
from fib_apply.torch_internals import Feature
from fib_apply.version import VERSION


def doctor_facts(survey: Survey) -> dict[str, Any]:
    dataset, gpu = survey.dataset, survey.gpu
    current = [
        name
        for name, records in survey.by_definition.items()
        if any(each.freshness == CURRENT for each in records)
    ]
    explainer = Explainer(survey)
    winning = [
        name
        for name in current
        if any(each.chosen for section in explainer.sections(name) for each in section.ranges)
    ]
    unmeasured = [
        name
        for name, definition in dataset.definitions.items()
        if name not in current
        and dataset.workloads.get(name)
        and (definition.fib_apply or dataset.solutions.get(name))
    ]
    states = {name: _state(each, survey) for name, each in sorted(adapters().items())}
    why, command = _next_step(survey, bool(current), bool(winning), len(unmeasured))
    return {
        "gpu": {"name": gpu.name, "model": gpu.model, "count": torch.cuda.device_count()},
        "versions": {"python": platform.python_version(), "fib-apply": VERSION}
        | installed_versions(),
        "unusable": survey.unusable,
        "torch_lacks": {name: each.value for name, each in torch_internals.missing.items()},
        "settings": {n: value for n, value in sorted(os.environ.items()) if n.startswith("FIB_")},
        "adapters": states,
        "dataset": {
            "path": str(survey.root),
            "exists": survey.root.is_dir(),
            "definitions": len(dataset.definitions),
            "workloads": sum(map(len, dataset.workloads.values())),
            "solutions": sum(map(len, dataset.solutions.values())),
            "problems": len(dataset.problems),
        },
        "evidence": {
            "dataset": freshness_counts(survey.own_records),
            "shipped": freshness_counts(survey.only_shipped),
            "winning": sorted(winning),
            "unmeasured": sorted(unmeasured),
        },
        "bans": [ban.model_dump(mode="json") for ban in explainer.bans.by_file.values()],
        "check": _check(survey, explainer, states),
        "next": {"why": why, "command": command},
    }


def _check(survey: Survey, explainer: Explainer, states: Mapping[str, str]) -> dict[str, Any]:
    """The definitions of which apply would substitute some call, or else the main reason."""
    overview = Overview(explainer)
    winning = [row.name for row in overview.own + overview.shipped if row.serving]
    substituted = [
        name
        for name in winning
        if any(
            states.get(section.form.adapter, "adapted") in ("adapted", "on import")
            and any(each.chosen for each in section.ranges)
            for section in overview.called(name)
        )
    ]
    why = "" if substituted else _why_nothing(survey, overview, bool(winning))
    return {"substituted": sorted(substituted), "why_nothing": why}


def _why_nothing(survey: Survey, overview: Overview, winning: bool) -> str:
    measured = [each.evidence for each in survey.own_records if each.evidence]
    needed = {"triton", *(optional_host(each.form) for each in measured)}
    if unmounted := why_unmounted(survey.root):
        return unmounted
    if lacking := sorted(needed & survey.unusable.keys()):
        return f"{lacking[0]}: {survey.unusable[lacking[0]]}"
    if winning:
        return "the calls that have winners are not adapted"
    if not overview.own:
        return f"nothing has been measured in {survey.root}"
    models = sorted({each.gpu for each in measured})
    if models and survey.gpu.model not in models:
        return f"the evidence is for another GPU ({', '.join(models)}, not {survey.gpu.model})"
    reason = most_common(row.rest for row in overview.own)[0]
    return f'the main reason is "{reason}"'


def _state(adapter: Adapter, survey: Survey) -> str:
    host = adapter.host
    if host.setting and not settings.toggle(host.setting):
        return "off"
    if host.required:
        usable = all(map(torch_internals.available, (Feature.ADAPTERS, Feature.LINEAR)))
        return "adapted" if usable else "unpatched"
    if any(site.adapter is adapter for site in active.sites):
        return "adapted"
    if host.lazy:  # importing it takes long, and may need a GPU
        return "on import" if importlib.util.find_spec(host.name) else "missing"
    if host.name in survey.unusable:
        return "missing"
    try:
        pkgutil.resolve_name(adapter.target)
    except (ImportError, AttributeError):
        return "missing"
    return "unpatched"  # and a warning has said why


def _next_step(survey: Survey, current: bool, winning: bool, unmeasured: int) -> tuple[str, str]:
    on_cpu = survey.gpu.arch == "cpu"
    if survey.unusable:
        why = f"{' and '.join(survey.unusable)} must be installed and importable"
        if on_cpu:
            return f"{why}. In fib_apply's source folder", 'pip install ".[cpu]"'
        if torch.version.hip:  # PyPI's builds are for CUDA, and would replace ROCm's
            return f"{why}: docs/rocm.md says how. Then", "fib-apply doctor"
        packages = [hosts()[n].distribution if n in hosts() else n for n in survey.unusable]
        return why, f"pip install {' '.join(packages)}"
    if Feature.ADAPTERS in torch_internals.missing.values():
        return "Upgrade fib_apply, or install another release of torch. Then", "fib-apply doctor"
    root = shlex.quote(str(survey.root))
    usual = survey.root == settings.dataset_path()
    local, variable = ("", "") if usual else (f" --local {root}", f"FIB_DATASET_PATH={root} ")
    start = f"fib-apply exec{' --cpu' * on_cpu} -- python app.py"
    if unmeasured:
        why = f"Measure the definitions that have no current evidence ({unmeasured})"
        return why, f"fib-apply run --resume{local}"
    if winning:
        return "Substitute the winners", f"{variable}{settings.APPLY}=1 {start}"
    if current:
        why = "Nothing that was measured would be substituted. See why"
        return why, f"fib-apply explain{local}"
    return "Record the application's calls", f"{variable}{settings.TRACING}=1 {start}"
