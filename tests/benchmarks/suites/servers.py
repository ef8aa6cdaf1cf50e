"""vLLM's and aiter's Triton attention, through the patched functions and in their layouts."""

from collections.abc import Iterator
from pathlib import Path

from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.prefill import PagedPrefill
from fib_apply.ops.prefill_ladder import batch_of
from fib_apply.ops.sizes import Case
from tests.benchmarks import server_kernels
from tests.benchmarks.suites import Shape

SIZES = ("bfloat16", 32, 8, 128, 16)
DECODES = {
    **{f"{n}x{keys}": (keys,) * n for n, keys in ((1, 128), (1, 4096), (16, 512), (64, 1024))},
    "64x4096": (4096,) * 64,
    "32768+63x128": (32768,) + (128,) * 63,
}
PREFILLS = {
    "1x512": [(512, 512)],
    "16x512": [(512, 512)] * 16,
    "1x4096": [(4096, 4096)],
    "1x512/8192": [(512, 8192)],
}


def _shapes(
    function: str, flags: tuple[str, ...], prefill: tuple[str, ...] = ()
) -> Iterator[Shape]:
    call = function.partition("_")[0], flags, True, function
    for name, lengths in DECODES.items():
        case = Case(len(lengths), lengths)
        yield Shape(f"{function}, decode", name, GqaDecode(*SIZES), case, *call)
    call = call[0], (*prefill, *flags), *call[2:]
    for name, requests in PREFILLS.items() if function != "xqa_decode" else ():
        yield Shape(f"{function}, prefill", name, PagedPrefill(*SIZES), batch_of(*requests), *call)


def vllm(_: Path) -> Iterator[Shape]:
    """The last flag gives the unified kernel the scratch memory that vLLM's back end does."""
    server_kernels.load_vllm()
    yield from _shapes("vllm_paged_decode", ("out", "packed"), ("fresh",))
    yield from _shapes("vllm_unified_attention", ("out", "split_16x16x16"))


def aiter(_: Path) -> Iterator[Shape]:
    server_kernels.load_aiter()
    return _shapes("aiter_unified_attention", ("out",))


def xqa(_: Path) -> Iterator[Shape]:
    return _shapes("xqa_decode", ("out",))


SUITES = (vllm, aiter, xqa)
