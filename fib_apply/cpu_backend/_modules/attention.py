"""The modules behind flashinfer's prefill, decode and block-sparse attention.

Decode on tensor cores uses those of prefill, with one query for each request.
"""

import importlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fib_apply.cpu_backend._attention import attend, group_size
from fib_apply.cpu_backend._compiled import (
    FP8,
    HALF,
    HND,
    CompiledModule,
    check,
    require,
    token_major,
)
from fib_apply.cpu_backend._replacing import compute_capability, replace, torch_without_cuda

_ALIBI = 2  # among flashinfer's positional encodings
_NON_CAUSAL, _CAUSAL, _CUSTOM, _MULTI_ITEM = range(4)  # its mask modes
# Those of flashinfer 0.7.8; 0.5.3 lacks 6 and 16. Tensor cores take any.
_PLAIN_GROUP_SIZES = (1, 2, 3, 4, 6, 8, 16)
_SINKS = 41  # among the arguments of `paged_run`


class _AttentionModule(CompiledModule):
    """Takes the arguments of flashinfer's module getters, which a real module compiles in."""

    def __init__(self, dtypes: Sequence[torch.dtype], *constants: int) -> None:
        self._q_dtype, self._kv_dtype, self._out_dtype = dtypes
        self._head_dim, self._value_dim, encoding, self._windowed, self._capped, *others = constants
        if encoding not in (0, _ALIBI):
            raise NotImplementedError("fib_apply's CPU back end has no rotary positional encoding")
        if any(others[1:]) or self._q_dtype in FP8:  # the first only lowers precision
            raise NotImplementedError("fib_apply's CPU back end has no quantised attention")
        require(
            self._q_dtype in HALF and self._kv_dtype in HALF + FP8,
            f"attention does not support dtype {self._q_dtype} with a {self._kv_dtype} cache",
        )
        self._alibi = encoding == _ALIBI

    def _ragged(self, k: Tensor, v: Tensor, layout: int) -> tuple[Tensor, Tensor]:
        check("k", k, (None, None, self._head_dim), [self._kv_dtype])
        check("v", v, (*k.shape[:2], self._value_dim), [self._kv_dtype])
        return (k.transpose(0, 1), v.transpose(0, 1)) if layout == HND else (k, v)

    def _paged(
        self, k: Tensor, v: Tensor, layout: int, indptr: Tensor, indices: Tensor, last: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each request's keys and values."""
        k, v = token_major(k, v, layout, self._head_dim, [self._kv_dtype])
        for (start, end), filled in zip(pairwise(indptr.tolist()), last.tolist(), strict=False):
            pages, length = indices[start:end], (end - start - 1) * k.shape[1] + filled
            yield k[pages].flatten(0, 1)[:length], v[pages].flatten(0, 1)[:length]

    @torch.no_grad()
    def _attend(
        self,
        tensors: tuple[Tensor, Tensor, Tensor | None],
        starts: Sequence[int],
        caches: Iterable[tuple[Tensor, Tensor]],
        options: Sequence[Any],
        masking: Sequence[Any] = (_NON_CAUSAL, None, None),
        sinks: Tensor | None = None,
    ) -> None:
        """An option that the module was not compiled for has no effect."""
        q, out, lse = tensors
        window_left, slopes, soft_cap, scale = options
        mask_mode, mask, mask_starts = masking
        if mask_mode == _MULTI_ITEM:
            raise NotImplementedError("fib_apply's CPU back end has no multi-item scoring")
        check("q", q, (None, None, self._head_dim), [self._q_dtype])
        require(len(q) >= starts[-1], "q has fewer rows than were planned")
        check("out", out, (*q.shape[:2], self._value_dim), [self._out_dtype], contiguous=True)
        if lse is not None:
            check("lse", lse, q.shape[:2], [torch.float32], contiguous=True)
        for request, (keys, values) in enumerate(islice(caches, len(starts) - 1)):
            own, seen = slice(starts[request], starts[request + 1]), None
            if mask_mode == _CUSTOM:
                shape, packed = (len(q[own]), len(keys)), mask[mask_starts[request] :].numpy()
                bits = np.unpackbits(packed, count=shape[0] * shape[1], bitorder="little")
                seen = torch.from_numpy(bits).view(shape).bool()
            out[own], own_lse = attend(
                *(q[own], keys, values, scale),
                causal=mask_mode == _CAUSAL,
                window_left=window_left if self._windowed else -1,
                soft_cap=soft_cap if self._capped else 0.0,
                slopes=slopes if self._alibi else None,
                mask=seen,
                sinks=sinks,
            )
            if lse is not None:
                lse[own] = own_lse


class SingleDecodeModule(_AttentionModule):
    def __init__(self, *args: Any) -> None:
        super().__init__(args[:3], *args[3:])

    def run(self, q: Tensor, k: Tensor, v: Tensor, workspace: Tensor, *args: Any) -> None:
        out, lse, slopes, layout, window_left, soft_cap, scale = args[:7]
        check("q", q, (None, self._head_dim), [self._q_dtype], contiguous=True)
        require(k.is_contiguous() and v.is_contiguous(), "k and v must be contiguous")
        k, v = self._ragged(k, v, layout)
        _check_plain_group(len(q), k.shape[1])
        tensors = q[None], out[None], None if lse is None else lse[None]
        self._attend(tensors, (0, 1), [(k, v)], (window_left, slopes, soft_cap, scale))


class BatchDecodeModule(_AttentionModule):
    """Lengths come from the buffers, not the plan: graph-mode callers rewrite them in place."""

    def __init__(self, *args: Any) -> None:
        super().__init__(args[:3], *args[4:])

    def plan(self, *args: Any) -> list[int]:
        batch_size, qo_heads, kv_heads = args[4:7]
        _check_plain_group(qo_heads, kv_heads)
        return [batch_size]

    def run(self, *args: Any) -> None:
        (batch_size,), q, k, v, *table, out, lse, layout, window_left = args[2:13]
        check("q", q, (batch_size, None, self._head_dim), [self._q_dtype])
        caches, options = self._paged(k, v, layout, *table), (window_left, *args[14:17])
        self._attend((q, out, lse), range(batch_size + 1), caches, options)


class SinglePrefillModule(_AttentionModule):
    def __init__(self, backend: str, *args: Any) -> None:
        _require_known(backend)
        super().__init__(args[:3], *args[3:])

    def run(self, q: Tensor, k: Tensor, v: Tensor, workspace: Tensor, *args: Any) -> None:
        out, lse, mask_mode, layout, window_left, mask, slopes, soft_cap, scale = args[:9]
        k, v = self._ragged(k, v, layout)
        require(mask_mode != _CAUSAL or len(q) <= len(k), "causal attention needs kv_len >= qo_len")
        options = window_left, slopes, soft_cap, scale
        self._attend((q, out, lse), (0, len(q)), [(k, v)], options, (mask_mode, mask, [0]))


class BatchPrefillModule(_AttentionModule):
    """As on a GPU, fa2 reads its lengths from the buffers, and fa3 from the planned schedule."""

    def __init__(self, backend: str, *args: Any) -> None:
        _require_known(backend)
        super().__init__(args[:3], *args[4:])
        self._scheduled = backend == "fa3"

    def plan(self, *args: Any) -> list[int]:
        batch_size, qo_heads, kv_heads = args[7:10]
        group_size(qo_heads, kv_heads)
        if self._scheduled:
            schedule = torch.cat(args[3:6])
            args[1].view(torch.int32)[: len(schedule)] = schedule
        return [batch_size]

    def ragged_run(self, *args: Any) -> None:
        q, k, v, qo_indptr, kv_indptr, out, lse, mask_mode, layout, window_left = args[3:13]
        if self._scheduled:
            qo_indptr, kv_indptr, _ = _schedule(args[1], *args[2])
        k, v = self._ragged(k, v, layout)
        caches = [(k[start:end], v[start:end]) for start, end in pairwise(kv_indptr.tolist())]
        options = _options(mask_mode, window_left, args[13:])
        self._attend((q, out, lse), qo_indptr.tolist(), caches, *options)

    def paged_run(self, *args: Any) -> None:
        q, k, v, qo_indptr, indptr, indices, last_page_len, out, lse = args[3:12]
        mask_mode, layout, window_left = args[12:15]
        # 0.5.3 ignores sinks. Later releases refuse them, and pass block scales after them.
        if len(args) > _SINKS + 1 and any(x is not None for x in args[_SINKS : _SINKS + 3]):
            raise NotImplementedError("fib_apply's CPU back end has no sinks or block scales")
        if self._scheduled:
            qo_indptr, indptr, lengths = _schedule(args[1], *args[2])
            last_page_len = lengths - (indptr.diff() - 1) * k.shape[1 + layout]
        caches = self._paged(k, v, layout, indptr, indices, last_page_len)
        options = self._paged_options(mask_mode, window_left, args[15:])
        self._attend((q, out, lse), qo_indptr.tolist(), caches, *options)

    def _paged_options(self, mask_mode: int, window_left: int, rest: Sequence[Any]) -> Any:
        return _options(mask_mode, window_left, rest)


class SinkModule(BatchPrefillModule):
    """The one custom kernel that flashinfer's own wrappers ask for."""

    def __init__(self, backend: str, uri: str, *args: Any, **options: Any) -> None:
        if args[10] != "AttentionSink":
            raise NotImplementedError("fib_apply's CPU back end has no custom attention kernels")
        windowed, encoding = options["use_sliding_window"], options["pos_encoding_mode"]
        super().__init__(backend, *args[:6], encoding, windowed, False)

    def build_and_load(self) -> "SinkModule":
        return self

    def _paged_options(self, mask_mode: int, window_left: int, rest: Sequence[Any]) -> Any:
        _, sinks, scale = rest
        check("sinks", sinks, (None,), [torch.float32], contiguous=True)
        return (window_left, None, 0.0, scale), (mask_mode, None, None), sinks


class PackingModule(CompiledModule):
    def packbits(self, x: Tensor, bitorder: Any, y: Tensor) -> None:
        y.copy_(torch.from_numpy(np.packbits(x.numpy(), bitorder=bitorder)))

    def segment_packbits(
        self, x: Tensor, starts: Tensor, packed_starts: Tensor, bitorder: str, y: Tensor
    ) -> None:
        for n in range(len(starts) - 1):
            packed = y[packed_starts[n] : packed_starts[n + 1]]
            self.packbits(x[starts[n] : starts[n + 1]], bitorder, packed)


def _schedule(int_workspace: Tensor, batch: int) -> tuple[Tensor, ...]:
    """The planner's qo_indptr, kv_indptr and lengths. fa3's kernels read no others."""
    joined = int_workspace.view(torch.int32)[: 3 * batch + 2]
    return joined.split_with_sizes([batch + 1, batch + 1, batch])


def _options(mask_mode: int, window_left: int, rest: Sequence[Any]) -> tuple[Any, Any]:
    """The last two arguments of `_attend`, from those of a batch's run."""
    _, mask, mask_starts, slopes, _, _, _, soft_cap, scale = rest[:9]
    return (window_left, slopes, soft_cap, scale), (mask_mode, mask, mask_starts)


def _check_plain_group(qo_heads: int, kv_heads: int) -> None:
    size = group_size(qo_heads, kv_heads)
    require(size in _PLAIN_GROUP_SIZES, f"Unsupported group_size: {size}")


def _require_known(backend: str) -> None:
    if backend not in ("fa2", "fa3"):
        raise NotImplementedError(f"fib_apply's CPU back end has no {backend} attention")


def patch() -> None:
    for module in ("flashinfer.decode", "flashinfer.prefill", "flashinfer.sparse"):
        replace(
            module,
            get_single_decode_module=SingleDecodeModule,
            get_batch_decode_module=BatchDecodeModule,
            get_single_prefill_module=SinglePrefillModule,
            get_batch_prefill_module=BatchPrefillModule,
            get_customize_batch_prefill_module=SinkModule,
            gen_customize_batch_prefill_module=SinkModule,
            get_batch_prefill_jit_module=lambda name, module: module,
            get_compute_capability=compute_capability,
            determine_attention_backend=lambda *args, **kwargs: "fa2",
            torch=torch_without_cuda(),
        )
    if "flashinfer.attention._core" in sys.modules:
        replace("flashinfer.attention._core", determine_attention_backend=lambda *_, **__: "fa2")
    packing = importlib.import_module("flashinfer.prefill").packbits.__module__
    replace(packing, get_quantization_module=PackingModule)
