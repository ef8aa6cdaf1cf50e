"""The calls that the kernel benchmark makes."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fib_apply.data import SafetensorsInput, TraceSet
from fib_apply.ops.base import Op
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.rmsnorm import FusedAddRMSNorm, RMSNorm
from fib_apply.ops.sampling import EXACT_K, FLAT, JOINT, PEAKED, SAME_DTYPE, Draw, Filter
from fib_apply.ops.sizes import Case

LLAMA_8B = GqaDecode("bfloat16", 32, 8, 128, 1)
FUSED_NORM = FusedAddRMSNorm("bfloat16", 4096, 1e-5)
VOCABULARY = 128256
SIX = "1x128 1x4096 16x512 64x1024 64x4096 1x32768+63x128"


class Shape(NamedTuple):
    group: str
    name: str
    op: Op
    case: Case
    backend: str = "fa2"  # of the wrapper that the application made, for decode
    flags: tuple[str, ...] = ()


def decodes(group: str, op: Op, names: str, *wrapper) -> Iterator[Shape]:
    for name in names.split():
        runs = [map(int, run.split("x")) for run in name.split("+")]
        lengths = tuple(length for count, length in runs for _ in range(count))
        yield Shape(group, name, op, Case(len(lengths), lengths), *wrapper)


def norms(group: str, op: Op, *batches: int) -> Iterator[Shape]:
    return (Shape(group, str(rows), op, Case(rows)) for rows in batches)


def standard(_: Path) -> Iterator[Shape]:
    """The shapes of the shipped workloads."""
    yield from decodes("decode, tensor-core wrapper", LLAMA_8B, SIX)
    yield from decodes("decode, CUDA-core wrapper", LLAMA_8B, SIX, "cuda-cores")
    yield from decodes("decode, graph-mode wrapper", LLAMA_8B, SIX, "fa2", ("graph",))
    yield from norms("fused_add_rmsnorm", FUSED_NORM, 1, 16, 170, 8804)
    yield from norms("rmsnorm", RMSNorm("bfloat16", 4096, 1e-5), 1, 16, 170, 8804)


def unlisted(_: Path) -> Iterator[Shape]:
    """Shapes that the shipped evidence covers without having been measured on them."""
    names = "1x700 2x9000 3x333 7x1500 12x90 24x2500 33x600 100x200 150x1300 1x6000+9x300"
    yield from decodes("decode, unlisted", LLAMA_8B, names)
    yield from decodes("decode, unlisted, CUDA-core wrapper", LLAMA_8B, names, "cuda-cores")
    yield from decodes("decode, unlisted, graph-mode wrapper", LLAMA_8B, names, "fa2", ("graph",))
    yield from norms("fused_add_rmsnorm, unlisted", FUSED_NORM, 3, 48, 100, 300, 700, 1500, 5000)


def tensor_parallel(_: Path) -> Iterator[Shape]:
    for heads in (8, 4):
        yield from decodes(
            f"decode, {heads} heads on 1", GqaDecode("bfloat16", heads, 1, 128, 1), SIX
        )


def samplers(group: str, op: Op, spread: float) -> Iterator[Shape]:
    """With k 50, p 0.9, and logits of that standard deviation."""
    return (Shape(group, str(n), op, Case(n, scalars={"spread": spread})) for n in (1, 16, 64))


def sampling(_: Path) -> Iterator[Shape]:
    for name, rule in (("top_k", ""), ("top_p", ""), ("top_k_top_p", JOINT)):
        op = Draw("float32", f"{name}_sampling_from_probs", VOCABULARY, rule)
        yield from samplers(f"{rule or name}, peaked", op, PEAKED)
        yield from samplers(f"{rule or name}, flat", op, FLAT)


def more_sampling(_: Path) -> Iterator[Shape]:
    """The other functions, as flashinfer 0.7 means them, and other vocabularies."""
    both = "top_k_top_p_sampling_from_"
    for op in (
        Draw("float32", f"{both}logits", VOCABULARY, EXACT_K),
        Draw("float32", f"{both}probs", 151936, JOINT, "top_k top_p"),
        Draw("float32", "top_p_sampling_from_probs", 262144),
        Draw("float32", "min_p_sampling_from_probs", VOCABULARY),
        Draw("bfloat16", "sampling_from_logits", VOCABULARY),
        Filter("float32", "softmax", VOCABULARY),
        Filter("float32", "top_k_renorm_probs", VOCABULARY, SAME_DTYPE),
    ):
        yield from samplers(op.name, op, PEAKED)


def corpus(root: Path) -> Iterator[Shape]:
    """Calls captured from real servers, in the public FlashInfer-Trace dataset at `root`."""
    dataset = TraceSet.from_path(root)
    for op in (FUSED_NORM, LLAMA_8B):
        shapes = []
        for workload in (trace.workload for trace in dataset.workloads[op.name]):
            if not dataset.why_not_runnable(op.name, workload):
                stored = {
                    name: dataset.get_workload_blob_tensor(spec.path)[spec.tensor_key]
                    for name, spec in workload.inputs.items()
                    if isinstance(spec, SafetensorsInput)
                }
                case = op.case(workload.axes, stored)
                name = f"{case.rows}x{sum(case.lengths) // case.rows}".removesuffix("x0")
                shapes.append(Shape(f"corpus, {op.kind}", name, op, case))
        yield from sorted(shapes, key=lambda shape: (shape.case.rows, sum(shape.case.lengths)))


SUITES = {each.__name__: each for each in (standard, unlisted, tensor_parallel, corpus)}
SUITES |= {each.__name__: each for each in (sampling, more_sampling)}
