"""What each vector operation computes, on arrays with an element for each lane."""

import operator

import numpy as np

from .formats import MASK32, bf16_bits, f16_bits, ones, reverse_bits, saturate, signed
from .wave import LANE, LANES


def fma(a, b, c):
    return a.astype(np.float64) * b + c


def float_class(values, classes):
    """Whether each value's class has its bit set: NaN is 1, then -inf is 2, up to +inf at 9."""
    subnormal = abs(values) < np.finfo(values.dtype).tiny
    size = np.select([values == 0, subnormal, np.isfinite(values)], [0, 1, 2], 3)
    bit = np.where(np.isnan(values), 1, np.where(np.signbit(values), 5 - size, 6 + size))
    return classes >> bit & 1 > 0


def _lane_by_lane(function):
    return lambda values: np.array([function(int(value)) & MASK32 for value in values], np.uint32)


_count_ones = _lane_by_lane(int.bit_count)


def _permute_bytes(high, low, selectors):
    """A selector picks a byte (0-7), a word's sign (8-11), zeros (12) or ones (13 and up)."""
    choices = np.zeros((LANES, 14), np.uint8)
    choices[:, :8] = np.stack([low, high], 1).view(np.uint8)
    choices[:, 8:12] = (choices[:, 1:8:2] >> 7) * 0xFF
    choices[:, 13] = 0xFF
    picks = np.minimum(selectors.copy().view(np.uint8).reshape(LANES, 4), 13)
    return np.take_along_axis(choices, picks, 1).view(np.uint32)[:, 0]


def _extract_field(value, first, width):
    spare = -width & 31
    return np.where(width & 31, value >> (first & 31) << spare >> spare, 0)


def _median(*values):
    return np.where(np.isnan(values).any(0), np.fmin.reduce(values), np.sort(values, 0)[1])


def _shift_right(distance, value):
    return value >> (distance & (value.itemsize * 8 - 1))


def _unsigned24(values):
    return values.astype(np.int64) & ones(24)


def _signed24(values):
    return signed(values.astype(np.int64), 24)


# v_NAME_TYPE, where the result and every operand are of TYPE.
SAME_TYPE = {
    **dict.fromkeys(["mov", "accvgpr_read", "accvgpr_write", "accvgpr_mov"], lambda a: a),
    "add": operator.add,
    "add3": lambda a, b, c: a + b + c,
    "sub": operator.sub,
    "subrev": lambda a, b: b - a,
    **dict.fromkeys(["mul", "mul_lo"], operator.mul),
    "mul_hi": lambda a, b: a.astype(np.int64) * b >> 32,
    **dict.fromkeys(["mad", "mad_legacy"], lambda a, b, c: a * b + c),
    **dict.fromkeys(["fma", "fmac", "fmamk", "fmaak"], fma),
    "min": np.fmin,
    "max": np.fmax,
    "min3": lambda *values: np.fmin.reduce(values),
    "max3": lambda *values: np.fmax.reduce(values),
    "minimum3": lambda *values: np.min(values, 0),
    "maximum3": lambda *values: np.max(values, 0),
    "med3": _median,
    # Bits
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "xnor": lambda a, b: ~(a ^ b),
    "or3": lambda a, b, c: a | b | c,
    "and_or": lambda a, b, c: a & b | c,
    "xad": lambda a, b, c: (a ^ b) + c,
    "bfi": lambda mask, a, b: mask & a | ~mask & b,
    "bfe": _extract_field,
    "perm": _permute_bytes,
    "bfrev": _lane_by_lane(reverse_bits),
    "ffbh": _lane_by_lane(lambda value: 32 - value.bit_length() if value else -1),
    "bcnt_u32": lambda a, b: _count_ones(a) + b,
    "mbcnt_lo_u32": lambda a, b: _count_ones(a & ones(np.minimum(LANE, 32))) + b,
    "mbcnt_hi_u32": lambda a, b: _count_ones(a & ones(np.maximum(LANE - 32, 0))) + b,
    # Shifts
    "lshlrev": lambda distance, value: value << (distance & (value.itemsize * 8 - 1)),
    **dict.fromkeys(["lshrrev", "ashrrev"], _shift_right),
    "lshl_or": lambda a, distance, b: a << (distance & 31) | b,
    "lshl_add": lambda a, distance, b: (a << (distance & 31)) + b,
    "add_lshl": lambda a, b, distance: (a + b) << (distance & 31),
    "alignbit": lambda high, low, distance: (high.astype(np.uint64) << 32 | low) >> (distance & 31),
    # Division is a fixed sequence. Its last step divides exactly here, so the others need not.
    "div_fmas": fma,
    "div_fixup": lambda estimate, denominator, numerator: numerator / denominator,
    **dict.fromkeys(["rcp", "rcp_iflag"], lambda a: 1 / a),
    "rsq": lambda a: a.astype(np.float64) ** -0.5,
    "sqrt": np.sqrt,
    "exp": np.exp2,
    "log": np.log2,
    "sin": lambda turns: np.sin(turns.astype(np.float64) * 2 * np.pi),
    "cos": lambda turns: np.cos(turns.astype(np.float64) * 2 * np.pi),
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rndne": np.rint,
}
# opcode: the types of the result and of each operand, and the function
MIXED_TYPES = {
    "v_cvt_f32_i32": ("f32 i32", operator.pos),
    "v_cvt_f32_u32": ("f32 u32", operator.pos),
    "v_cvt_f32_f16": ("f32 f16", operator.pos),
    "v_cvt_f16_f32": ("f16 f32", operator.pos),
    "v_cvt_f32_bf16": ("u32 u32", lambda a: a << 16),
    "v_cvt_f32_ubyte0": ("f32 u32", lambda a: a & 0xFF),
    "v_cvt_i32_f32": ("i32 f32", lambda a: saturate(a, np.int32)),
    "v_cvt_u32_f32": ("u32 f32", lambda a: saturate(a, np.uint32)),
    "v_cvt_pk_bf16_f32": ("u32 f32 f32", lambda a, b: bf16_bits(a) | bf16_bits(b) << 16),
    "v_cvt_pk_f16_f32": ("u32 f32 f32", lambda a, b: f16_bits(a) | f16_bits(b) << 16),
    "v_pack_b32_f16": ("u32 f16 f16", lambda a, b: f16_bits(a) | f16_bits(b) << 16),
    "v_ldexp_f32": ("f32 f32 i32", np.ldexp),
    "v_mul_u32_u24": ("u32 u32 u32", lambda a, b: _unsigned24(a) * _unsigned24(b)),
    "v_mul_hi_u32_u24": ("u32 u32 u32", lambda a, b: _unsigned24(a) * _unsigned24(b) >> 32),
    "v_mad_u32_u24": ("u32 u32 u32 u32", lambda a, b, c: _unsigned24(a) * _unsigned24(b) + c),
    "v_mul_i32_i24": ("i32 u32 u32", lambda a, b: _signed24(a) * _signed24(b)),
    "v_mul_hi_i32_i24": ("i32 u32 u32", lambda a, b: _signed24(a) * _signed24(b) >> 32),
    "v_mad_i32_i24": ("i32 u32 u32 i32", lambda a, b, c: _signed24(a) * _signed24(b) + c),
}
# With a NaN, "not less" is not "greater or equal".
COMPARISONS = {
    "eq": operator.eq,
    **dict.fromkeys(["ne", "neq"], operator.ne),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "lg": lambda a, b: (a < b) | (a > b),
    "nlg": lambda a, b: ~((a < b) | (a > b)),
    "nlt": lambda a, b: ~(a < b),
    "nle": lambda a, b: ~(a <= b),
    "ngt": lambda a, b: ~(a > b),
    "nge": lambda a, b: ~(a >= b),
    "o": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
}
