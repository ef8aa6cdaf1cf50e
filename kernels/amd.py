"""What kernels do differently on AMD. Elsewhere, each function is one plain Triton operation."""

from typing import Any

import triton
import triton.language as tl


def _builds_for(prefix: Any, _semantic: Any = None) -> tl.constexpr:
    """Asks the compiler, since the GPU may be absent. The interpreter passes no `_semantic`."""
    return tl.constexpr(bool(_semantic) and _semantic.builder.options.arch.startswith(prefix.value))


_builds_for.__triton_builtin__ = True  # type: ignore[attr-defined]


@triton.jit
def await_stores():  # type: ignore[no-untyped-def]
    """A barrier after which one lane's release publishes all that the program has stored."""
    if _builds_for("gfx"):
        # A barrier does not wait for stores there, and the release covers only its own wave's.
        tl.inline_asm_elementwise("s_waitcnt vmcnt(0)", "=s,~{memory}", [], tl.int32, False, 1)
    tl.debug_barrier()


@triton.jit
def rounded(weights, dtype: tl.constexpr):  # type: ignore[no-untyped-def]
    """`weights.to(dtype)` for softmax weights, whose float32 sum keeps any NaN.

    gfx942 rounds to bfloat16 in software. Rounding ties up takes a fraction of the instructions.
    """
    if dtype == tl.bfloat16 and _builds_for("gfx942"):
        bits = (weights.to(tl.uint32, bitcast=True) + 0x8000) >> 16
        return bits.to(tl.uint16).to(dtype, bitcast=True)
    else:
        return weights.to(dtype)
