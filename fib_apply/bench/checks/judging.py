"""Whether an output is close enough: by its dtype, or by the tolerances that the user gave."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fib_apply.bench.config import BenchmarkConfig
from fib_apply.ops import closeness


@dataclass
class Errors:
    absolute: float = 0.0
    relative: float = 0.0

    def include(self, got: torch.Tensor, expected: torch.Tensor) -> None:
        error = torch.where(got == expected, 0, (got.float() - expected.float()).abs())
        largest = torch.stack([error.max(), (error / (expected.float().abs() + 1e-8)).max()])
        absolute, relative = largest.nan_to_num(math.inf, math.inf).tolist()
        self.absolute, self.relative = max(self.absolute, absolute), max(self.relative, relative)


class Mismatch(Exception):
    pass


class Judge:
    """Holds one solution, on one workload, to the default rule and the user's tolerances."""

    def __init__(self, config: BenchmarkConfig | None = None) -> None:
        self.config = config or BenchmarkConfig()
        self.errors = Errors()  # against the reference, at the usual magnitude, unless it fails
        self.loosened = False
        self.matches_reference = True
        self.remarks: set[str] = set()

    def rule(
        self,
        got: Mapping[str, Tensor],
        expected: Mapping[str, Tensor],
        wrong: Mapping[str, Tensor],
        baseline: str,
        share: float = 1.0,
        magnitude: float = 1.0,
        primary: bool = False,
    ) -> None:
        """`wrong` is the default rule's verdict, which asks that a `share` of elements be right.

        A `primary` comparison is the one that flashinfer-bench makes. Only there can the user's
        tolerances be the stricter: elsewhere they may only excuse.
        """
        ratio = self.config.required_matched_ratio or share
        for name, wanted in expected.items():
            if not wanted.numel():
                continue
            ours, theirs = (each.float() for each in (got[name], wanted))
            if primary:
                self.errors.include(ours, theirs)
            beyond = closeness.beyond(ours, theirs, vars(self.config), magnitude)
            missed = wrong[name].view(wanted.shape)
            refused = missed
            if beyond is not None:
                refused = beyond if primary else beyond & missed
            broken = ~(ours.isfinite() & theirs.isfinite()) & (ours != theirs)
            if beyond is None and not (missed | broken).any():
                continue
            count = int((refused | broken).sum())
            if broken.any() or _too_many(count, wanted, ratio):
                self.errors = Errors()
                self.errors.include(ours, theirs)
                most = self.errors.absolute
                kind = "" if math.isfinite(most) else ": a NaN, or an infinity on one side"
                raise Mismatch(
                    f"{count} of {wanted.numel()} elements of {name} differ from {baseline}'s, "
                    f"by up to {most:.3g}{kind}. "
                    + _worst(name, got[name], wanted, refused | broken)
                )
            self.loosened |= _too_many(int(missed.sum()), wanted, share)


def _worst(name: str, got: Tensor, expected: Tensor, refused: Tensor) -> str:
    error = (got.float() - expected.float()).abs().nan_to_num(math.inf, math.inf)
    at = int(error.masked_fill(~refused, -1).argmax())
    index = [at // math.prod(got.shape[n + 1 :]) % size for n, size in enumerate(got.shape)]
    wanted, found = (each[tuple(index)].item() for each in (expected, got))
    return f"{name}{index or ''} should be {wanted:.7g}, and is {found:.7g}"


def _too_many(count: int, tensor: Tensor, share: float) -> bool:
    return tensor.numel() - count < share * tensor.numel()
