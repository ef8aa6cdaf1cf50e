"""What is built and checked for a GPU that is not at hand: a kernel, a problem, a configuration."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fib_apply.hardware import ALIGNMENT, Gpu
from fib_apply.kernels.launch import catalog
from fib_apply.kernels.launch.launcher import Config, Launch
from fib_apply.ops import fp8
from fib_apply.ops.base import Op
from fib_apply.ops.sizes import Case

FAR = 2**31  # elements: past both the 2 GiB mark and the reach of a 32-bit index


@dataclass(frozen=True)
class TrialBuild:
    kernel: catalog.Kernel
    op: Op
    case: Case
    config: Config
    number: int  # of the configuration in its search space; 0 is the default
    large: bool  # with storage above 2 GiB, for which AMD builds another binary

    def inputs(self, magnitude: float = 1.0) -> dict[str, Any]:
        return self.op.inputs(self.case, torch.device("cpu"), magnitude)

    def placed(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The same problem, with the storage that this trial is about."""
        if not self.large:
            return inputs
        declared = self.op.definition()["inputs"]
        caches = [name for name, spec in declared.items() if "num_pages" in (spec["shape"] or ())]
        if not caches:
            return {
                name: _after(FAR, x.flatten())[FAR:].view_as(x) if _holds_rows(x) else x
                for name, x in inputs.items()
            }
        unused = -(-FAR // max(inputs[name][0].numel() for name in caches))
        moved = {name: _after(unused, inputs[name]) for name in caches}
        return inputs | moved | {"kv_indices": inputs["kv_indices"] + unused}

    def launches(
        self, gpu: Gpu, inputs: dict[str, Any]
    ) -> tuple[list[Launch], tuple[torch.Tensor, ...]]:
        """The launches that solve `inputs`, and the outputs that they will write."""
        steps, outputs = self.kernel.module.from_inputs(self.op, self.config, gpu, inputs)
        return steps, outputs


def trials(arch: str, everything: bool = False) -> list[TrialBuild]:
    """Each kernel on each sample of its ops, in `sample`'s configurations or in all of them."""
    found = []
    for kernel in catalog.kernels().values():
        space = kernel.space(arch)
        problems = [p for kind in kernel.module.OPS for p in kind.samples() if kernel.serves(p[0])]
        problems = [(fp8.native(op, arch), case) for op, case in problems]
        for turn, number in enumerate(range(len(space)) if everything else sample(space)):
            for index, (op, case) in enumerate(problems):
                # Past the default, small and large storage take turns, which halves the work.
                both = everything or number == 0 or len(problems) == 1
                sizes = (False, True) if both else ((turn + index) % 2 == 1,)
                found += [
                    TrialBuild(kernel, op, case, space[number], number, large) for large in sizes
                ]
    return found


def sample(space: Sequence[Config]) -> list[int]:
    """The default, and few enough others that each option is seen with each of its values."""
    options = {option for config in space for option in config}
    values = [{(option, config.get(option)) for option in options} for config in space]
    chosen, unseen = [0], set().union(*values) - values[0]
    while unseen:
        chosen.append(max(range(len(space)), key=lambda number: len(values[number] & unseen)))
        unseen -= values[chosen[-1]]
    return sorted(chosen)


def has_aligned_rows(inputs: dict[str, Any]) -> bool:
    if "packed_mask" in inputs:  # whose bytes would be taken for a row's
        return False
    rows = [value for value in inputs.values() if _holds_rows(value)]
    return all(tensor.shape[-1] * tensor.itemsize % ALIGNMENT == 0 for tensor in rows)


def _holds_rows(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim > 1


def _after(unused: int, rows: torch.Tensor) -> torch.Tensor:
    """`rows`, behind others that are never touched, and so take no memory."""
    tensor = rows.new_empty(unused + len(rows), *rows.shape[1:])
    tensor[unused:] = rows
    return tensor
