"""Number formats and bit fields."""

import numpy as np
import torch

MASK32 = 0xFFFFFFFF
TYPES = {
    "b16": np.uint16,
    "u16": np.uint16,
    "i16": np.int16,
    "f16": np.float16,
    "b32": np.uint32,
    "u32": np.uint32,
    "i32": np.int32,
    "f32": np.float32,
    "b64": np.uint64,
    "u64": np.uint64,
    "i64": np.int64,
}
# The parts of a register that SDWA selects: first bit and width.
FIELDS = {
    "WORD_0": (0, 16),
    "WORD_1": (16, 16),
    **{f"BYTE_{byte}": (8 * byte, 8) for byte in range(4)},
}
# One opcode, a different format on each architecture.
FP8 = {
    "gfx942": {"fp8": torch.float8_e4m3fnuz, "bf8": torch.float8_e5m2fnuz},
    "gfx950": {"fp8": torch.float8_e4m3fn, "bf8": torch.float8_e5m2},
}


def ones(bits):
    return (1 << bits) - 1


def signed(value, bits=32):
    """The low `bits` of a Python integer or an int64 array, in two's complement."""
    return (value & ones(bits)) - ((value >> (bits - 1) & 1) << bits)


def reverse_bits(value):
    return int(f"{value & MASK32:032b}"[::-1], 2)


def saturate(values, dtype):
    limits = np.iinfo(dtype)
    return np.clip(np.nan_to_num(values.astype(np.float64)), limits.min, limits.max)


def bf16_bits(values):
    rounded = torch.from_numpy(np.array(values, np.float32)).bfloat16()
    return rounded.view(torch.int16).numpy().view(np.uint16).astype(np.uint32)


def f16_bits(values):
    return values.astype(np.float16).view(np.uint16).astype(np.uint32)


def with_half(word, half, high):
    """`word` with its high or low 16 bits replaced."""
    return word & 0xFFFF | half << 16 if high else word & 0xFFFF0000 | half


def unpack(words, kind, arch):
    """[lanes, dwords] of packed numbers -> [lanes, elements] of float32."""
    if kind == "f32":
        return words.view(np.float32)
    if kind == "xf32":  # 10 bits of mantissa
        return (words & 0xFFFFE000).view(np.float32)
    if kind == "f16":
        return words.view(np.float16).astype(np.float32)
    if kind == "bf16":
        return (words.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return torch.from_numpy(words.view(np.uint8).copy()).view(FP8[arch][kind]).float().numpy()
