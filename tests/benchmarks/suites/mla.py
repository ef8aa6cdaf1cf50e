"""Latent attention, the merging of attention states, and block-sparse attention."""

from collections.abc import Iterator
from pathlib import Path

from fib_apply.data import SafetensorsInput, TraceSet
from fib_apply.ops import fp8
from fib_apply.ops.block_sparse import BlockSparse
from fib_apply.ops.merge import MergeState, MergeStates
from fib_apply.ops.mla import MlaDecode, MlaPrefill
from fib_apply.ops.mla_fp8 import with_cache
from fib_apply.ops.prefill_ladder import batch_of
from tests.benchmarks.suites import Shape
from tests.benchmarks.suites.decode_step import decodes, tokens
from tests.benchmarks.suites.prefill import against

DECODE, PREFILL = MlaDecode("bfloat16", 16, 1), MlaPrefill("bfloat16", 16, 1)
FOUR = "1x512 16x1024 64x1024 64x4096"
PREFILLS = {
    "8 queries on 12 keys": [(8, 12)],
    "a prompt of 64": [(64, 64)],
    "a prompt of 256": [(256, 256)],
    "16 requests, 2 queries on 1024 keys": [(2, 1024)] * 16,
}
SPARSE, PATTERNS = BlockSparse("bfloat16", 32, 8, 128, 64, 64), ((512, 4), (4096, 8))
MERGES = (MergeState("bfloat16", 32, 128), MergeStates("bfloat16", 32, 128, 4))


def mla(_: Path) -> Iterator[Shape]:
    """The shapes of the shipped workloads. On Hopper, a wrapper's own choice is fa3."""
    yield from decodes("MLA decode", DECODE, FOUR, "fa3")
    yield from decodes("MLA decode, graph-mode wrapper", DECODE, FOUR, "fa3", ("graph",))
    for name, requests in PREFILLS.items():
        yield Shape("MLA prefill", name, PREFILL, batch_of(*requests), "fa3")


def mla_others(_: Path) -> Iterator[Shape]:
    """Nothing is shipped for these."""
    for heads, page_size in ((16, 64), (32, 1), (128, 64)):
        op = MlaDecode("bfloat16", heads, page_size)
        yield from decodes(op.name, op, "1x512 16x1024 1x131072 1x32768+63x128", "fa3")


def mla_large(_: Path) -> Iterator[Shape]:
    """All of DeepSeek's heads, long prompts and a cache in fp8, against each back end."""
    wide, narrow = MlaDecode("bfloat16", 128, 1), with_cache(DECODE, fp8.E4M3FN)
    for backend in ("fa3", "fa2"):
        lengths = "1x512 1x32768 16x1024 64x1024 64x4096 1x32768+63x128"
        yield from decodes(f"MLA decode, 128 heads, {backend}", wide, lengths, backend, (), True)
        yield from against(backend, "MLA prefill", PREFILL, "1x1024 1x4096 8x512 1x512/8192")
        lengths = "1x512 16x1024 64x4096"
        yield from decodes(f"MLA decode, fp8, {backend}", narrow, lengths, backend, (), True)


def mla_corpus(root: Path) -> Iterator[Shape]:
    """Calls captured from DeepSeek-V3 servers, in the public FlashInfer-Trace dataset at `root`."""
    dataset = TraceSet.from_path(root)
    for op in (DECODE, PREFILL):
        shapes = []
        for trace in dataset.workloads[op.name]:
            blobs = [x for x in trace.workload.inputs.values() if isinstance(x, SafetensorsInput)]
            case = op.case(trace.workload.axes, dataset.get_workload_blob_tensor(blobs[0].path))
            name = f"{case.rows} requests, {op.size(case).rows} queries, {sum(case.lengths)} keys"
            shapes.append(Shape(f"corpus, {op.kind}", name, op, case, "fa3"))
        yield from sorted(shapes, key=lambda x: (op.size(x.case).rows, sum(x.case.lengths)))


def merges(_: Path) -> Iterator[Shape]:
    for op in MERGES:
        yield from tokens(op)


def block_sparse(_: Path) -> Iterator[Shape]:
    """Against fa2, the ROCm port's design."""
    for queries, blocks in PATTERNS:
        name, case = f"{queries} queries, {blocks} blocks a row", SPARSE.pattern(queries, [blocks])
        yield Shape(SPARSE.name, name, SPARSE, case)


SUITES = (mla, mla_others, mla_large, mla_corpus, merges, block_sparse)
