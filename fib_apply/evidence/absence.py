"""Why no evidence holds for a call. Each cause has another remedy, so each is logged by itself."""

import contextlib
import functools
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fib_apply import settings
from fib_apply.adapters.base import Form
from fib_apply.evidence.currency import UNCHECKED, digest_of, why_changed
from fib_apply.evidence.reader import EvidenceReader
from fib_apply.hardware import Gpu
from fib_apply.log import printable, warn_once

Subject = str | Mapping[str, Any]  # a definition's name for `apply`, or else an op's constants
_TRACE = f"Trace the application with {settings.TRACING}=1, then"
_MOUNT = f"Check its path and its mount. If it is new, trace with {settings.TRACING}=1, then"
_AGAIN = "Go back to what was measured, or measure again"


class Cause(NamedTuple):
    kind: str
    text: str
    remedy: str = _TRACE


def warn(
    readers: Sequence[EvidenceReader], gpu: Gpu, name: str, subject: Subject, form: Form | None
) -> None:
    """The user's dataset is the first of `readers`. A call of `apply` has no `form`."""
    cause = Cause("unmeasured", "it has not been measured")
    with contextlib.suppress(OSError):  # reading the evidence has reported that
        cause = next(_causes(readers, gpu.model, subject, form), cause)
    root = shlex.quote(str(readers[0].root or "DATASET"))
    warn_once(
        printable(
            f"no evidence for {name} holds on {gpu.name}, so such calls run unchanged: "
            f"{cause.text}. {cause.remedy}: fib-apply run --local {root}"
        ),
        cause=f"no evidence {cause.kind} {'' if form else name}",
    )


def why_unmounted(root: Path | None) -> str:
    """Empty unless the user has named a dataset that is not there. A bare mount point is empty."""
    if root is None or root == settings.default_dataset_path():
        return ""
    try:
        shown = [name for name in os.listdir(root) if not name.startswith(".")]
    except FileNotFoundError:
        return f"the dataset {root} does not exist"
    except OSError as error:
        return f"the dataset {root} cannot be read ({error.strerror})"
    return "" if shown else f"the dataset {root} is an empty folder"


def _causes(
    readers: Sequence[EvidenceReader], gpu_model: str, subject: Subject, form: Form | None
) -> Iterator[Cause]:
    """The most telling first."""
    if why := why_unmounted(readers[0].root):
        yield Cause("unmounted", why, _MOUNT)
    digest = functools.cache(lambda name: digest_of(name, readers[0].solution))
    for reader in readers:
        whose = "the shipped" if reader.root == settings.SHIPPED_DATASET else "the dataset's"
        found = [*reader.measured(gpu_model, subject)]
        found.sort(key=lambda pair: (not pair[1], pair[0].evidence.sweep))
        for (solution, evidence, _), stale in reversed(found):
            if form not in (None, evidence.form):
                continue
            if stale == UNCHECKED:
                yield Cause(stale, f"solution {solution} was {stale}", "Measure it again")
            elif stale:
                text = f"{whose} evidence is for other versions ({stale})"
                yield Cause(text, text, _AGAIN if reader is readers[0] else _TRACE)
            elif changed := why_changed(evidence.digest, digest(solution)):
                yield Cause("changed", f"solution {solution} {changed}", _AGAIN)
        if form and found:
            yield Cause("form", f"{whose} evidence is for other forms of the call")
        if found and not any(each.evidence.device for each, _ in found):
            yield Cause("failed", "no solution has passed its checks", "Mend one, then")
        models = reader.gpu_models()
        if models and gpu_model not in models and gpu_model not in readers[0].gpu_models():
            text = f"{whose} evidence is for another GPU ({', '.join(models)}, not {gpu_model})"
            yield Cause(text, text)
