"""The host time of other people's Triton norms, with and without the direct launch.

    python -m tests.benchmarks.outside_solutions [DATASET]

It takes a plain norm of our own, an add-and-norm that works in place, and the dataset's norms.
"""

import sys
from statistics import median
from unittest import mock

import torch

from fib_apply import hardware
from fib_apply.adapters.base import adapters
from fib_apply.bench.checks.checker import Checker
from fib_apply.bench.harness import timing
from fib_apply.bench.harness.references import bound_op
from fib_apply.bench.harness.through_adapter import AdapterHarness, load_host
from fib_apply.candidates import purity
from fib_apply.candidates.candidate import Candidate
from fib_apply.data import TraceSet
from fib_apply.evidence.records import installed_versions
from fib_apply.log import summarise
from fib_apply.ops.rmsnorm import FusedAddRMSNorm, RMSNorm
from fib_apply.ops.sizes import Case
from tests.builders.solutions import TRITON_ADD_NORM, TRITON_NORM, solution

ROWS, ROUNDS = 16, 25


def subjects(root):
    yield RMSNorm("bfloat16", 4096, 1e-6), solution("plain", TRITON_NORM.format(eps=1e-6))
    in_place = solution("in_place", TRITON_ADD_NORM, fib_apply_in_place=True)
    yield FusedAddRMSNorm("bfloat16", 4096, 1e-6), in_place
    dataset = TraceSet.from_path(root) if root else TraceSet(None)
    for name, solutions in sorted(dataset.solutions.items()):
        if "rmsnorm" in name and (op := bound_op(dataset.definitions[name], ())):
            yield from ((op, each) for each in solutions)


def measure(op, own):
    form = next(each for each in adapters().values() if each.serves(op)).usual_forms()[0]
    harness, candidate = AdapterHarness(op, form, Case(ROWS)), Candidate("", "", {}, own)
    with mock.patch.object(purity, "is_pure", lambda _: False):
        written = harness.substituted(candidate)
        written[0]()
    direct = harness.substituted(candidate)
    for _ in range(3):  # an autotuner's first call has no dry run
        direct[0]()
    harness.refill(0)
    Checker().check(harness, direct[0])
    issued, _ = timing.eager_samples([harness.stock, written, direct], 10, 100, ROUNDS)
    stock, *ours = map(median, issued)
    cells = " | ".join(f"{each:.1f} = {each / stock:.2f}x" for each in ours)
    return f"{stock:.1f} | {cells}"


def main():
    load_host("flashinfer")
    torch.set_grad_enabled(False)
    timing.use_side_stream()
    print(hardware.identify(hardware.default_index()).name, installed_versions())
    print("| Solution | Definition | flashinfer, µs | As written | Direct |\n" + "|---" * 5 + "|")
    for op, own in subjects(next(iter(sys.argv[1:]), None)):
        try:
            print(f"| {own.name} | {op.name} | {measure(op, own)} |")
        except Exception as error:
            print(f"| {own.name} | {op.name} | | | {summarise(error)} |")


if __name__ == "__main__":
    main()
