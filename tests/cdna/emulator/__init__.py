"""Runs the gfx942 and gfx950 assembly that Triton emits, on CPU tensors, in numpy.

A functional model of 64-lane waves: registers, EXEC, LDS, barriers, DPP, MFMA and buffer range
checks. Registers and LDS start as NaN. Touching memory outside the tensors passed raises `Fault`.
An instruction that is not modelled raises `Unsupported`: add it, do not skip the test.

Not modelled: time, `s_waitcnt` and hazards, caches, races, denormal modes, and the last bits of
MFMA sums, division and transcendentals. It has never been compared with a real GPU.

Read in this order:

    dispatch    a launch: arguments, workgroups, barriers, branches
    assembly    text -> instructions
    wave        the registers of one wave
    memory      address spaces with bounds
    opcodes     which function executes an opcode

The other modules each hold one family of instructions.
"""

from . import casts, cross_lane, matrix, scalar, transfers, vector  # noqa: F401  (they register)
from .dispatch import run
from .errors import Fault, Unsupported

__all__ = ["Fault", "Unsupported", "run"]
