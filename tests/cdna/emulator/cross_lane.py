"""Instructions that move values between the lanes of a wave."""

import re

import numpy as np

from .errors import Unsupported
from .opcodes import executes
from .wave import LANE, LANES

ROW_START, IN_ROW = LANE & 48, LANE % 16  # DPP sees a wave as four rows of 16 lanes
NOBODY = -1
# For each DPP control, the lane that each lane reads.
DPP_SOURCES = {
    "quad_perm": lambda order: (LANE & 60) + np.array(order)[LANE % 4],
    "row_ror": lambda distance: ROW_START + (IN_ROW - distance) % 16,
    "row_shr": lambda distance: np.where(distance <= IN_ROW, LANE - distance, NOBODY),
    "row_shl": lambda distance: np.where(IN_ROW + distance < 16, LANE + distance, NOBODY),
    "wave_shr": lambda _: np.where(LANE > 0, LANE - 1, NOBODY),
    "wave_shl": lambda _: np.where(LANE < LANES - 1, LANE + 1, NOBODY),
    "row_mirror": lambda _: LANE ^ 15,
    "row_half_mirror": lambda _: LANE ^ 7,
    "row_newbcast": lambda lane: ROW_START + lane,
    "row_bcast": lambda lane: ROW_START - 1 if lane == 15 else np.where(LANE > 31, 31, NOBODY),
}


def dpp(wave, values, modifiers):
    """The first operand of a DPP instruction, and the lanes that write a result."""
    (control,) = modifiers.keys() & DPP_SOURCES
    source = DPP_SOURCES[control](modifiers[control])
    valid = (source != NOBODY) & wave.active[source]
    enabled = modifiers["row_mask"] >> (LANE // 16) & modifiers["bank_mask"] >> (IN_ROW // 4) & 1
    lanes = wave.active & (enabled == 1)
    moved = np.where(valid, values[source], 0).astype(values.dtype)
    return moved, lanes if "bound_ctrl" in modifiers else lanes & valid


@executes("v_readlane_b32")
def read_lane(wave, instruction):
    target, source, lane = instruction.operands
    wave.set_scalar(target, int(wave.vector(source)[wave.scalar(lane) % LANES]))


@executes("v_readfirstlane_b32")
def read_first_lane(wave, instruction):
    target, source = instruction.operands
    wave.set_scalar(target, int(wave.vector(source)[wave.active.argmax()]))


@executes("v_writelane_b32")
def write_lane(wave, instruction):
    target, source, lane = instruction.operands
    wave.set_vector(target, wave.vector(source), wave.scalar(lane) % LANES == LANE)


@executes(r"v_(?:permlane(16|32)_)?swap_b32")
def swap(wave, instruction, distance):
    """The first register's upper groups of lanes change places with the second's lower ones."""
    distance = int(distance or 0)
    first, second = instruction.operands
    from_first, from_second = (wave.vector(x)[LANE ^ distance] for x in (first, second))
    wave.set_vector(first, from_second, wave.active & (LANE & distance == distance))
    wave.set_vector(second, from_first, wave.active & (LANE & distance == 0))


@executes("ds_bpermute_b32")
def gather(wave, instruction):
    target, address, data = instruction.operands
    source = (wave.vector(address) + instruction.modifiers.get("offset", 0)) // 4 % LANES
    wave.set_vector(target, np.where(wave.active, wave.vector(data), 0)[source])


@executes("ds_permute_b32")
def scatter(wave, instruction):
    target, address, data = instruction.operands
    receiver = (wave.vector(address) + instruction.modifiers.get("offset", 0)) // 4 % LANES
    received = np.zeros(LANES, np.uint32)
    received[receiver[wave.active]] = wave.vector(data)[wave.active]  # the highest sender wins
    wave.set_vector(target, received)


@executes("ds_swizzle_b32")
def swizzle(wave, instruction):
    target, data = instruction.operands
    pattern = re.fullmatch(r"swizzle\((SWAP|REVERSE),(\d+)\)", str(instruction.modifiers["offset"]))
    if not pattern:
        raise Unsupported("swizzle")
    source = LANE ^ (int(pattern[2]) - (pattern[1] == "REVERSE"))
    wave.set_vector(target, np.where(wave.active, wave.vector(data), 0)[source])
