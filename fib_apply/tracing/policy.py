"""Policies: which calls become workloads, and which of their inputs are saved."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol


@dataclass
class WorkloadEntry:
    """A call, as a filter policy sees it. The tensors are copies on the CPU."""

    def_name: str
    axes: dict[str, int]
    inputs_to_dump: dict[str, Any]
    order: int
    cuda_graph_snapshot: dict[str, Any] | None = None  # never set: nothing is copied under capture


class InputDumpPolicy(Protocol):
    def dump(self, inputs: dict[str, Any]) -> list[str]:
        """The names of the inputs to save."""


class FilterPolicy(Protocol):
    """Each definition has its own instance, which one thread uses at a time."""

    def submit(self, entry: WorkloadEntry) -> None: ...

    def drain(self) -> list[WorkloadEntry]:
        """The entries to write, which the policy then forgets."""

    def reset(self) -> None: ...


class DumpNonePolicy:
    def dump(self, inputs: dict[str, Any]) -> list[str]:
        return []


class DumpAllPolicy:
    def dump(self, inputs: dict[str, Any]) -> list[str]:
        import torch

        return [name for name, value in inputs.items() if isinstance(value, torch.Tensor)]


class DumpIntPolicy(DumpAllPolicy):
    def dump(self, inputs: dict[str, Any]) -> list[str]:
        dtypes = {name: inputs[name].dtype for name in super().dump(inputs)}
        return [name for name, d in dtypes.items() if not (d.is_floating_point or d.is_complex)]


class KeepFirstKPolicy:
    """Keeps the first `k` entries of each group. Here there is one group, until it is drained."""

    def __init__(self, k: float) -> None:
        if k <= 0:
            raise ValueError("k must be > 0")
        self.k = k
        self.entries: list[WorkloadEntry] = []
        self._kept: Counter[Hashable] = Counter()

    def group(self, axes: Mapping[str, int]) -> Hashable:
        return None

    def has_room(self, axes: Mapping[str, int]) -> bool:
        return self._kept[self.group(axes)] < self.k

    def submit(self, entry: WorkloadEntry) -> None:
        if self.has_room(entry.axes):
            self._kept[self.group(entry.axes)] += 1
            self.entries.append(entry)

    def take(self) -> list[WorkloadEntry]:
        """As `drain`, but what is taken still counts, so it can be written at any time."""
        entries, self.entries = self.entries, []
        return entries

    def drain(self) -> list[WorkloadEntry]:
        self._kept.pop(None, 0)
        return self.take()

    def reset(self) -> None:
        self._kept.clear()
        self.entries = []


class KeepFirstPolicy(KeepFirstKPolicy):
    def __init__(self) -> None:
        super().__init__(1)


class KeepAllPolicy(KeepFirstKPolicy):
    def __init__(self) -> None:
        super().__init__(float("inf"))


class KeepNonePolicy(KeepFirstPolicy):
    def has_room(self, axes: Mapping[str, int]) -> bool:
        return False


class KeepFirstKByAxesPolicy(KeepFirstKPolicy):
    def __init__(self, k: int = 1) -> None:
        super().__init__(k)

    def group(self, axes: Mapping[str, int]) -> Hashable:
        return frozenset(axes.items())


class AttentionFilterPolicy(KeepFirstKByAxesPolicy):
    """Groups by the mean query and context lengths, whatever the size of the cache."""

    def group(self, axes: Mapping[str, int]) -> Hashable:
        requests = max(axes.get("len_indptr", 0) - 1, 1)
        totals = ("total_q", "total_kv", "num_kv_indices")
        return frozenset(
            (name, round(size / requests) if name in totals else size)
            for name, size in axes.items()
            if name not in ("num_pages", "len_indptr")
        )


class PolicyRegistry:
    """Policy classes, by the names that a `TracingConfig` uses. `register_*` also decorate."""

    _input_dump_policies: ClassVar[dict[str, type[InputDumpPolicy]]] = {
        "dump_all": DumpAllPolicy,
        "dump_none": DumpNonePolicy,
        "dump_int": DumpIntPolicy,
    }
    _filter_policies: ClassVar[dict[str, type[FilterPolicy]]] = {
        "keep_all": KeepAllPolicy,
        "keep_none": KeepNonePolicy,
        "keep_first": KeepFirstPolicy,
        "keep_first_k": KeepFirstKPolicy,
        "keep_first_k_by_axes": KeepFirstKByAxesPolicy,
        "attention": AttentionFilterPolicy,
    }

    @classmethod
    def register_input_dump_policy(
        cls, name: str, policy_cls: type[InputDumpPolicy] | None = None, *, override: bool = False
    ) -> Any:
        return _register(cls._input_dump_policies, name, override, policy_cls)

    @classmethod
    def register_filter_policy(
        cls, name: str, policy_cls: type[FilterPolicy] | None = None, *, override: bool = False
    ) -> Any:
        return _register(cls._filter_policies, name, override, policy_cls)

    @classmethod
    def get_input_dump_policy(cls, name: str) -> type[InputDumpPolicy] | None:
        return cls._input_dump_policies.get(name)

    @classmethod
    def get_filter_policy(cls, name: str) -> type[FilterPolicy] | None:
        return cls._filter_policies.get(name)

    @classmethod
    def list_input_dump_policies(cls) -> list[str]:
        return list(cls._input_dump_policies)

    @classmethod
    def list_filter_policies(cls) -> list[str]:
        return list(cls._filter_policies)


def _register(policies: dict[str, Any], name: str, override: bool, policy: type | None) -> Any:
    if policy is None:
        return functools.partial(_register, policies, name, override)
    if name in policies and not override:
        raise ValueError(f"A policy named {name!r} is already registered: pass override=True")
    policies[name] = policy
    return policy
