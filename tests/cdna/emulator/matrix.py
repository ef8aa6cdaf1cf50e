"""MFMA: D = A @ B.T + C, with each matrix spread over the lanes of a wave."""

import numpy as np

from .formats import unpack
from .opcodes import executes
from .wave import LANE, LANES


@executes(r"v_mfma_f32_(16|32)x\1x\d+_(bf16|f16|x?f32|fp8|bf8|f8f6f4)(?:_(fp8|bf8))?")
def multiply(wave, instruction, size, left_kind, right_kind):
    target, left, right, addend = instruction.operands
    size = int(size)
    product = (
        _matrix(wave, left, left_kind, size) @ _matrix(wave, right, right_kind or left_kind, size).T
    )
    # A lane holds one column of the result, in runs of four rows.
    register = np.arange(target.count)
    rows = register // 4 * 8 + register % 4 + (LANE // size * 4)[:, None]
    result = product[rows, (LANE % size)[:, None]]
    if addend.kind == "vgpr":
        result += wave.dwords(addend).view(np.float32)
    else:
        result += wave.vector(addend, np.float32)[:, None]
    wave.set_vector(target, result.astype(np.float32), lanes=True)  # MFMA ignores EXEC


def _matrix(wave, operand, kind, size):
    """Lane `n` holds a piece of row `n % size`."""
    kind = "fp8" if kind == "f8f6f4" else kind  # other formats need modifiers that are refused
    pieces = unpack(wave.dwords(operand), kind, wave.arch).reshape(LANES // size, size, -1)
    return pieces.transpose(1, 0, 2).reshape(size, -1).astype(np.float64)
