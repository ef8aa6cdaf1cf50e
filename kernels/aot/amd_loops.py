"""Counts what one pass through a binary's main loop executes. Counts are not times."""

import re
from collections import defaultdict
from typing import NamedTuple

# A block's label, and the comments in which LLVM says which loop holds it.
_BLOCK = re.compile(r"^(?:\.L(BB\d+_\d+)|; %bb\.\d+):(.*(?:\n\s+;.*)*)", re.M)
_INSTRUCTION = re.compile(r"^\s+((?:[sv]|ds|global|buffer|flat|scratch)_[^;\n]*)", re.M)


class Loop(NamedTuple):
    instructions: int
    branches: int
    barriers: int
    waits: int
    mfma: int
    # Inner loops that repeat a load for each distinct address among the lanes.
    lane_loops: int


def main_loop(assembly: str) -> Loop | None:
    """The outermost one with the most MFMAs, or else instructions. Inner loops count once.

    Of two with equally many MFMAs, the longer is the one that masks an edge, and runs seldom.
    """
    bodies: dict[str, list[str]] = defaultdict(list)
    outermost: dict[str, str] = {}
    _, *parts = _BLOCK.split(assembly)
    for label, comments, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        inside = re.search(r"in Loop: Header=(BB\d+_\d+)", comments)
        header = label if "Loop Header" in comments else inside and inside[1]
        if parent := re.search(r"Parent Loop (BB\d+_\d+)", comments):
            outermost[label] = parent[1]
        if header:
            # What follows the branch back to the header runs once, as the loop is left.
            passed = re.split(rf"(?<=\.L{header})\n\s+s_branch .*", text)[0]
            bodies[header] += _INSTRUCTION.findall(passed)
    nests: dict[str, list[str]] = defaultdict(list)
    over_lanes: dict[str, int] = defaultdict(int)
    for header, body in bodies.items():
        nests[outermost.get(header, header)] += body
        if header in outermost and _is_over_lanes(body):
            over_lanes[outermost[header]] += 1
    loops = [_counted(body, over_lanes[header]) for header, body in nests.items()]
    return max(loops, key=lambda x: (x.mfma, x.instructions * (-1 if x.mfma else 1)), default=None)


def whole(assembly: str) -> Loop:
    """For a binary without a loop."""
    return _counted(_INSTRUCTION.findall(assembly), 0)


def _counted(body: list[str], lane_loops: int) -> Loop:
    kinds = (("s_cbranch", "s_branch"), "s_barrier", "s_waitcnt", "v_mfma")
    branches, barriers, waits, mfma = (sum(x.startswith(kind) for x in body) for kind in kinds)
    return Loop(len(body), branches, barriers, waits, mfma, lane_loops)


def _is_over_lanes(body: list[str]) -> bool:
    """A buffer load needs one descriptor for a wave, so the compiler takes the lanes' in turn."""
    text = "\n".join(body)
    steps = ("v_readfirstlane", "saveexec", "buffer_", "s_xor_b64 exec, exec", "s_cbranch_execnz")
    return all(step in text for step in steps) and text.count("s_cbranch") == 1
