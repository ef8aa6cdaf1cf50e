"""`run` of the ragged and paged prefill wrappers, and so `forward` and the `_return_lse` forms."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from fib_apply.adapters.base import (
    BindKernel,
    Call,
    Form,
    Function,
    Observer,
    Reading,
    Serve,
    Tensors,
    number,
    require,
)
from fib_apply.adapters.flashinfer import plans, prefill_plan, sink_wrappers
from fib_apply.adapters.flashinfer.attention import planned_cap, scales, use_scratch, uses_alibi
from fib_apply.adapters.flashinfer.decode_plan import AITER
from fib_apply.adapters.flashinfer.plans import Plan, PlannedAdapter, accepted
from fib_apply.adapters.flashinfer.prefill_run import PrefillAdapter, PrefillRun
from fib_apply.adapters.flashinfer.runs import (
    LSE,
    OUT,
    SINKS,
    STACKED,
    given_flags,
    require_sinks_as_planned,
)
from fib_apply.adapters.unplanned_setup import without_empty_requests
from fib_apply.errors import Declined
from fib_apply.ops import fp8
from fib_apply.ops.base import Op
from fib_apply.ops.prefill import PagedPrefill, Prefill, RaggedPrefill
from fib_apply.ops.sizes import Case, power_above


def _reading(
    wrapper: Any,
    tensors: Tensors,
    given: int,
    out: Any,
    lse: Any,
    *options: Any,
    args: tuple[Any, ...] = (),
) -> Reading:
    """`options` are `return_lse`, the room for ragged keys, the window and the three scales."""
    plan = plans.current(wrapper)
    rows = plan.rows
    if rows and tensors[0].shape[0] != rows:
        raise Declined("q has an unexpected shape")
    if out is not None:
        require(not rows or out.shape[0] == rows, "out has an unexpected shape")
        given, tensors = given | OUT, (*tensors, out)
    if lse is not None:
        require(not rows or lse.shape[0] == rows, "lse has an unexpected shape")
        given, tensors = given | LSE, (*tensors, lse)
    sm_scale = wrapper._sm_scale
    if args:
        sinks, sm_scale = sink_wrappers.read(args, *options[3:5])
        given, tensors = given | SINKS, (*tensors, sinks)
    key = (
        plan.kind, wrapper._causal, wrapper._pos_encoding_mode, wrapper._use_fp16_qk_reduction,
        wrapper._window_left, wrapper._logits_soft_cap, sm_scale, given, *options,
    )  # fmt: skip
    return key, plan, tensors


class BatchPrefill(PrefillAdapter, PlannedAdapter):
    op_class: ClassVar[type[Prefill]]

    def observers(self) -> Sequence[Observer]:
        return [prefill_plan.observer(self.op_class)]

    def describe(self, key: Any) -> Call:
        kind = accepted(key[0])
        causal, encoding, reduced, window, cap, sm_scale, given, *options = key[1:]
        return_lse, shape, asked_window, *qkv_scales = options
        op, size = kind.op, kind.size
        require_sinks_as_planned(op, given, return_lse)
        require(not reduced, "use_fp16_qk_reduction was given")
        cap = number(cap or 0, "logits_soft_cap")
        require(uses_alibi(encoding, cap) == op.alibi, "the encoding differs from the planned one")
        cap = planned_cap(op, window, asked_window, cap)
        op = replace(op, soft_cap=cap, causal=bool(causal) and not op.masked)
        if shape:
            size = size._replace(capacity=power_above(shape[op.layout.index("N")]))
        factors = scales(op.head_dim, sm_scale, *qkv_scales)
        most_keys = size.capacity or kind.details[1]
        run = PrefillRun(op, key[1:], *factors, bool(return_lse), *given_flags(given), most_keys)
        return Call(op, run.form(self.name, kind.backend, graph=kind.graph), size, kind.device, run)

    def with_kernel(self, call: Call, bind: BindKernel, plan: Plan, tensors: Tensors) -> Serve:
        run: PrefillRun = call.details
        v_at = len(run.cache(tensors))  # the kernel finds stacked values by an offset
        new_out, new_lse = run.allocators(tensors[0])
        out_given, lse_given, return_lse = run.out_given, run.lse_given, run.return_lse
        lse_given |= run.op.sinks  # which the kernel takes in its place
        q, partials = tensors[0], plan.partials
        example_out = tensors[v_at + 1] if out_given else new_out(1)()
        operands = (q, tensors[1], tensors[v_at], example_out, partials, partials, *plan.operands)
        most_requests, _ = accepted(plan.kind).details
        launch, scalars_of = run.bound(call, bind, tensors, operands, most_requests)
        room = partials.numel() if run.most_keys else 0
        # A replay may have fewer queries, and recent releases leave zeros in the other rows.
        zeroed = call.size.capacity and isinstance(run.op, PagedPrefill) and not out_given

        def serve(plan: Plan, *tensors: Tensor) -> Any:
            partials, rows = plan.partials, plan.rows
            use_scratch(plan, call.device, room)
            scalars = scalars_of(tensors[1], tensors[v_at])
            out = tensors[v_at + 1] if out_given else new_out(rows)()
            lse = tensors[-1] if lse_given else new_lse(rows)() if return_lse else partials
            if zeroed:
                out.zero_()
            launch(
                tensors[0], tensors[1], tensors[v_at], out, partials, lse, *plan.operands,
                supply=lambda: (plan.batch, rows, 0, *scalars),
            )  # fmt: skip
            return (out, lse) if return_lse else out

        return serve

    def with_function(self, call: Call, function: Function) -> Serve:
        run: PrefillRun = call.details
        wanted = run.op.definition()["inputs"]

        def serve(plan: Plan, *tensors: Tensor) -> Any:
            q, k, v, _, _ = run.split(tensors)
            if not isinstance(run.op, PagedPrefill):
                k, v = k.contiguous(), v.contiguous()
            k, v = fp8.as_declared(k), fp8.as_declared(v)
            named = _named(plan, not call.size.capacity)
            table = [each for name, each in named.items() if name in wanted]
            results = function(q.contiguous(), k, v, *table, run.sm_scale, *run.sinks(tensors))
            return run.commit(call, tensors, results)

        return serve

    def traced_table(self, call: Call, plan: Plan) -> dict[str, Tensor]:
        # A custom mask is as private as a prompt, and quadratic in size.
        return dict([*_named(plan, True).items()][: 4 if isinstance(call.op, PagedPrefill) else 2])

    def usual_forms(self) -> Sequence[Form]:
        has_aiter = hasattr(sys.modules.get(self.module), "_auto_select_prefill_backend")
        return [Form(self.name, (), backend) for backend in ("fa2", AITER)[: 1 + has_aiter]]

    def runnable(self, form: Form, case: Case) -> Case:
        return without_empty_requests(case) if form.backend == AITER else case


class RaggedBatchPrefill(BatchPrefill):
    name = "ragged_prefill"
    target = f"flashinfer.prefill:{RaggedPrefill.api}.run"
    op_class = RaggedPrefill

    @staticmethod
    def read(
        self: Any, q: Tensor, k: Tensor, v: Tensor, out: Any, lse: Any, return_lse: bool
    ) -> Reading:
        # Its scales are declined: whether flashinfer applies them depends on the release.
        axis = self._kv_layout == "HND"
        if k.shape[axis] != v.shape[axis]:
            raise Declined("v has an unexpected shape")
        room = self._use_cuda_graph and k.shape
        return _reading(self, (q, k, v), 0, out, lse, return_lse, room, None, None, None, None)

    def free_axes(self, call: Call) -> Mapping[int, int]:
        return _rows_of(call.details) | dict.fromkeys((1, 2), call.details.op.layout.index("N"))


class PagedBatchPrefill(BatchPrefill):
    name = "paged_prefill"
    target = f"flashinfer.prefill:{PagedPrefill.api}.run"
    op_class = PagedPrefill

    def observers(self) -> Sequence[Observer]:
        return [*super().observers(), sink_wrappers.observer(sink_wrappers.PREFILL)]

    def serves(self, op: Op) -> bool:
        return super().serves(op) or sink_wrappers.serves(op, PagedPrefill, sink_wrappers.PREFILL)

    @staticmethod
    def read(
        self: Any,
        q: Tensor,
        paged_kv_cache: Any,
        k_scale: float | None,
        v_scale: float | None,
        out: Tensor | None,
        lse: Tensor | None,
        return_lse: bool,
        q_scale: float | None = None,
        window_left: int | None = None,
        args: tuple[Any, ...] = (),
    ) -> Reading:
        tensors: Tensors
        if type(paged_kv_cache) is tuple:
            k, v = paged_kv_cache
            given, tensors = 0, (q, k, v)
        else:
            given, tensors = STACKED, (q, paged_kv_cache)
        options = (return_lse, None, window_left, q_scale, k_scale, v_scale)
        return _reading(self, tensors, given, out, lse, *options, args=args)

    def free_axes(self, call: Call) -> Mapping[int, int]:
        return _rows_of(call.details)


def _rows_of(run: PrefillRun) -> dict[int, int]:
    """The first axes of q, `out` and `lse`."""
    after_cache = 2 if run.stacked else 3
    return dict.fromkeys((0, *range(after_cache, after_cache + run.out_given + run.lse_given)), 0)


def _named(plan: Plan, trimmed: bool) -> dict[str, Tensor]:
    """The plan's tensors but its counter, as the definition has them."""
    names = ("qo_indptr", "kv_indptr", "kv_indices", "kv_last_page_len", "packed_mask")
    named = dict(zip((*names, "mask_indptr"), plan.operands[1:], strict=True))
    if trimmed:
        named["kv_indices"] = named["kv_indices"][: plan.pages]
    if named["packed_mask"].dtype == torch.uint8:
        named["packed_mask"] = named["packed_mask"].view(torch.int8)
    return named


ADAPTERS = (RaggedBatchPrefill(), PagedBatchPrefill())
