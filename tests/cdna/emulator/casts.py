"""Conversions to and from 8-bit floats. The other conversions are in `arithmetic`."""

import numpy as np
import torch

from .errors import Unsupported
from .formats import FP8, bf16_bits, f16_bits, unpack, with_half
from .opcodes import executes


def _scale(wave, instruction, scaled):
    """Only the exponent of the last operand counts."""
    if not scaled:
        return np.float32(1)
    return (wave.vector(instruction.operands[-1]) & 0x7F800000).view(np.float32)[:, None]


@executes(r"v_cvt_(scalef32_)?pk_(fp8|bf8)_f32")
def narrow(wave, instruction, scaled, kind):
    target, *sources = instruction.operands[:3]
    pairs = np.stack([wave.vector(source, np.float32) for source in sources], 1)
    values = torch.from_numpy(pairs / _scale(wave, instruction, scaled))
    dtype = FP8[wave.arch][kind]
    largest = torch.finfo(dtype).max
    if wave.saturates_fp8:
        values = torch.where(values.isinf(), values, values.clamp(-largest, largest))
    bits = values.to(dtype).view(torch.uint8).numpy().view(np.uint16)[:, 0].astype(np.uint32)
    high = instruction.modifiers.get("op_sel", [0])[-1]
    wave.set_vector(target, with_half(wave.vector(target), bits, high))


@executes(r"v_cvt_(scalef32_)?(pk_)?(f32|f16|bf16)_(fp8|bf8)")
def widen(wave, instruction, scaled, pair, wide, kind):
    if scaled and not pair:
        raise Unsupported("opcode")
    target, source = instruction.operands[:2]
    high = instruction.modifiers.get("op_sel", [0])[0]
    field = "WORD_1" if high else instruction.modifiers.get("src0_sel", "DWORD")
    values = unpack(wave.vector(source, np.uint32, field)[:, None], kind, wave.arch)
    values = values[:, : 2 if pair else 1] * _scale(wave, instruction, scaled)
    if wide != "f32":
        bits = bf16_bits(values) if wide == "bf16" else f16_bits(values)
        values = bits.astype(np.uint16).view(np.uint32)
    wave.set_vector(target, values)
