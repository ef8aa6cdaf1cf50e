"""One batch of requests, and each server function called on it as its server does."""

import importlib
import pkgutil
from dataclasses import dataclass

import torch

from fib_apply.adapters.base import adapters
from tests.attention import int32
from tests.prefill import starts
from tests.servers.stand_ins.server_maths import attend
from tests.substitution import DEVICE, normal

FP8 = torch.float8_e4m3fn
UNWRITTEN = 7.0


def function(name):
    return pkgutil.resolve_name(adapters()[name].target)


@dataclass
class Step:
    """Each request is its queries and its keys. Every unused slot of the cache holds NaN."""

    requests: tuple
    page: int = 16
    heads: int = 4
    kv_heads: int = 2
    dim: int = 64
    dtype: torch.dtype = torch.bfloat16
    fp8: bool = False
    left: int = -1
    cap: float = 0.0
    padding: int = 0  # rows of q that belong to no request
    sink_dtype: torch.dtype | None = None

    def __post_init__(self):
        torch.manual_seed(0)
        self.queries, self.lengths = zip(*self.requests, strict=True)
        rows, counts = sum(self.queries) + self.padding, [-(-n // self.page) for n in self.lengths]
        fused = normal(rows, self.heads + 2, self.dim, dtype=self.dtype)
        self.q = fused[:, : self.heads]
        self.out = torch.full_like(self.q, UNWRITTEN, memory_format=torch.contiguous_format)
        self.pages = (torch.randperm(sum(counts), device=DEVICE) + 1).int().split(counts)
        shape = (2, sum(counts) + 1, self.page, self.kv_heads, self.dim)
        cache = torch.full(shape, torch.nan, dtype=self.dtype, device=DEVICE)
        self.keys = []
        for pages, length in zip(self.pages, self.lengths, strict=True):
            own = normal(2, length, *shape[3:]).to(FP8 if self.fp8 else self.dtype).to(self.dtype)
            position = torch.arange(length, device=DEVICE)
            cache[:, pages[position // self.page], position % self.page] = own
            self.keys.append(own)
        self.k, self.v = cache.to(FP8) if self.fp8 else cache
        self.scales = [torch.tensor(x if self.fp8 else 1.0, device=DEVICE) for x in (0.5, 2.0)]
        self.table = int32([0]).repeat(len(counts), max(counts) + 3)[:, :-1]
        for row, pages in zip(self.table, self.pages, strict=True):
            row[: len(pages)] = pages
        self.sinks = None
        if self.sink_dtype:  # as vLLM holds them, with a head that only pads
            sinks = torch.linspace(6, -1, self.heads, dtype=self.sink_dtype, device=DEVICE)
            sinks[-1] = -torch.inf
            self.sinks = torch.nn.Parameter(sinks, requires_grad=False)

    def expected(self):
        options = {"scale": 0.1, "left": self.left, "cap": self.cap, "sinks": self.sinks}
        options |= dict(zip(("k_scale", "v_scale"), self.scales, strict=True))
        parts = self.q.split([*self.queries, self.padding])
        results = [
            attend(q, *kv, **options) for q, kv in zip(parts, self.keys, strict=False) if len(q)
        ]
        return torch.cat([*results, torch.full_like(parts[-1], UNWRITTEN).double()])

    def page_table(self, spare=0):
        last = int32((n - 1) % self.page + 1 for n in (*self.lengths, 1, 1))
        return starts(map(len, self.pages)), torch.cat([*self.pages, int32([0] * spare)]), last

    def unified(self):
        """Keys and values share a row, as in vLLM's cache."""
        both = torch.cat([self.k, self.v], -1).transpose(1, 2).contiguous().transpose(1, 2)
        k, v = both.split(self.dim, -1)
        return {
            **{"q": self.q, "k": k, "v": v, "out": self.out, "block_table": self.table},
            **{"cu_seqlens_q": starts(self.queries), "max_seqlen_q": max(self.queries)},
            **{"seqused_k": int32(self.lengths), "max_seqlen_k": max(self.lengths)},
            **{"softmax_scale": 0.1, "causal": True, "softcap": self.cap, "q_descale": None},
            "window_size": (self.left, 0 if self.left >= 0 else -1),
            "sinks": self.sinks,
        }


def vllm_paged_decode(step, **changes):
    """Each page holds its keys and then its values. The newest of a prompt are not there."""
    vector, pages = 16 // step.k.itemsize, len(step.k)
    new = step.q.new_zeros(len(step.q), 2, step.kv_heads, step.dim)
    cache = torch.stack([step.k, step.v]).float()
    own_rows = new.split([*step.queries, step.padding])
    for rows, own, table in zip(own_rows, step.keys, step.pages, strict=False):
        if len(rows) > 1 and "key" not in changes:
            position = torch.arange(own.shape[1] - len(rows), own.shape[1], device=DEVICE)
            rows[:] = own[:, position].transpose(0, 1) * torch.stack(step.scales)[:, None, None]
            cache[:, table[position // step.page], position % step.page] = torch.nan
    k, v = cache.to(step.k.dtype)
    run = vector if changes.get("use_interleaved_v_cache") else step.page
    k = k.unflatten(3, (-1, vector)).movedim(1, 3).reshape(pages, -1)
    v = v.unflatten(1, (-1, run)).movedim((1, 2), (2, 4)).reshape(pages, -1)
    k, v = torch.stack([k, v], 1).unbind(1)
    arguments = {
        **{"query": step.q, "key": new[:, 0], "value": new[:, 1], "output": step.out},
        "kv_cache_dtype": "fp8" if step.fp8 else "auto",
        "key_cache": k.view(pages, step.kv_heads, -1, step.page, vector),
        "value_cache": v.view(pages, step.kv_heads, step.dim, step.page),
        **{"block_table": step.table, "query_start_loc": starts(step.queries)},
        **{"seq_lens": int32(step.lengths), "max_seq_len": max(step.lengths)},
        **{"max_query_len": max(step.queries), "sliding_window": 1 + step.left, "sm_scale": 0.1},
        **dict(zip(("k_scale", "v_scale"), step.scales, strict=True)),
        "sinks": step.sinks,
    }
    assert function("vllm_paged_decode")(**arguments | changes) is None
    return step.out


def vllm_unified_attention(step, **changes):
    mode = importlib.import_module(adapters()["vllm_unified_attention"].module).KVQuantMode
    k_scale, v_scale = (x.expand(len(step.requests), step.kv_heads) for x in step.scales)
    more = {"k_descale": k_scale, "v_descale": v_scale, "kv_quant_mode": mode(int(step.fp8))}
    assert function("vllm_unified_attention")(**step.unified() | more | changes) is None
    return step.out


def aiter_unified_attention(step, lengths=torch.int32, **changes):
    changes.setdefault("seqused_k", int32(step.lengths).to(lengths))
    scales = dict(zip(("k_descale", "v_descale"), step.scales, strict=True))
    return function("aiter_unified_attention")(**step.unified() | scales | changes)


def aiter_paged_decode(step, **changes):
    options = (None, "fp8_e4m3" if step.fp8 else "auto", "NHD", step.cap, *step.scales)
    tensors = (step.out, int32([0] * 4096), step.q, step.k, step.v)
    table = (*step.page_table(), step.page, 8)
    return function("aiter_paged_decode")(*tensors, 0.1, *table, *options, **changes)


def xqa_decode(step, **changes):
    k_scale, v_scale = map(float, step.scales)
    options = {"bmm1_scale": 0.1 * k_scale, "bmm2_scale": v_scale, "window_left": step.left}
    options["sinks"], cache = step.sinks, (step.k, step.v)
    if changes.get("kv_layout") == "HND":
        cache = torch.stack(cache, 1).transpose(2, 3).contiguous()
    table = (step.table.contiguous(), int32(step.lengths), max(step.lengths))
    scratch = torch.zeros(32 << 20, dtype=torch.uint8, device=DEVICE)
    return function("xqa_decode")(step.q.contiguous(), cache, scratch, *table, **options | changes)


def _prefill_options(step):
    options = {"softmax_scale": 0.1, "causal": True, "logits_soft_cap": step.cap}
    return options | {"window_size": (step.left, -1), "sink_ptr": step.sinks}


def aiter_paged_prefill(step, **changes):
    *table, last = step.page_table(spare=256)
    cache = (step.k[:, 0], step.v[:, 0]) if step.page == 1 else (step.k, step.v)
    options = _prefill_options(step) | ({} if step.page == 1 else {"kv_last_page_lens": last})
    lengths = (starts(step.queries), *table, max(step.queries), max(step.lengths))
    return function("aiter_paged_prefill")(step.q, *cache, *lengths, **options | changes)


def aiter_ragged_prefill(step, **changes):
    lengths = (starts(step.queries), starts(step.lengths), max(step.queries), max(step.lengths))
    tensors = (step.q, *torch.cat(step.keys, 1))
    return function("aiter_ragged_prefill")(*tensors, *lengths, **_prefill_options(step) | changes)
