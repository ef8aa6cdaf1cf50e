"""`BatchDecodeWithPagedKVCacheWrapper.run`, and so `forward` and the `_return_lse` forms."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fib_apply.adapters import paged_cache
from fib_apply.adapters.base import (
    BindKernel,
    Call,
    Form,
    Function,
    Observer,
    Reading,
    Serve,
    Tensors,
    require,
)
from fib_apply.adapters.flashinfer import attention, decode_plan, sink_wrappers
from fib_apply.adapters.flashinfer.plans import Outline, Plan, PlannedAdapter, accepted
from fib_apply.adapters.flashinfer.run_setup import runnable_decode
from fib_apply.adapters.flashinfer.runs import (
    LSE,
    OUT,
    SINKS,
    STACKED,
    Run,
    RunAdapter,
    given_flags,
    require_sinks_as_planned,
)
from fib_apply.adapters.heads import require_aligned
from fib_apply.adapters.layouts import allocator, layout_of
from fib_apply.ops import fp8
from fib_apply.ops.base import Op
from fib_apply.ops.gqa_decode import GqaDecode


class DecodeRun(Run):
    op: GqaDecode

    def outline(self, tensors: Tensors) -> Outline:
        cache = self.cache(tensors)
        layout = layout_of(q=tensors[0]) | paged_cache.outline(cache, self.op.layout)
        return layout, {"num_pages": len(cache[0])}


class BatchDecode(RunAdapter, PlannedAdapter):
    name = "batch_decode"
    target = f"flashinfer.decode:{decode_plan.WRAPPER}.run"
    op_class = GqaDecode
    runnable = staticmethod(runnable_decode)

    def observers(self) -> Sequence[Observer]:
        return decode_plan.OBSERVERS

    def serves(self, op: Op) -> bool:
        return super().serves(op) or sink_wrappers.serves(op, GqaDecode, sink_wrappers.DECODE)

    def forget(self) -> None:
        decode_plan.PLANS.forget()

    @staticmethod
    def read(
        self: Any,
        q: Tensor,
        paged_kv_cache: Any,
        q_scale: float | None,
        k_scale: float | None,
        v_scale: float | None,
        out: Tensor | None,
        lse: Tensor | None,
        return_lse: bool,
        window_left: int | None = None,
        args: tuple[Any, ...] = (),
    ) -> Reading:
        try:
            plan = self._fib_apply_plan
            current = plan.is_current(self) and not plan.unread
        except AttributeError:
            current = False
        if not current:
            plan = decode_plan.caught_up(self)
        if plan.schedule:
            plan.schedule.check(self)
        tensors: Tensors
        if type(paged_kv_cache) is tuple:
            k, v = paged_kv_cache
            given, tensors = (0, (q, k, v)) if out is None else (OUT, (q, k, v, out))
        elif out is None:
            given, tensors = STACKED, (q, paged_kv_cache)
        else:
            given, tensors = STACKED | OUT, (q, paged_kv_cache, out)
        if lse is not None:
            given, tensors = given | LSE, (*tensors, lse)
        sm_scale = self._sm_scale
        if args:
            sinks, sm_scale = sink_wrappers.read(args, q_scale, k_scale)
            given, tensors = given | SINKS, (*tensors, sinks)
        key = (
            plan.kind, self._pos_encoding_mode, self._window_left, self._logits_soft_cap,
            sm_scale, q_scale, k_scale, v_scale, window_left, given, return_lse,
        )  # fmt: skip
        return key, plan, tensors

    def describe(self, key: Any) -> Call:
        kind = accepted(key[0])
        encoding, window, cap, *scales, asked_window, given, return_lse = key[1:]
        require_sinks_as_planned(kind.op, given, return_lse)
        alibi = attention.uses_alibi(encoding, cap)
        require(alibi == kind.op.alibi, "the position encoding differs from the planned one")
        op = replace(kind.op, soft_cap=attention.planned_cap(kind.op, window, asked_window, cap))
        factors = attention.scales(op.head_dim, *scales)
        run = DecodeRun(op, key[1:], *factors, bool(return_lse), *given_flags(given))
        form = run.form(self.name, kind.backend, graph=kind.graph)
        # The port gets it from another kernel, and refuses it in a graph.
        require(kind.backend != decode_plan.AITER or "lse" not in form.flags, "aiter has no LSE")
        return Call(op, form, kind.size, kind.device, run)

    def check(self, call: Call, tensors: Tensors) -> None:
        run: DecodeRun = call.details
        op, rows = run.op, call.size.rows
        paged_cache.check(run.cache(tensors), op, call.device, op.cache_dtype)
        q, _, _, out, _ = run.split(tensors)
        heads = (rows, op.num_qo_heads, op.head_dim)
        require_aligned(q, "q", heads, op.torch_dtype, call.device)
        # flashinfer writes its output densely, whatever that tensor's strides.
        result = torch.empty_like(q, device="meta") if out is None else out
        require(result.is_contiguous(), "the output is not contiguous")
        run.check_given(tensors, heads, call.device)

    def with_kernel(self, call: Call, bind: BindKernel, plan: Plan, tensors: Tensors) -> Serve:
        run: DecodeRun = call.details
        q, _, _, out, _ = run.split(tensors)
        v_at = 1 if run.stacked else 2  # the kernel finds stacked values by an offset
        partials = plan.partials
        example_out = torch.empty_like(q) if out is None else out
        launch = bind(
            (q, tensors[1], tensors[v_at], example_out, partials, partials, *plan.operands),
            cache_strides=paged_cache.strides(tensors[1 : v_at + 1], run.op.layout),
            sm_scale=run.sm_scale,
            v_scale=run.v_scale,
            empty_lse=attention.empty_lse(call.device),
            write_lse="lse" in call.form.flags,
            most_tokens=call.size.capacity or call.size.rows * call.size.length * 3 // 2,
        )
        room = partials.numel()
        out_given, lse_given, return_lse = run.out_given, run.lse_given, run.return_lse
        lse_given |= run.op.sinks  # which the kernel takes in its place
        new_out, new_lse = allocator(example_out), allocator(partials.new_empty(q.shape[:2]))

        def serve(plan: Plan, *tensors: Tensor) -> Any:
            q, partials = tensors[0], plan.partials
            attention.use_scratch(plan, call.device, room)
            out = tensors[v_at + 1] if out_given else new_out()
            lse = tensors[-1] if lse_given else new_lse() if return_lse else partials
            launch(q, tensors[1], tensors[v_at], out, partials, lse, *plan.operands)
            return (out, lse) if return_lse else out

        return serve

    def with_function(self, call: Call, function: Function) -> Serve:
        run: DecodeRun = call.details

        def serve(plan: Plan, *tensors: Tensor) -> Any:
            q, k, v, _, _ = run.split(tensors)
            indptr, indices, last_page_len, _ = plan.operands
            indices = indices if call.size.capacity else indices[: plan.pages]
            last = (last_page_len,) if run.op.page_size > 1 else ()
            k, v = fp8.as_declared(k), fp8.as_declared(v)
            rest = (*last, run.sm_scale, *run.sinks(tensors))
            results = function(q.contiguous(), k, v, indptr, indices, *rest)
            return run.commit(call, tensors, results)

        return serve

    def traced_table(self, call: Call, plan: Plan) -> dict[str, Tensor]:
        indptr, indices, last_page_len, _ = plan.operands
        indices = indices[: paged_cache.MOST_PAGES_TRACED if plan.pages is None else plan.pages]
        return {"kv_indptr": indptr, "kv_indices": indices, "kv_last_page_len": last_page_len}

    def usual_forms(self) -> Sequence[Form]:
        has_aiter = hasattr(sys.modules.get(self.module), "get_batch_decode_aiter_module")
        backends = ["cuda-cores", "fa2", *[decode_plan.AITER] * has_aiter]
        return [Form(self.name, (), backend) for backend in backends]


ADAPTERS = (BatchDecode(),)
