"""`BatchMLAPagedAttentionWrapper.run`. A causal plan is prefill, and any other must be decode."""

import importlib
import math
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fib_apply.adapters.base import (
    BindKernel,
    Call,
    CallSetup,
    Copies,
    Form,
    Function,
    Inputs,
    Observer,
    Reading,
    Serve,
    Tensors,
    number,
    require,
    require_like,
)
from fib_apply.adapters.flashinfer import mla_plan, schedules
from fib_apply.adapters.flashinfer.attention import empty_lse, use_scratch, workspace
from fib_apply.adapters.flashinfer.plans import NEVER_PLANNED, Outline, Plan, PlannedAdapter
from fib_apply.adapters.flashinfer.run_setup import named_results
from fib_apply.adapters.layouts import allocator, lay_out, layout_of
from fib_apply.adapters.paged_cache import table_within
from fib_apply.errors import Declined
from fib_apply.ops import fp8
from fib_apply.ops.base import Op
from fib_apply.ops.mla import Mla, MlaDecode
from fib_apply.ops.mla_fp8 import Fp8Mla
from fib_apply.ops.sizes import Case

OPERANDS = ("q_nope", "q_pe", "ckv_cache", "kpe_cache")
SCALES = {"ckv_scale": 0.5, "kpe_scale": 0.5}
# Bits of a key: what a run was given.
PACKED_QUERY, PACKED_CACHE, OUT, LSE = 1, 2, 4, 8


@dataclass(frozen=True)
class MlaRun:
    """A run's tensors are the query's and the cache's one or two, then `out` and `lse` if given."""

    op: Mla
    key: Any
    sm_scale: float
    given: int
    return_lse: bool
    cache_scales: tuple[float, float]

    @property
    def places(self) -> tuple[int, int, int]:
        """Of the tensors that hold q_pe, ckv and kpe."""
        pe_at = 0 if self.given & PACKED_QUERY else 1
        return pe_at, pe_at + 1, pe_at + (1 if self.given & PACKED_CACHE else 2)

    def operands(self, tensors: Tensors) -> dict[str, Tensor]:
        """As the definition has them: a packed tensor is cut in two."""
        parts = [tensors[at] for at in (0, *self.places)]
        for bit, at in ((PACKED_QUERY, 0), (PACKED_CACHE, 2)):
            if self.given & bit:
                parts[at : at + 2] = parts[at].tensor_split([self.op.head_dim_ckv], -1)
        return dict(zip(OPERANDS, parts, strict=True))

    def destinations(self, tensors: Tensors) -> tuple[Any, Any]:
        out = tensors[self.places[2] + 1] if self.given & OUT else None
        return out, tensors[-1] if self.given & LSE else None

    def outline(self, tensors: Tensors) -> Outline:
        operands = self.operands(tensors)
        layout = layout_of(**operands)
        for name in OPERANDS[:2]:
            # Servers transpose the queries from a batched product. Such strides fit one size only.
            strides = layout.get(name, {}).get("strides")
            if strides and strides[0] < strides[1]:
                layout[name] = {"head_major": True}
        return layout, {"num_pages": len(operands["ckv_cache"])}


class BatchMla(PlannedAdapter):
    name = "batch_mla"
    target = f"flashinfer.mla:{mla_plan.WRAPPER}.run"
    op_class = MlaDecode

    def observers(self) -> Sequence[Observer]:
        return [mla_plan.OBSERVER]

    def serves(self, op: Op) -> bool:
        if isinstance(op, Fp8Mla):  # which only recent releases take, and only on Hopper
            usual = (op.dtype, op.kv_dtype) == ("bfloat16", fp8.E4M3FN)
            return usual and "flashinfer.mla._batch_mla" in sys.modules
        return isinstance(op, Mla)

    @staticmethod
    def read(
        self: Any,
        q_nope: Any,
        q_pe: Any,
        ckv_cache: Any,
        kpe_cache: Any,
        out: Tensor | None,
        lse: Tensor | None,
        return_lse: bool,
        query: Any = None,
        kv_cache: Any = None,
        ckv_scale: float | None = None,
        kpe_scale: float | None = None,
    ) -> Reading:
        attributes = self.__dict__
        if "plan" in attributes:  # as SGLang's is. It will be used, if it has not been yet
            raise Declined("the wrapper has a planner of its own")
        plan = attributes.get("_fib_apply_plan")
        if plan is None or not plan.is_current(self):
            raise Declined(NEVER_PLANNED)
        if type(plan.kind) is str:
            raise Declined(plan.kind)
        planned = attributes.get("_planned_backend", self)
        if plan.operands[2] is not planned._kv_indices_buf:
            raise Declined("kv_indices was replaced after the plan")
        plan.schedule.check(planned)
        tensors: Tensors
        if query is None and kv_cache is None:
            given, tensors = 0, (q_nope, q_pe, ckv_cache, kpe_cache)
        else:
            query, kv_cache = _parts(query, q_nope, q_pe), _parts(kv_cache, ckv_cache, kpe_cache)
            given = PACKED_QUERY * (len(query) == 1) | PACKED_CACHE * (len(kv_cache) == 1)
            tensors = query + kv_cache
        if out is not None:
            given, tensors = given | OUT, (*tensors, out)
        if lse is not None:
            given, tensors = given | LSE, (*tensors, lse)
        options = (planned._sm_scale, planned._causal, given, return_lse, ckv_scale, kpe_scale)
        return (plan.kind, *options), plan, tensors

    def describe(self, key: Any) -> Call:
        kind, sm_scale, causal, given, return_lse, *scales = key
        _, lse_mode, packing = kind.details
        require(bool(causal) == kind.op.causal, "the mask differs from the planned one")
        with_lse = given & LSE or return_lse
        asked = "base2" if with_lse else "none"
        require(lse_mode in ("", asked), "the LSE mode differs from the planned one")
        for packed, bit in zip(packing, (PACKED_QUERY, PACKED_CACHE), strict=True):
            require(given & bit or not packed, "a packed tensor was planned, and two were given")
        flags = {"graph": kind.graph, "lse": with_lse, "out": given & OUT}
        form = Form(self.name, tuple(name for name, on in flags.items() if on), kind.backend)
        if isinstance(kind.op, Fp8Mla):  # flashinfer refuses what these decline
            scales = [number(each, "a scale") for each in scales]
            require(all(0 < each < math.inf for each in scales), "a scale is not positive")
        else:
            require(scales == [None, None], "the cache is not fp8, and has a scale")
        facts = (given, bool(return_lse), (scales[0] or 1.0, scales[1] or 1.0))
        run = MlaRun(kind.op, key[1:], number(sm_scale, "sm_scale"), *facts)
        return Call(kind.op, form, kind.size, kind.device, run)

    def check(self, call: Call, tensors: Tensors) -> None:
        run: MlaRun = call.details
        op, operands, (out, lse) = run.op, run.operands(tensors), run.destinations(tensors)
        heads = (call.size.rows, op.num_qo_heads)
        tokens = (*operands["ckv_cache"].shape[:1], op.page_size)
        widths = (op.head_dim_ckv, op.head_dim_kpe)
        shapes = [(*leading, width) for leading in (heads, tokens) for width in widths]
        if out is not None:
            operands["out"] = out
        for (name, tensor), shape in zip(operands.items(), [*shapes, shapes[0]], strict=False):
            dtype = op.cache_dtype if name in op.looked_up else op.torch_dtype
            require_like(tensor, name, shape, dtype, call.device)
            require(not any(step % 8 for step in tensor.stride()[:2]), f"{name} is unaligned")
        if lse is not None:
            require_like(lse, "lse", heads, torch.float32, call.device)
            require(lse.is_contiguous(), "lse is not contiguous")

    def strided_cache(self, call: Call, tensors: Tensors) -> bool:
        operands = call.details.operands(tensors)
        return not all(operands[name].is_contiguous() for name in OPERANDS[2:])

    def with_kernel(self, call: Call, bind: BindKernel, plan: Plan, tensors: Tensors) -> Serve:
        run: MlaRun = call.details
        (pe_at, ckv_at, kpe_at), (out, _) = run.places, run.destinations(tensors)
        example = torch.empty_like(run.operands(tensors)["q_nope"]) if out is None else out
        unused_lse = plan.operands[4]
        parts = [tensors[at] for at in (0, *run.places)]
        launch = bind(
            (*parts, example, plan.partials, unused_lse, *plan.operands),
            sm_scale=run.sm_scale,
            cache_scales=run.cache_scales,
            most_scores=call.size.rows * (call.size.capacity or 2 * call.size.length),
            empty_lse=empty_lse(call.device),
            write_lse="lse" in call.form.flags,
        )
        room, num_pages = plan.partials.numel(), len(tensors[ckv_at])
        out_given, lse_given, return_lse = run.given & OUT, run.given & LSE, run.return_lse
        new_out, new_lse = allocator(example), allocator(unused_lse.new_empty(example.shape[:2]))

        def serve(plan: Plan, *tensors: Tensor) -> Any:
            partials, operands = plan.partials, plan.operands
            if plan.least_cache > num_pages:
                raise Declined("a page lies beyond the cache")
            use_scratch(plan, call.device, room)
            out = tensors[kpe_at + 1] if out_given else new_out()
            lse = tensors[-1] if lse_given else new_lse() if return_lse else operands[4]
            ckv, kpe = tensors[ckv_at], tensors[kpe_at]
            launch(tensors[0], tensors[pe_at], ckv, kpe, out, partials, lse, *operands)
            return (out, lse) if return_lse else out

        return serve

    def with_function(self, call: Call, function: Function) -> Serve:
        run: MlaRun = call.details
        scale, kpe_scale = run.cache_scales
        require(scale == kpe_scale, "a definition has one scale for both parts of its cache")

        def serve(plan: Plan, *tensors: Tensor) -> Any:
            q_nope, q_pe, *cache = run.operands(tensors).values()
            require(plan.least_cache <= len(cache[0]), "a page lies beyond the cache")
            table = _table(run.op, plan, None if call.size.capacity else plan.pages).values()
            result, new_lse = function(
                q_nope.contiguous(), q_pe.contiguous(), *cache, *table, run.sm_scale * scale
            )
            result = result if scale == 1 else result * scale
            out, lse = run.destinations(tensors)
            out = (torch.empty_like(q_nope) if out is None else out).copy_(result)
            if "lse" in call.form.flags:
                lse = q_nope.new_empty(new_lse.shape, dtype=torch.float32) if lse is None else lse
                torch.clamp(new_lse, min=empty_lse(call.device), out=lse)
            return (out, lse) if run.return_lse else out

        return serve

    def traced_table(self, call: Call, plan: Plan) -> dict[str, Tensor]:
        return _table(call.details.op, plan, plan.pages)

    def usual_forms(self) -> Sequence[Form]:
        hopper = torch.cuda.is_available() and not torch.version.hip
        hopper = hopper and torch.cuda.get_device_capability()[0] == 9
        return [Form(self.name, (), backend) for backend in ("fa3", "fa2")[not hopper :]]

    def setup(self, op: Mla, form: Form, case: Case, inputs: Inputs, copies: Copies) -> CallSetup:
        # Recent releases deprecate the one way of calling that all releases have.
        warnings.filterwarnings("ignore", ".*(MLA|Passing flat)", DeprecationWarning)
        queries = [_query(inputs[name], case.layout.get(name, {})) for name in OPERANDS[:2]]
        count = copies(sum(inputs[name].nbytes for name in OPERANDS[2:]))
        caches = [lay_out(inputs[name], case.layout.get(name, {}), count) for name in OPERANDS[2:]]
        device, table = queries[0].device, _planned_table(case, inputs)
        buffers = [each.clone() for each in table] if "graph" in form.flags else []
        if buffers:  # uneven requests may each begin another page
            buffers[2] = table[2].new_zeros(len(table[2]) + case.rows * (op.page_size > 1))
        wrapper_class = getattr(importlib.import_module("flashinfer.mla"), mla_plan.WRAPPER)
        wrapper = wrapper_class(workspace(device), bool(buffers), *buffers, backend=form.backend)
        schedules.trust(wrapper)

        def plan(table: list[Tensor]) -> None:
            sizes = (op.num_qo_heads, op.head_dim_ckv, op.head_dim_kpe, op.page_size)
            dtypes = (op.torch_dtype, op.cache_dtype)
            wrapper.plan(*table, *sizes, op.causal, inputs["sm_scale"], *dtypes)

        def replan(shorter: Case) -> None:
            plan(_planned_table(shorter, table_within(caches[0][0], op, shorter)))

        plan(table)
        given = [torch.empty_like(queries[0])] if "out" in form.flags else []
        keywords: dict[str, Any] = {"return_lse": "lse" in form.flags}
        keywords["out"] = given[0] if given else None
        keywords |= SCALES if op.cache_dtype != op.torch_dtype else {}
        calls = [((wrapper, *queries, *cache), keywords) for cache in zip(*caches, strict=True)]
        operands = dict(zip(OPERANDS, calls[0][0][1:], strict=True))
        return CallSetup(calls, operands, given, named_results, replan if buffers else None)


def _parts(whole: Any, *halves: Any) -> Tensors:
    """The one packed tensor, or the two parts, of a query or a cache."""
    if whole is None:
        return halves
    require(halves[0] is None and halves[1] is None, "an operand is given twice")
    if type(whole) is not tuple:
        return (whole,)
    require(len(whole) == 2, "a tuple does not hold two tensors")
    return whole


def _table(op: Mla, plan: Plan, pages: int | None) -> dict[str, Tensor]:
    """The definition's index tensors."""
    qo_indptr, kv_indptr, indices, lengths = plan.operands[:4]
    table = {"qo_indptr": qo_indptr} if op.causal else {}
    table |= {"kv_indptr": kv_indptr, "kv_indices": indices[:pages]}
    if op.page_size > 1:
        table["kv_last_page_len"] = (lengths - 1).fmod(op.page_size) + 1
    return table


def _query(values: Tensor, facts: Mapping[str, Any]) -> Tensor:
    if facts.get("head_major"):
        return values.transpose(0, 1).contiguous().transpose(0, 1)
    return lay_out(values, facts)[0]


def _planned_table(case: Case, indices: Mapping[str, Any]) -> list[Tensor]:
    """The first four arguments of `plan`."""
    kv_indptr = indices["kv_indptr"]
    one_each = kv_indptr.new_tensor(range(case.rows + 1))
    lengths = kv_indptr.new_tensor(case.lengths)
    return [indices.get("qo_indptr", one_each), kv_indptr, indices["kv_indices"], lengths]


ADAPTERS = (BatchMla(),)
