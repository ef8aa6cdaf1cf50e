"""What a binary for AMD Instinct uses, read from its assembly, and what is wrong with it."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.backends.compiler import GPUTarget

from fib_apply.hardware import Gpu
from fib_apply.kernels.aot import amd_loops
from fib_apply.kernels.launch import precompile

LANES, SIMDS = 64, 4  # in a wave; in a compute unit
MOST_WAVES = 16  # in a workgroup
WIDEST_LOAD = 16
FEW_SPILLS = 40  # registers. aiter's tuned prefill spills up to 34
LOAD_BYTES = {"byte": 1, "short": 2, "dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}


class Architecture(NamedTuple):
    gpu: Gpu  # a typical one, for which launches are planned
    lds: int  # bytes in a compute unit
    lds_granule: int  # a workgroup's LDS is rounded up to this


ARCHITECTURES = {
    "gfx942": Architecture(Gpu("gfx942", 304, 192, LANES, "MI300X"), 64 << 10, 512),
    "gfx950": Architecture(Gpu("gfx950", 256, 288, LANES, "MI355X"), 160 << 10, 1280),
}


@dataclass(frozen=True)
class Binary:
    name: str
    arch: str
    assembly: str
    waves: int  # in a workgroup
    lds: int  # asked for at launch, so the assembly does not state it
    multiplies_matrices: bool

    @classmethod
    def of(cls, arch: str, compiled: Any) -> "Binary":
        """From Triton's compiled kernel."""
        return cls(
            compiled.name,
            arch,
            compiled.asm["amdgcn"],
            compiled.metadata.num_warps,
            compiled.metadata.shared,
            multiplies_matrices="tt.dot" in compiled.asm["ttir"],
        )

    @property
    def vgprs(self) -> int:
        """Accumulation registers included."""
        return self._stated(".vgpr_count")

    @property
    def sgprs(self) -> int:
        return self._stated(".sgpr_count")

    @property
    def spills(self) -> int:
        return self._stated(".vgpr_spill_count")

    @property
    def occupancy(self) -> float:
        """Waves on each SIMD, when as many whole workgroups are resident as will fit."""
        _, capacity, granule = ARCHITECTURES[self.arch]
        workgroups = self._stated("; Occupancy") * SIMDS // self.waves  # by registers alone
        if self.lds:
            workgroups = min(workgroups, capacity // granule // -(-self.lds // granule))
        return workgroups * self.waves / SIMDS

    @property
    def mfma_shapes(self) -> list[str]:
        return sorted(set(re.findall(r"^\s+v_mfma_\w+?_(\d+x\d+x\d+)", self.assembly, re.M)))

    @property
    def loads(self) -> Counter[int]:
        """How many instructions load each number of bytes for a lane."""
        pattern = r"^\s+(?:global|buffer|flat)_load_(?:lds_)?[us]?(byte|short|dword(?:x\d)?)"
        return Counter(LOAD_BYTES[width] for width in re.findall(pattern, self.assembly, re.M))

    @property
    def main_loop(self) -> amd_loops.Loop | None:
        return amd_loops.main_loop(self.assembly)

    def faults(self, aligned_rows: bool, may_spill: bool = False) -> list[str]:
        """A candidate `may_spill` a few registers, since only a GPU can tell what that costs."""
        found = []
        capacity = ARCHITECTURES[self.arch].lds
        if self.lds > capacity:  # Triton would only say so when it loads the binary on a GPU
            found.append(f"needs {self.lds} bytes of LDS, and {self.arch} has {capacity}")
        if self.waves > MOST_WAVES:  # 32 warps fit on NVIDIA, where each has half the lanes
            found.append(f"has {self.waves} warps, and a workgroup holds {MOST_WAVES}")
        scratch = self._stated(".private_segment_fixed_size")
        if (self.spills or scratch) and not (may_spill and 0 < self.spills <= FEW_SPILLS):
            found.append(f"spills {self.spills} registers, with {scratch} bytes of scratch")
        if self.multiplies_matrices and not self.mfma_shapes:
            found.append("multiplies matrices without MFMA")
        if (loop := self.main_loop) and loop.lane_loops:
            found.append("loops over its lanes inside its main loop")
        if aligned_rows and (width := self._narrow_width()):
            found.append(f"loads aligned rows {width} bytes at a time")
        return found

    def _narrow_width(self) -> int | None:
        # Indices come by the dword, and a short row may leave each lane a single element.
        loads = self.loads
        if loads[1] + 2 * loads[2] >= WIDEST_LOAD:
            return min(loads)
        return None if WIDEST_LOAD in loads else max(loads, default=None)

    def _stated(self, name: str) -> int:
        return int(re.findall(rf"{re.escape(name)}:\s+(\d+)", self.assembly)[0])


def build(arch: str, recipe: precompile.Recipe) -> Binary:
    """For a worker of `precompile.pool` that serves no other architecture.

    Triton 3.6 keeps the fp8 casts of the first architecture that a process compiles for.
    """
    return Binary.of(arch, precompile.compile_for(GPUTarget("hip", arch, LANES), recipe))
