"""A lane is one call with a wrapper, workspace, stream and graph pool of its own."""

from collections.abc import Callable
from typing import Any

import torch

from fib_apply import hardware
from fib_apply.adapters.base import Call
from fib_apply.adapters.flashinfer.attention import workspace
from fib_apply.bench.checks.guard_bands import bits
from fib_apply.bench.checks.judging import Mismatch
from fib_apply.bench.harness import timing
from fib_apply.bench.harness.by_definition import OpHarness
from fib_apply.bench.harness.inputs import new_seed
from fib_apply.bench.harness.through_adapter import AdapterHarness
from fib_apply.dispatch import active
from fib_apply.evidence.records import REFERENCE
from fib_apply.ops.sizes import Case
from fib_apply.selftest.problems import OpProblem


def harness_of(problem: OpProblem) -> AdapterHarness | OpHarness:
    """In graph mode, if the adapter has one."""
    op, form, case, _ = problem
    if form == REFERENCE:
        return OpHarness(op, op.reference, case)
    workspace.cache_clear()  # setups would otherwise share one
    harness = AdapterHarness(op, form._replace(flags=(*form.flags, "graph")), case)
    return harness if harness.setup.replan else AdapterHarness(op, form, case)


class Lane:
    """Make and use it while substituting. `call` and `replay` do not wait for the device."""

    def __init__(self, problem: OpProblem) -> None:
        self.op, self.stream = problem.op, torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._faults: list[torch.Tensor] = []
        self._seen: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self._ours: Callable[[], Any]
        with torch.cuda.stream(self.stream):
            self._harness = harness = harness_of(problem)
            self.inputs, self._stock = harness.inputs(), harness.stock[0]
            before = {name: bits(x).clone() for name, x in self.inputs.items()}
            self._stock()
            self._overwritten = {n for n, x in self.inputs.items() if not bits(x).equal(before[n])}
            if isinstance(harness, AdapterHarness):
                self.replans = bool(harness.setup.replan)
                self._ours = harness.calls_of(harness.site.wrapper)[0]
            else:
                self.replans = False
                self._overwritten.update(self.op.overwrites)
                size = self.op.size(problem.case)
                call = Call(self.op, REFERENCE, size, hardware.default_index())
                self._ours = harness.substituted(active.choosers[-1](call).eager)[0]
            self.renew(problem.case)
            self.call()
            self._graph, self._returned = timing.capture(self._ours, torch.cuda.graph_pool_handle())
        self.stream.synchronize()  # the next lane's stock call may share scratch memory with this

    def renew(self, case: Case) -> None:
        """Other values, and the lengths of `case`. The baseline says what they should give."""
        self._judge()
        self._harness.refill(new_seed())
        self._harness.shorten(case)
        self._before = {name: self.inputs[name].clone() for name in self._overwritten}
        self._expected = {n: x.clone() for n, x in self._harness.results(self._stock()).items()}
        self._restore()

    def call(self) -> None:
        self._note(self._ours())

    def replay(self) -> None:
        self._graph.replay()
        self._note(self._returned)

    def require_right(self) -> None:
        with torch.cuda.stream(self.stream):
            self._judge()
            wrong = torch.stack(self._faults)
            if wrong.any():
                raise Mismatch(
                    f"{int(wrong.count_nonzero())} of {len(wrong)} comparisons differ from "
                    f"{self._harness.baseline}, in up to {int(wrong.max())} elements"
                )

    def _note(self, returned: Any) -> None:
        """Each element's least and greatest value so far, which a NaN spoils, stand for all."""
        for name, result in self._harness.results(returned).items():
            result = result.float() if result.itemsize == 1 else result  # fp8 has no minimum
            least, greatest = self._seen.get(name, (result, result))
            self._seen[name] = least.minimum(result), greatest.maximum(result)
        self._restore()

    def _restore(self) -> None:
        for name, values in self._before.items():
            self.inputs[name].copy_(values)

    def _judge(self) -> None:
        for name, extremes in self._seen.items():
            expected = self._expected[name]
            self._faults += [self.op.mismatches(name, each, expected).sum() for each in extremes]
        self._seen = {}
