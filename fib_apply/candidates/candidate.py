"""A solution, with its configuration, as something that an adapter can serve calls with."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from fib_apply import builders, hardware
from fib_apply.adapters.base import Adapter, Call, Serve, Tensors, require

if TYPE_CHECKING:
    from fib_apply.data import Solution


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    digest: str
    config: Mapping[str, int]
    solution: Solution | None = None  # None for a shipped kernel
    strided_cache: bool = True  # whether it may be handed one
    small_caches: bool = False  # whether it may be handed only those
    tuned: Mapping[str, int] | None = None  # see `builders.build`

    @property
    def may_synchronise(self) -> bool:
        """Whether its first run might wait for the whole device, which would end any capture."""
        sources = self.solution.sources if self.solution else ()
        return any("ynchronize" in each.content for each in sources)

    def prepare(
        self, adapter: Adapter, call: Call, context: Any, tensors: Tensors, wait: bool = True
    ) -> Serve:
        """Build and load it for tensors like these. Nothing is launched.

        Without `wait`, whatever needs a compiler is built elsewhere, and raises `Building`.
        """
        # Imported here: a process that only traces, or only misses, never needs Triton.
        if self.solution is None:
            from fib_apply.kernels.launch.background import binder

            return self.with_launches(binder(wait), adapter, call, context, tensors)
        # torch writes to such a tensor and only then raises, so falling back would repeat the op.
        frozen = any(t.is_inference() for t in tensors) and not torch.is_inference_mode_enabled()
        require(not frozen, "an inference tensor is used outside inference mode")
        strided = adapter.strided_cache(call, tensors)
        require(
            self.strided_cache or not strided, "the solution was not checked on a strided cache"
        )
        self.require_reach(tensors)
        built = functools.partial(self.function, call.op.definition())
        if self.solution.spec.fib_apply_in_place and adapter.works_in_place(call, tensors):
            return adapter.with_in_place(built(wait, spare=False), built(spare=False))
        return adapter.with_function(call, built(wait))

    def function(
        self, definition: Mapping[str, Any], wait: bool = True, spare: bool = True
    ) -> builders.Function:
        """Of a dataset's solution, for calls of one shape. The options are `builders.build`'s."""
        assert self.solution
        function = builders.build(self.solution, definition, wait, False, self.tuned)
        # A page table's size changes with each step, which would cost more than it saves.
        if "triton" in sys.modules and not any("indptr" in name for name in definition["inputs"]):
            from fib_apply.candidates import direct, purity

            if purity.is_pure(builders.load(self.solution)):
                function = direct.launching_directly(function)
        return builders.sparing_inputs(function, definition) if spare else function

    def require_reach(self, inputs: Iterable[Any]) -> None:
        """Declines tensors within which a 32-bit offset could overflow, unless that was checked."""
        for each in inputs if self.small_caches else ():
            if isinstance(each, torch.Tensor):
                axes = zip(each.shape, each.stride(), strict=True)
                last = sum((size - 1) * step for size, step in axes)
                require(
                    last * each.itemsize <= hardware.BUFFER_LIMIT,
                    "the solution was not checked on a cache of over 2 GiB",
                )

    def with_launches(
        self, bind: Callable[..., Any], adapter: Adapter, call: Call, context: Any, tensors: Tensors
    ) -> Serve:
        """Have a shipped kernel describe its launches for this call to `bind`."""
        from fib_apply.kernels.launch.catalog import kernels

        gpu = hardware.identify(call.device)
        launches = kernels()[self.name].usable(call.op, gpu).launches

        def bind_kernel(*operands: Any, **options: Any) -> Any:
            return bind(launches(call.op, self.config, gpu, *operands, **options))

        return adapter.with_kernel(call, bind_kernel, context, tensors)


class Choice(NamedTuple):
    eager: Candidate | None = None
    captured: Candidate | None = None
