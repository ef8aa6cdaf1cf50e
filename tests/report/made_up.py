"""Results with known answers, for the reports' tests."""

from fib_apply.data import Definition
from fib_apply.evidence.records import installed_versions
from fib_apply.ops.rmsnorm import RMSNorm
from tests.records import SCALE, imported, measured

H100 = "NVIDIA H100 80GB HBM3"


def timed(own, size, microseconds, *, stock=12, hardware=H100, definition=SCALE, **facts):
    clock = {"stock": stock, "ours": microseconds, "spread": [0, 0]}
    trace = measured(own, size, stock / microseconds, definition, device=clock, host=clock, **facts)
    trace.evaluation.environment.hardware = hardware
    return trace


def norm(width):
    """An RMS norm's definition, and the facts that make a result one of flashinfer's call."""
    op = RMSNorm("bfloat16", width, 1e-6)
    definition = Definition.model_validate(op.definition())
    facts = {"op": op.constants, "form": ["rmsnorm", [], "cuda"], "libs": installed_versions()}
    return definition, facts | {"definition": definition}


def foreign(own, ratio, timestamp, hardware=H100, libs=None):
    """As another program writes a result. Without a `ratio`, the solution failed."""
    trace = imported(measured(own, 2, ratio, libs=libs))
    trace.evaluation.timestamp, trace.evaluation.environment.hardware = timestamp, hardware
    return trace
