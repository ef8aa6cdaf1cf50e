"""A lane is one call with a wrapper, workspace, stream and graph pool of its own."""

from types import SimpleNamespace

import pytest
import torch

from fib_apply import hardware
from fib_apply.adapters.base import adapters
from fib_apply.adapters.flashinfer.attention import workspace
from fib_apply.bench.harness import timing
from fib_apply.bench.harness.by_definition import OpHarness
from fib_apply.bench.harness.inputs import new_seed
from fib_apply.bench.harness.through_adapter import AdapterHarness
from fib_apply.dispatch import active
from fib_apply.errors import Declined
from fib_apply.evidence.records import REFERENCE
from fib_apply.kernels.launch.catalog import kernels, kernels_for


def problems():
    """By adapter: its first sample that a shipped kernel serves, and that kernel.

    A kernel that has no adapter is listed under its own name, and is called by its definition's.
    """
    found = {}
    for name, adapter in adapters().items():
        for op, case in adapter.op_class.samples():
            kernel = next(iter(kernels_for(op, adapter.kernel_operands(op))), None)
            if kernel and adapter.serves(op):
                found.setdefault(name, (op, lengthened(op, case), kernel))
    adapted = {kernel.name for *_, kernel in found.values()}
    for name, kernel in kernels().items():
        if name not in adapted:
            found[name] = (*kernel.module.OPS[0].samples()[0], kernel)
    return found


def lengthened(op, case):
    """Long enough to be split among programs, which is when scratch memory is used."""
    if not case.lengths:
        return case
    ladder = op.ladder([op.size(case)._replace(length=2048)], small=False)
    return min(ladder, key=lambda each: (each.rows == 1, abs(max(each.lengths) - 2048)))


def harness_of(name, op, case):
    """In graph mode, if the adapter has one."""
    if name not in adapters():
        return OpHarness(op, op.reference, case)
    workspace.cache_clear()  # setups would otherwise share one
    form = adapters()[name].usual_forms()[-1]
    try:
        harness = AdapterHarness(op, form._replace(flags=(*form.flags, "graph")), case)
    except Declined as reason:  # a sample may be of another release's maths
        pytest.skip(str(reason))
    return harness if harness.setup.replan else AdapterHarness(op, form, case)


class Lane:
    """Make and use it while substituting. `call` and `replay` do not wait for the device."""

    def __init__(self, name, op, case):
        self.op, self.stream, self.faults = op, torch.cuda.Stream(), []
        with torch.cuda.stream(self.stream):
            self._harness = harness = harness_of(name, op, case)
            self.inputs, self._stock, self._seen = harness.inputs(), harness.stock[0], {}
            self.counted = name in adapters()  # whether `stats` sees its calls
            self.replans = self.counted and bool(harness.setup.replan)
            if self.counted:
                self._ours = harness.calls_of(harness.site.wrapper)[0]
            else:
                call = SimpleNamespace(op=op, form=REFERENCE, device=hardware.default_index())
                self._ours = harness.substituted(active.choosers[-1](call).eager)[0]
            before = {name: x.clone() for name, x in self.inputs.items()}
            self._stock()
            self._overwritten = [n for n, x in self.inputs.items() if not x.equal(before[n])]
            self.renew(case)
            self.call()
            pool = torch.cuda.graph_pool_handle()
            self._graph, self._returned = timing.capture(self._ours, pool)

    def renew(self, case):
        """Other values, and the lengths of `case`. flashinfer says what they should give."""
        self._judge()
        self._harness.refill(new_seed())
        self._harness.shorten(case)
        self._before = {name: self.inputs[name].clone() for name in self._overwritten}
        self._expected = {n: x.clone() for n, x in self._harness.results(self._stock()).items()}
        self._restore()

    def call(self):
        self._note(self._ours())

    def replay(self):
        self._graph.replay()
        self._note(self._returned)

    def assert_right(self):
        with torch.cuda.stream(self.stream):
            self._judge()
            wrong = torch.stack(self.faults).tolist()
        assert not any(wrong), f"{self.op.name}: wrong elements in each check: {wrong}"

    def _note(self, returned):
        """Each element's least and greatest value so far, which a NaN spoils, stand for all."""
        for name, result in self._harness.results(returned).items():
            least, greatest = self._seen.get(name, (result, result))
            self._seen[name] = least.minimum(result), greatest.maximum(result)
        self._restore()

    def _restore(self):
        for name, values in self._before.items():
            self.inputs[name].copy_(values)

    def _judge(self):
        for name, extremes in self._seen.items():
            expected = self._expected[name]
            self.faults += [self.op.mismatches(name, each, expected).sum() for each in extremes]
        self._seen = {}
