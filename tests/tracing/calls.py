"""Small flashinfer calls on the CPU back end, as an application makes them."""

import itertools

import pytest
import torch

import fib_apply

on_the_cpu_back_end = pytest.mark.skipif(
    torch.cuda.is_available(), reason="the CPU back end is for machines without a GPU"
)


def norm_inputs(rows=2, width=128, dtype=torch.bfloat16):
    return torch.randn(rows, width, dtype=dtype), torch.randn(width, dtype=dtype)


def norms(*sizes, width=128):
    """One call of rmsnorm with each number of rows."""
    import flashinfer

    for rows in sizes:
        flashinfer.rmsnorm(*norm_inputs(rows, width))


def trace_norms(*sizes, root=None, config=None):
    with fib_apply.enable_tracing(root, config):
        norms(*sizes)


class Decoder:
    """A decode wrapper with 4 query heads on 2 KV heads, and its cache.

    With `graph_rows` it is in graph mode, and its index buffer has room for every page.
    """

    def __init__(self, page_size=4, pages=64, layout="NHD", graph_rows=None):
        import flashinfer

        self.page_size, self.pages = page_size, pages
        page = (page_size, 2) if layout == "NHD" else (2, page_size)
        self.cache = tuple(torch.randn(pages, *page, 64, dtype=torch.bfloat16) for _ in "kv")
        options = {}
        if graph_rows:
            sizes = {"indptr": graph_rows + 1, "indices": pages, "last_page_len": graph_rows}
            options = {f"paged_kv_{k}_buffer": torch.zeros(n).int() for k, n in sizes.items()}
        self.wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            torch.zeros(1 << 20, dtype=torch.uint8), layout, bool(graph_rows), **options
        )

    def plan(self, *lengths, through="plan", **options):
        """Returns the page table, as lists."""
        counts = [-(-length // self.page_size) for length in lengths]
        table = {
            "kv_indptr": [0, *itertools.accumulate(counts)],
            "kv_indices": torch.randperm(self.pages)[: sum(counts)].tolist(),
            "kv_last_page_len": [n and (n - 1) % self.page_size + 1 for n in lengths],
        }
        tensors = [torch.tensor(values, dtype=torch.int32) for values in table.values()]
        plan = getattr(self.wrapper, through)
        plan(*tensors, 4, 2, 64, self.page_size, q_data_type=torch.bfloat16, **options)
        self.q = torch.randn(len(lengths), 4, 64, dtype=torch.bfloat16)
        return table

    def run(self, through="run", **options):
        return getattr(self.wrapper, through)(self.q, self.cache, **options)

    def step(self, *lengths, **options):
        table = self.plan(*lengths, **options)
        self.run()
        return table
