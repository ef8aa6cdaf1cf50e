"""Scalar instructions: one value for the whole wave, and the condition code SCC."""

import operator

from .assembly import EXEC
from .errors import Unsupported
from .formats import MASK32, ones, reverse_bits, signed
from .opcodes import executes, one_of

TYPE = r"([biu](?:32|64))"
COMPARISONS = {
    "eq": operator.eq,
    "lg": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}
# These set SCC if their result is not zero.
BITWISE = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    "abs": abs,
    "bcnt1_i32": int.bit_count,
}
# These leave SCC alone.
PLAIN = {
    "mov": lambda a: a,
    "mul": operator.mul,
    "mul_hi": lambda a, b: a * b >> 32,
    "ff1_i32": lambda a: (a & -a).bit_length() - 1,
    "pack_ll_b32": lambda a, b: a & 0xFFFF | b << 16,
    "pack_lh_b32": lambda a, b: a & 0xFFFF | b & 0xFFFF0000,
    "pack_hh_b32": lambda a, b: a >> 16 | b & 0xFFFF0000,
}


def _bits(kind):
    return max(int(kind[1:]), 32)


def _read(wave, operands, kind):
    values = [wave.scalar(operand, _bits(kind)) for operand in operands]
    return [signed(value, _bits(kind)) for value in values] if kind[0] == "i" else values


def _write_noting_nonzero(wave, target, result):
    wave.scc = result & ones(32 * target.count) != 0
    wave.set_scalar(target, result)


def _write_noting_overflow(wave, target, result, kind):
    wave.scc = result != (signed(result) if kind[0] == "i" else result & MASK32)
    wave.set_scalar(target, result)


@executes(r"s_load_dword(?:x\d+)?")
def load(wave, instruction):
    target, base, offset = instruction.operands
    address = wave.scalar(base) + wave.scalar(offset) + instruction.modifiers.get("offset", 0)
    data = wave.memory.load_uniform(address & ~3, 4 * target.count)
    wave.set_scalar(target, int.from_bytes(data, "little"))


@executes("s_setreg_imm32_b32")
def set_mode(wave, instruction):
    register, value = instruction.operands
    rounds_to_nearest = (register.value, value.value) == ("hwreg(HW_REG_MODE, 2, 2)", 0)
    if register.value == "hwreg(HW_REG_MODE, 23, 1)":
        wave.saturates_fp8 = bool(value.value)
    elif not rounds_to_nearest:  # the only rounding that is modelled
        raise Unsupported("hardware register")


@executes(rf"s_{one_of(PLAIN)}_([biu](?:16|32|64))")
def plain(wave, instruction, name, kind):
    target, *sources = instruction.operands
    wave.set_scalar(target, PLAIN[name](*_read(wave, sources, kind)))


@executes(rf"s_{one_of(BITWISE)}_{TYPE}")
def bitwise(wave, instruction, name, kind):
    target, *sources = instruction.operands
    _write_noting_nonzero(wave, target, BITWISE[name](*_read(wave, sources, kind)))


@executes(rf"s_{one_of(BITWISE)}_saveexec_b64")
def save_and_change_exec(wave, instruction, name):
    target, source = instruction.operands
    before = wave.scalar(EXEC)
    _write_noting_nonzero(wave, EXEC, BITWISE[name](wave.scalar(source, 64), before))
    wave.set_scalar(target, before)


@executes(rf"s_(lshl|lshr|ashr)_{TYPE}")
def shift(wave, instruction, name, kind):
    target, *sources = instruction.operands
    value, distance = _read(wave, sources, kind)
    distance %= _bits(kind)
    _write_noting_nonzero(wave, target, value << distance if name == "lshl" else value >> distance)


@executes(rf"s_bfe_{TYPE}")
def extract_field(wave, instruction, kind):
    target, *sources = instruction.operands
    value, where = _read(wave, sources, kind)
    width = where >> 16 & 127
    field = value >> where % _bits(kind) & ones(width)
    _write_noting_nonzero(wave, target, signed(field, width) if kind[0] == "i" and width else field)


@executes(r"s_(add|sub)([cb]?)_([iu]32)")
def add_or_subtract(wave, instruction, name, with_carry, kind):
    target, *sources = instruction.operands
    left, right = _read(wave, sources, kind)
    right += wave.scc if with_carry else 0
    _write_noting_overflow(wave, target, left + right if name == "add" else left - right, kind)


@executes(r"s_lshl(\d)_add_u32")
def shift_and_add(wave, instruction, distance):
    target, *sources = instruction.operands
    left, right = _read(wave, sources, "u32")
    _write_noting_overflow(wave, target, (left << int(distance)) + right, "u32")


@executes(r"s_(mov|add|mul)k_i32")
def with_short_constant(wave, instruction, name):
    target, constant = instruction.operands
    old, value = signed(wave.scalar(target)), signed(constant.value, 16)
    if name == "add":
        _write_noting_overflow(wave, target, old + value, "i32")
    else:
        wave.set_scalar(target, value if name == "mov" else old * value)


@executes(r"s_(min|max)_([iu]32)")
def extreme(wave, instruction, name, kind):
    target, *sources = instruction.operands
    left, right = _read(wave, sources, kind)
    wave.scc = left < right if name == "min" else left > right
    wave.set_scalar(target, left if wave.scc else right)


@executes(rf"s_cselect_{TYPE}")
def select(wave, instruction, kind):
    target, if_set, if_clear = instruction.operands
    wave.set_scalar(target, wave.scalar(if_set if wave.scc else if_clear, _bits(kind)))


@executes(r"s_sext_i32_i(8|16)")
def sign_extend(wave, instruction, bits):
    target, source = instruction.operands
    wave.set_scalar(target, signed(wave.scalar(source), int(bits)))


@executes("s_brev_b32")
def reverse(wave, instruction):
    target, source = instruction.operands
    wave.set_scalar(target, reverse_bits(wave.scalar(source)))


@executes(rf"s_bitset([01])_{TYPE}")
def set_bit(wave, instruction, bit, kind):
    value, position = _read(wave, instruction.operands, kind)
    mask = 1 << position % _bits(kind)
    wave.set_scalar(instruction.operands[0], value | mask if bit == "1" else value & ~mask)


@executes(rf"s_bitcmp([01])_{TYPE}")
def compare_bit(wave, instruction, bit, kind):
    value, position = _read(wave, instruction.operands, kind)
    wave.scc = value >> position % _bits(kind) & 1 == int(bit)


@executes(rf"s_cmp(k?)_{one_of(COMPARISONS)}_{TYPE}")
def compare(wave, instruction, short_constant, name, kind):
    left, right = _read(wave, instruction.operands, kind)
    if short_constant and kind[0] == "i":
        right = signed(right, 16)
    wave.scc = COMPARISONS[name](left, right)
