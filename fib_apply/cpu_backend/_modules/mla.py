"""The module behind flashinfer's MLA wrapper."""

import importlib
import math
import sys
from typing import Any

import torch
from torch import Tensor

from fib_apply.cpu_backend._attention import attend
from fib_apply.cpu_backend._compiled import HALF, CompiledModule, check, require
from fib_apply.cpu_backend._replacing import compute_capability, replace, torch_without_cuda

_CAUSAL = 1
_UNITS, _SHARED_BYTES = 108, 163 << 10  # those of a GPU with that compute capability


class MlaModule(CompiledModule):
    """Takes the arguments of flashinfer's module getter, which a real module compiles in."""

    def __init__(self, backend: str, *args: Any) -> None:
        q_dtype, kv_dtype, _, _, ckv_dim, kpe_dim, use_profiler = args
        if use_profiler:
            raise NotImplementedError("fib_apply's CPU back end has no profiled MLA")
        require(q_dtype in HALF, f"MLA does not support dtype {q_dtype}")
        self._dtype, self._kv_dtype, self._dims = q_dtype, kv_dtype, (ckv_dim, kpe_dim)

    def plan(self, *args: Any) -> list[int]:
        """As on a GPU, the schedule goes in the workspace, and a run reads its lengths there."""
        _, int_workspace, _, qo_indptr, kv_indptr, lengths = args[:6]
        batch = len(lengths)
        columns = (qo_indptr[:batch], qo_indptr[1 : batch + 1], kv_indptr[:batch], lengths)
        int_workspace.view(torch.int32)[: 4 * batch] = torch.stack(columns, 1).flatten()
        return [batch]

    @torch.no_grad()
    def run(
        self,
        float_workspace: Tensor,
        int_workspace: Tensor,
        plan_info: list[int],
        q_nope: Tensor,
        q_pe: Tensor,
        ckv_cache: Tensor,
        kpe_cache: Tensor,
        indices: Tensor,
        out: Tensor,
        lse: Tensor | None,
        mask_mode: int,
        heads: int,
        page_size: int,
        scale: float,
        natural_lse: bool = False,
        ckv_scale: float = 1.0,
        kpe_scale: float = 1.0,
        *scales_of_tokens: Any,
    ) -> None:
        for q, cache, dim in zip((q_nope, q_pe), (ckv_cache, kpe_cache), self._dims, strict=True):
            check("a query", q, (len(q_nope), heads, dim), [self._dtype])
            check("a cache", cache, (None, page_size, dim), [self._kv_dtype])
        check("out", out, q_nope.shape, [self._dtype])
        if lse is not None:
            check("lse", lse, q_nope.shape[:2], [torch.float32], contiguous=True)
        schedule = int_workspace.view(torch.int32)[: 4 * plan_info[0]].view(-1, 4)
        for first, stop, first_page, length in schedule.tolist():
            position = torch.arange(length)
            tokens = (indices[first_page + position // page_size], position % page_size)
            parts = [ckv_cache[tokens].float() * ckv_scale, kpe_cache[tokens].float() * kpe_scale]
            keys = torch.cat(parts, 1)[:, None]
            queries = torch.cat([q_nope[first:stop], q_pe[first:stop]], 2)
            values, causal = keys[..., : self._dims[0]], mask_mode == _CAUSAL
            out[first:stop], own_lse = attend(queries, keys, values, scale, causal=causal)
            if lse is not None:
                lse[first:stop] = own_lse * (math.log(2) if natural_lse else 1)


def patch() -> None:
    try:
        importlib.import_module("flashinfer.mla")
    except ImportError:  # the ROCm port has no MLA
        return
    # Recent releases spread the wrapper over a package.
    for name in [name for name in sys.modules if name.startswith("flashinfer.mla")]:
        replace(
            name,
            get_batch_mla_module=MlaModule,
            torch=torch_without_cuda(),
            determine_mla_backend=lambda device: "fa2",
            get_compute_capability=compute_capability,
            _get_compute_capability=compute_capability,
            get_device_sm_count=lambda device: _UNITS,
            _get_fa_shared_memory_limits=lambda device: (_SHARED_BYTES, _SHARED_BYTES),
        )
