"""XQA, whose Python layer asks for a Hopper GPU, and so is replaced too."""

from typing import Any

from torch import Tensor

from fib_apply.cpu_backend._attention import attend
from fib_apply.cpu_backend._compiled import FP8, require
from fib_apply.cpu_backend._replacing import replace


def xqa(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, lengths: Tensor, out: Tensor,
    *_: Any, sinks: Any, q_scale: float, kv_scale: float, sliding_win_size: int, kv_layout: str,
    q_seq_len: int = 1, **__: Any,
) -> None:  # fmt: skip
    require(q_seq_len == 1, "the CPU back end has no drafts")
    caches = [each.transpose(1, 2) if kv_layout == "HND" else each for each in (k_cache, v_cache)]
    factor, page_size = kv_scale if k_cache.dtype in FP8 else 1, caches[0].shape[1]
    for request, length in enumerate(lengths.flatten().tolist()):
        pages = table[request, : -(-length // page_size)].long()
        k, v = (each.float()[pages].flatten(0, 1)[:length] * factor for each in caches)
        scale = q_scale * q.shape[-1] ** -0.5
        options: Any = {"window_left": sliding_win_size - 1, "sinks": sinks}
        out[request] = attend(q[request], k, v, scale, **options)[0]


def patch() -> None:
    replace("flashinfer.decode", xqa=xqa, get_device_sm_count=lambda device: 1)
