"""Remembers what an attention wrapper's `plan` decided, on the wrapper, for its `run`.

A family of wrappers reads its planner's arguments into a `Kind` and operands, and stores them
through its `Plans`. The key of a run is that kind, followed by the run's own options.
"""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fib_apply import hardware
from fib_apply.adapters.base import Adapter, Call, Observer, Snapshot, Tensors, require
from fib_apply.adapters.flashinfer.schedules import Schedule
from fib_apply.errors import Declined
from fib_apply.ops.sizes import Size, power_above

NEVER_PLANNED = "the wrapper was not planned while fib_apply was on"
UNREAD = "the plan has not been read"
ONLY_REPLAYED = "the wrapper had long been planned and not run"
MOST_UNREAD = 64  # plans in a row, after which a family's graph wrappers are taken to be replayed
Outline = tuple[dict[str, Any], dict[str, int]]  # a layout, and the axes that lengths do not tell
Replays = list[tuple[Any, "Plan"]]  # the keys of runs that a graph will replay, with their plan


@dataclass(frozen=True, eq=False)
class Kind:
    """What many plans have in common. Interned, so that a key holding one hashes quickly."""

    op: Any
    backend: str
    graph: bool
    size: Size
    device: int
    details: Any = None  # the family's own


kind_of = functools.lru_cache(maxsize=32768)(Kind)


class WrapperMemory:
    """What a wrapper keeps from plan to plan. A captured graph may point at its counters and
    lengths, so none is freed before the wrapper."""

    def __init__(self) -> None:
        # In graph mode, the runs seen so far, which each later plan is taken to replay.
        self.runs: dict[tuple[Any, ...], Outline] = {}
        self._counters: list[Tensor] = []  # the last is in use
        self._lengths: dict[int, Tensor] = {}
        self._floats: Tensors = ()  # a workspace and its view

    def reserve(self, workspace: Tensor, counters: int) -> tuple[Tensor, Tensor]:
        """The workspace as float32, and at least so many counters."""
        if not self._floats or self._floats[0] is not workspace:
            require(workspace.is_contiguous(), "the workspace is not contiguous")
            raw = workspace.view(-1).view(torch.uint8)
            self._floats = workspace, raw[: len(raw) // 4 * 4].view(torch.float32)
        return self._floats[1], self.counters(workspace, power_above(counters))

    def counters(self, like: Tensor, count: int) -> Tensor:
        """At least so many int32 zeros on the device of `like`, which kernels leave zero."""
        if not self._counters or self._counters[-1].numel() < count:
            require(not hardware.capturing(like.get_device()), NEVER_PLANNED)
            with torch.inference_mode(False):  # later plans may be made outside it
                self._counters.append(like.new_zeros(count, dtype=torch.int32))
        return self._counters[-1]

    def copies(self, like: Tensor, *lengths: list[int]) -> Tensors:
        """The planned lengths, on the device of the int32 `like`. A plain wrapper holds the
        caller's own tensors, which may change before the run."""
        joined = torch.tensor([*itertools.chain(*lengths)], dtype=torch.int32, device="cpu")
        with torch.inference_mode(False):
            if (count := joined.numel()) not in self._lengths:
                self._lengths[count] = like.new_empty(count)
            kept = self._lengths[count].copy_(joined, non_blocking=True)
            return tuple(torch.split_with_sizes(kept, [*map(len, lengths)]))


@dataclass(slots=True)
class Plan:
    kind: Kind | str  # or why its runs are declined
    era: object
    scratch: WrapperMemory
    is_current: Callable[[Any], bool]  # of its wrapper; if not, somebody has planned that unseen
    schedule: Schedule | None  # if flashinfer's kernel reads its lengths there
    streams: dict[bool, int] = field(default_factory=dict)  # of its eager and its captured runs
    partials: Any = None  # the part of the workspace that takes the results of splits
    operands: Tensors = ()  # the kernel's last: index tensors, masks and counters
    pages: int | None = 0  # how far the page indices are in use, if known
    batch: int = 0  # prefill's requests
    rows: int = 0  # and all their queries
    least_cache: int = 0  # in pages, where flashinfer checks it
    unread: "Reader | None" = None  # if this only stands in for the plan

    def replays(self) -> Replays:
        return [((self.kind, *run), self) for run in self.scratch.runs]


Reader = Callable[[Any], Plan]  # given the wrapper, stores its plan


class Plans:
    """Those of one family. `held` names the attributes that flashinfer's run takes from a plan."""

    def __init__(self, *held: str) -> None:
        self._held, self._era, self._unread = held, object(), 0

    def observer(
        self, targets: Sequence[str], planned: Callable[..., Replays], ignored: Sequence[str]
    ) -> Observer:
        return Observer(targets, planned, ignored, self.store, _unheeded)

    def store(self, wrapper: Any, kind: Kind | str, schedule: Schedule | None = None) -> Plan:
        attributes = wrapper.__dict__
        names = (*filter(attributes.__contains__, self._held),)
        previous = attributes.get("_fib_apply_plan")
        scratch = previous.scratch if previous else WrapperMemory()
        is_current = _comparison(names)(*map(attributes.get, names))
        plan = Plan(kind, self._era, scratch, is_current, schedule)
        wrapper._fib_apply_plan = plan
        return plan

    def store_lazily(self, wrapper: Any, read: Reader, same_op: bool = False) -> Replays:
        """A replayed graph is planned in every step and never run, so that is left to a run.

        Even hearing of a plan costs a step 30 µs. So in the end the wrapper's plans go unheeded
        until it runs again, and that run is declined.
        """
        last: Plan | None = wrapper.__dict__.get("_fib_apply_plan")
        in_graph = last and (last.unread or (isinstance(last.kind, Kind) and last.kind.graph))
        if not (last and in_graph) or last.schedule or last.scratch.runs:
            return read(wrapper).replays()
        self._unread += 1
        if self._unread > MOST_UNREAD:
            read, same_op = _only_replayed, False
        self.store(wrapper, last.kind if same_op else UNREAD).unread = read
        return []

    def read(self, wrapper: Any, read: Reader) -> Plan:
        self._unread = 0
        try:
            return read(wrapper)
        except Declined as reason:
            return self.store(wrapper, str(reason))

    def forget(self) -> None:
        """Full plans are about to go unobserved, so nothing may build on the last known one."""
        self._era, self._unread = object(), 0

    def previous(self, wrapper: Any) -> Kind:
        """For a planner that keeps the kernel which the last full plan chose."""
        plan: Plan | None = getattr(wrapper, "_fib_apply_plan", None)
        if plan is None or plan.era is not self._era:
            raise Declined(NEVER_PLANNED)
        if plan.unread and plan.kind is UNREAD:
            plan = self.read(wrapper, plan.unread)
        return accepted(plan.kind)


def _only_replayed(wrapper: Any) -> Plan:
    raise Declined(ONLY_REPLAYED)


def _unheeded(wrapper: Any) -> bool:
    plan = getattr(wrapper, "_fib_apply_plan", None)
    return plan is not None and plan.unread is _only_replayed


class PlannedAdapter(Adapter):
    """Its context is a plan. A call's details have the run's `key`, `sm_scale` and `outline`."""

    def remember(self, call: Call, plan: Plan, tensors: Tensors) -> None:
        if "graph" in call.form.flags and call.details.key not in plan.scratch.runs:
            self.check(call, tensors)
            plan.scratch.runs[call.details.key] = call.details.outline(tensors)

    def snapshot(self, call: Call, plan: Plan, tensors: Tensors) -> Snapshot:
        run = call.details
        layout, axes = run.outline(tensors) if tensors else plan.scratch.runs[run.key]
        return Snapshot(layout, axes, {"sm_scale": run.sm_scale}, self.traced_table(call, plan))

    @abstractmethod
    def traced_table(self, call: Call, plan: Plan) -> dict[str, Tensor]:
        """The index tensors that a workload records."""


def current(wrapper: Any) -> Plan:
    plan: Plan | None = wrapper.__dict__.get("_fib_apply_plan")
    if plan is None or not plan.is_current(wrapper):
        raise Declined(NEVER_PLANNED)
    if plan.schedule:
        plan.schedule.check(wrapper)
    return plan


def accepted(kind: Kind | str) -> Kind:
    if isinstance(kind, str):
        raise Declined(kind)
    return kind


@functools.cache
def _comparison(names: tuple[str, ...]) -> Any:
    """Given the objects under these names, makes a test of whether a wrapper still holds them.
    It is written out, since every run pays for it and a loop takes several times as long."""
    tests = " and ".join(f"wrapper.{name} is {name}" for name in names)
    return eval(f"lambda {', '.join(names)}: lambda wrapper: {tests or True}")
