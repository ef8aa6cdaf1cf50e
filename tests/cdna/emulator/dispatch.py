"""Runs a launch: lays out its arguments, then steps each workgroup's waves between barriers."""

import itertools
import re
import struct

import numpy as np
import torch

from fib_apply.kernels.aot.amd_report import ARCHITECTURES

from .assembly import VCC, Operand, parse
from .errors import Fault, Unsupported
from .memory import Memory
from .opcodes import execute
from .wave import LANE, LANES, Wave

PACKET_ADDRESS, ARGUMENTS_ADDRESS = 1 << 12, 1 << 16  # below any tensor
MOST_STEPS = 1_000_000
BRANCHES = {
    "s_branch": lambda wave: True,
    "s_cbranch_scc0": lambda wave: not wave.scc,
    "s_cbranch_scc1": lambda wave: wave.scc,
    "s_cbranch_vccz": lambda wave: wave.scalar(VCC) == 0,
    "s_cbranch_vccnz": lambda wave: wave.scalar(VCC) != 0,
    "s_cbranch_execz": lambda wave: not wave.active.any(),
    "s_cbranch_execnz": lambda wave: wave.active.any(),
}


def run(binary, grid, arguments):
    """Execute an `amd_report.Binary`. `arguments` are its CPU tensors and scalars, in order."""
    if binary.lds > ARCHITECTURES[binary.arch].lds:
        raise Fault(f"{binary.lds} bytes of LDS do not fit {binary.arch}")
    program = parse(binary.assembly)
    directives = re.findall(r"\.amdhsa_(\w+) (\d+)\n", binary.assembly)
    settings = {name: int(value) for name, value in directives}
    regions = [_storage(value) for value in arguments if isinstance(value, torch.Tensor)]
    regions.append((ARGUMENTS_ADDRESS, _argument_block(binary, settings, grid, arguments)))
    regions.append((PACKET_ADDRESS, _dispatch_packet(binary, grid)))
    memory = Memory("global", regions)
    with np.errstate(all="ignore"):
        for z, y, x in itertools.product(*map(range, reversed(grid))):
            lds = Memory.uninitialised("LDS", binary.lds + settings["group_segment_fixed_size"])
            running = []
            for number in range(binary.waves):
                wave = Wave(binary.arch, memory, lds, settings["private_segment_fixed_size"])
                _initialise(wave, number, (x, y, z), settings)
                running.append(_steps(wave, program))
            while running:
                running = [steps for steps in running if next(steps, False)]


def _steps(wave, program):
    """Execute one wave, yielding at each barrier."""
    position = 0
    for _ in range(MOST_STEPS):
        instruction = program.instructions[position]
        position += 1
        if instruction.opcode == "s_endpgm":
            return
        if instruction.opcode == "s_barrier":
            yield True
        elif instruction.opcode in BRANCHES:
            if BRANCHES[instruction.opcode](wave):
                position = program.labels[instruction.operands[0].value]
        else:
            try:
                execute(wave, instruction)
            except (Fault, Unsupported) as error:
                raise type(error)(f"{error}: {instruction.text}") from None
    raise Fault("a wave did not finish")


def _initialise(wave, number, workgroup, settings):
    """Set what the hardware sets. A kernel's prologue loads any preloaded arguments itself."""
    offered = {
        "dispatch_ptr": PACKET_ADDRESS,
        "queue_ptr": 0,
        "kernarg_segment_ptr": ARGUMENTS_ADDRESS,
    }
    pointers = [address for name, address in offered.items() if settings[f"user_sgpr_{name}"]]
    for n, address in enumerate(pointers):
        wave.set_scalar(Operand("sgpr", 2 * n, 2), address)
    axes = zip("xyz", workgroup, strict=True)
    ids = [index for axis, index in axes if settings[f"system_sgpr_workgroup_id_{axis}"]]
    for n, index in enumerate(ids):
        wave.sgprs[settings["user_sgpr_count"] + n] = index
    wave.vgprs[0] = LANE + LANES * number


def _storage(tensor):
    storage = tensor.untyped_storage()
    return storage.data_ptr(), torch.empty(0, dtype=torch.uint8).set_(storage).numpy()


def _argument_block(binary, settings, grid, arguments):
    hidden = {}
    for axis, count, size in zip("xyz", grid, (LANES * binary.waves, 1, 1), strict=True):
        hidden |= {f"hidden_block_count_{axis}": count, f"hidden_group_size_{axis}": size}
    block = bytearray(settings["kernarg_size"] + 64)  # a wide scalar load may run past the end
    slots = re.findall(
        r"\.offset:\s+(\d+)\s+\.size:\s+(\d+)\s+\.value_kind:\s+(\w+)", binary.assembly
    )
    given = (each for each in arguments if each is not None)  # which is a constant
    for offset, size, kind in slots:
        # Triton appends pointers to scratch space, which are null when it needs none.
        value = hidden.get(kind, 0) if kind.startswith("hidden") else next(given, 0)
        block[int(offset) : int(offset) + int(size)] = _encode(value, int(size))
    return np.frombuffer(block, np.uint8)


def _encode(value, size):
    if isinstance(value, float):
        return struct.pack({4: "f", 8: "d"}[size], value)
    number = value.data_ptr() if isinstance(value, torch.Tensor) else value
    return number.to_bytes(size, "little", signed=True)


def _dispatch_packet(binary, grid):
    """HSA's packet, as far as kernels read it: the sizes of a workgroup and of the grid."""
    threads = LANES * binary.waves
    packet = struct.pack("<6H3I40x", 0, 3, threads, 1, 1, 0, grid[0] * threads, *grid[1:])
    return np.frombuffer(packet, np.uint8)
