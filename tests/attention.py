"""Decode problems for flashinfer's wrapper, with answers worked out in float64."""

import itertools
import math
from dataclasses import dataclass

import torch

from tests.substitution import DEVICE, normal


def int32(values, device=DEVICE):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def workspace():
    return torch.empty(128 << 20, dtype=torch.uint8, device=DEVICE)


def attend(q, keys, values, scale=None, window=-1, cap=0.0):
    """One request: q is [heads, dim], the others [tokens, KV heads, dim]. The LSE is in base 2."""
    first = max(len(keys) - 1 - window, 0) if window >= 0 else 0
    queries = q.double().unflatten(0, (keys.shape[1], -1))
    scores = torch.einsum("hgd,thd->hgt", queries, keys[first:].double())
    scores *= q.shape[-1] ** -0.5 if scale is None else scale
    if cap:
        scores = cap * (scores / cap).tanh()
    output = torch.einsum("hgt,thd->hgd", scores.softmax(-1), values[first:].double())
    return output.flatten(0, 1), scores.logsumexp(-1).flatten() / math.log(2)


def assert_output(got, exact):
    """Each head is within one unit in the last place of its dtype, by Euclidean norm."""
    assert got.shape == exact.shape
    error = (got.double() - exact).norm(dim=-1)
    assert (error <= torch.finfo(got.dtype).eps * exact.norm(dim=-1)).all(), error.max()


@dataclass
class Problem:
    lengths: tuple = (37, 1, 70)
    heads: int = 8
    kv_heads: int = 2
    dim: int = 128
    page: int = 1
    layout: str = "NHD"
    dtype: torch.dtype = torch.bfloat16
    spare_pages: int = 3

    def __post_init__(self):
        needed = sum(-(-length // self.page) for length in self.lengths) + self.spare_pages
        self.q = normal(len(self.lengths), self.heads, self.dim, dtype=self.dtype)
        self.k, self.v = normal(2, needed, self.page, self.kv_heads, self.dim, dtype=self.dtype)
        self.resize(self.lengths)

    def resize(self, lengths):
        """Deal the pages out afresh."""
        self.lengths = tuple(lengths)
        counts = [-(-length // self.page) for length in lengths]
        self.indptr = int32([0, *itertools.accumulate(counts)])
        self.indices = torch.randperm(len(self.k), device=DEVICE)[: sum(counts)].int()
        self.last = int32((length - 1) % self.page + 1 if length else 0 for length in lengths)

    @property
    def cache(self):
        pair = (self.k, self.v)
        return pair if self.layout == "NHD" else tuple(x.transpose(1, 2).contiguous() for x in pair)

    @property
    def arguments(self):
        """Of `plan`."""
        table = (self.indptr, self.indices, self.last)
        return (*table, self.heads, self.kv_heads, self.dim, self.page)

    def wrapper(self, graph=False, kind=None, **options):
        import flashinfer

        if graph:
            options |= {
                "use_cuda_graph": True,
                "paged_kv_indptr_buffer": self.indptr.clone(),
                "paged_kv_indices_buffer": self.indices.new_zeros(len(self.k)),
                "paged_kv_last_page_len_buffer": self.last.clone(),
            }
        kind = kind or flashinfer.BatchDecodeWithPagedKVCacheWrapper
        return kind(workspace(), self.layout, **options)

    def planned(self, wrapper=None, **options):
        wrapper = wrapper or self.wrapper()
        wrapper.plan(*self.arguments, **{"q_data_type": self.dtype, **options})
        return wrapper

    def exact(self, **options):
        answers, starts = [], self.indptr.tolist()
        for q, start, end, length in zip(self.q, starts, starts[1:], self.lengths, strict=False):
            pages = self.indices[start:end].long()
            keys, values = (x[pages].flatten(0, 1)[:length] for x in (self.k, self.v))
            answers.append(attend(q, keys, values, **options))
        outputs, lses = zip(*answers, strict=True)
        return torch.stack(outputs), torch.stack(lses)
