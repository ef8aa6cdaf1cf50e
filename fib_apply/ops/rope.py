"""Rotary position embedding of queries and keys, with angles from a cache or computed."""

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from fib_apply.ops.base import Op, axes_of, tensor_of
from fib_apply.ops.edges import Edge, Values, of_rows
from fib_apply.ops.rows import RowOp
from fib_apply.ops.sizes import Case
from fib_apply.ops.traffic import Traffic

# Of test problems. A computed angle's error grows with its position, so most tokens stay near,
# where the check is tight, and only the last one is far.
CACHED_POSITIONS, NEAR, FAR, MOST_REQUESTS = 4096, 2048, 128 << 10, 64
FLOAT32_UNIT = 2**-23
# Of one side, in radians: for each position, and in all. Usual constants stay below these. A tiny
# scale or theta would otherwise excuse any angle.
MOST_DRIFT, MOST_ANGLE_ERROR = 16 * FLOAT32_UNIT, 0.25


def rotated(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleave: bool
) -> torch.Tensor:
    pairs = cos.shape[-1]
    first = slice(0, 2 * pairs, 2) if interleave else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleave else slice(pairs, 2 * pairs)
    a, b, cos, sin = x[..., first].float(), x[..., second].float(), cos[:, None], sin[:, None]
    out = x.clone()
    out[..., first], out[..., second] = a * cos - b * sin, b * cos + a * sin
    return out


def rope_from_cache(
    q: torch.Tensor,
    k: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    positions: torch.Tensor,
    interleave: bool,
) -> "tuple[torch.Tensor, torch.Tensor]":
    cos, sin = cos_sin_cache[positions].chunk(2, -1)
    return rotated(q, cos, sin, interleave), rotated(k, cos, sin, interleave)


def rope_at_positions(
    q: torch.Tensor,
    k: torch.Tensor,
    positions: torch.Tensor,
    rotary_dim: int,
    interleave: bool,
    rope_scale: float,
    rope_theta: float,
    low_freq_factor: float = 1.0,
    high_freq_factor: float = 4.0,
    old_context_len: "float | None" = None,
) -> "tuple[torch.Tensor, torch.Tensor]":
    frequencies = rope_theta ** -(torch.arange(0, rotary_dim, 2).double() / rotary_dim)
    unscaled = torch.zeros_like(frequencies)
    if old_context_len is not None:  # Llama 3.1 scales only what turned slowly in its old context
        turns = frequencies * old_context_len / (2 * math.pi)
        unscaled = ((turns - low_freq_factor) / (high_freq_factor - low_freq_factor)).clamp(0, 1)
    frequencies = frequencies * (unscaled + (1 - unscaled) / rope_scale)
    angles = torch.outer(positions.double(), frequencies.to(q.device))
    cos, sin = angles.cos().float(), angles.sin().float()
    return rotated(q, cos, sin, interleave), rotated(k, cos, sin, interleave)


def rope_from_offsets(
    q: torch.Tensor,
    k: torch.Tensor,
    indptr: torch.Tensor,
    offsets: torch.Tensor,
    **constants: "Any",
) -> "tuple[torch.Tensor, torch.Tensor]":
    shifts = (offsets - indptr[:-1]).repeat_interleave(indptr.diff())
    return rope_at_positions(q, k, shifts + torch.arange(len(q), device=q.device), **constants)


@dataclass(frozen=True)
class Rope(RowOp):
    op_type = "rope"
    magnitudes = (1.0, 1e-3)
    overwrites = ("q", "k")
    foreseeable = False  # in place, it is another binary

    num_qo_heads: int
    num_kv_heads: int
    head_dim: int
    rotary_dim: int
    interleave: bool  # pairs are neighbours, as in GPT-J, and not halves, as in NeoX

    @property
    def row_elements(self) -> int:
        return (self.num_qo_heads + self.num_kv_heads) * self.head_dim

    def edges(self, case: Case) -> Sequence[Edge]:
        def ends(values: Values) -> None:
            positions = values["positions" if "positions" in values else "offsets"]
            positions[::2] = 0
            if "cos_sin_cache" in values:
                positions[1::4] = CACHED_POSITIONS - 1

        return [*of_rows(case, "q", "k"), Edge("with first and repeated positions", case, ends)]

    def tolerance(self, name: str, expected: Tensor) -> Tensor:
        # An element's two products may cancel, so its error goes with the radius of its pair.
        shape, axis = ((-1, 2), -1) if self.interleave else ((2, -1), -2)
        pairs = torch.unflatten(expected[..., : self.rotary_dim], -1, shape)
        error = pairs.norm(dim=axis) * self._turn_error(len(expected)).to(expected)
        tolerance = super().tolerance(name, expected)
        tolerance[..., : self.rotary_dim] += torch.stack([error, error], axis).flatten(-2)
        return tolerance

    def _turn_error(self, tokens: int) -> Tensor:
        """Relative to a pair's radius, broadcast to [tokens, heads, pairs]."""
        return torch.tensor(4 * FLOAT32_UNIT)

    @staticmethod
    def bytes_moved(traffic: Traffic) -> float | None:
        """In place, only the rotated part of a head moves. All tokens may share one position."""
        rotated = traffic.sizes["rotary_dim"]
        return traffic.total(head_dim=rotated, head_size=rotated, max_seq_len=1)

    def _name(self) -> str:
        return (
            f"{self.kind}_h{self.num_qo_heads}_kv{self.num_kv_heads}_d{self.head_dim}"
            + (f"_rd{self.rotary_dim}" if self.rotary_dim != self.head_dim else "")
            + ("_interleaved" if self.interleave else "")
        )

    def _definition(self) -> dict[str, Any]:
        q = tensor_of(self.dtype, "num_tokens", "num_qo_heads", "head_dim")
        k = tensor_of(self.dtype, "num_tokens", "num_kv_heads", "head_dim")
        sizes = ("num_qo_heads", "num_kv_heads", "head_dim", "rotary_dim")
        return {
            "description": (
                f"flashinfer's apply_{self.kind}. It turns the first rotary_dim elements of each "
                f"head, pairing {'neighbours' if self.interleave else 'their two halves'}."
            ),
            "tags": [f"fi_api:flashinfer.rope.apply_{self.kind}"],
            "axes": axes_of(*self.axes(Case(1)), **{name: getattr(self, name) for name in sizes}),
            "inputs": {"q": q, "k": k, **self._angle_inputs()},
            "outputs": {"q_out": q, "k_out": k},
        }

    @abstractmethod
    def _angle_inputs(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class CachedRope(Rope):
    kind = "rope_with_cos_sin_cache"
    helpers = (rotated,)

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [
            (cls("bfloat16", 32, 8, 128, 128, False), Case(2)),
            (cls("float16", 7, 1, 128, 96, True), Case(3)),
        ]

    def axes(self, case: Case) -> dict[str, int]:
        return {"num_tokens": case.rows, "max_seq_len": CACHED_POSITIONS}

    def index_tensors(self, case: Case) -> dict[str, Tensor]:
        return {"positions": torch.randint(CACHED_POSITIONS, (case.rows,), dtype=torch.int32)}

    def inputs(self, case: Case, device: torch.device, magnitude: float = 1.0) -> dict[str, Any]:
        angles = torch.rand(CACHED_POSITIONS, self.rotary_dim // 2, device=device) * 2 * math.pi
        cache = torch.cat([angles.cos(), angles.sin()], 1)
        scales = {"q": magnitude, "k": magnitude}
        return self._normal_inputs(case, device, scales, cos_sin_cache=cache)

    def _angle_inputs(self) -> dict[str, Any]:
        cache = tensor_of("float32", "max_seq_len", "rotary_dim")
        return {"cos_sin_cache": cache, "positions": tensor_of("int32", "num_tokens")}

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return rope_from_cache, {"interleave": self.interleave}


@dataclass(frozen=True)
class ComputedRope(Rope):
    kind = "rope_pos_ids"
    helpers: ClassVar[tuple[Callable[..., Any], ...]] = (rotated,)

    rope_scale: float
    rope_theta: float

    @property
    def options(self) -> dict[str, Any]:
        """The constants that flashinfer takes as arguments, by its names for them."""
        shown = ("dtype", "num_qo_heads", "num_kv_heads", "head_dim")  # by the tensors
        return {name: x for name, x in dataclasses.asdict(self).items() if name not in shown}

    @property
    def ramp(self) -> tuple[float, float]:
        """The share of a frequency that is not scaled is this line in it, held between 0 and 1."""
        return 0.0, 0.0

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [(cls("float16", 5, 2, 256, 64, False, 2.0, 1e4), Case(2))]

    def index_tensors(self, case: Case) -> dict[str, Tensor]:
        return {"positions": self._positions(case.rows, NEAR + case.rows)}

    def inputs(self, case: Case, device: torch.device, magnitude: float = 1.0) -> dict[str, Any]:
        return self._normal_inputs(case, device, {"q": magnitude, "k": magnitude})

    def disagrees(self, name: str, got: Tensor, expected: Tensor) -> bool:
        # Any token may be a far one, so all go where `inputs` has that: last.
        got, expected = (torch.stack([torch.zeros_like(x), x]) for x in (got, expected))
        return super().disagrees(name, got, expected)

    def drift(self) -> Tensor:
        """For each pair, the most that float32 fast maths gets its angle wrong, per position."""
        frequencies = self.rope_theta ** -(torch.arange(0, self.rotary_dim, 2) / self.rotary_dim)
        # In float32 units: `__powf` is exp2(y * log2(x)), with 4.5 on the exponent and 2.5 on the
        # result. Scaling adds 2, the position 0.5, and the range reduction of `__sincosf` 1.5.
        error = frequencies * (6.5 + 4.5 * frequencies.log().abs()) * FLOAT32_UNIT
        slope, intercept = self.ramp
        on_ramp = (frequencies * slope + intercept <= 1) & (slope > 0)
        gain: Tensor = max(1, 1 / self.rope_scale) * (1 + on_ramp * (1 - intercept))
        return gain * error

    def _positions(self, count: int, near: int) -> Tensor:
        positions = torch.randint(near, (count,), dtype=torch.int32)
        positions[-1] += FAR if count > 1 else 0
        return positions

    def _turn_error(self, tokens: int) -> Tensor:
        reach = torch.full((tokens, 1, 1), NEAR + tokens)
        reach[-1] += FAR if tokens > 1 else 0
        # Either side may drift. The sine instruction itself is good to 2**-20.
        drift = (reach * self.drift().clamp(max=MOST_DRIFT)).clamp(max=MOST_ANGLE_ERROR)
        return 2 * (drift + 2**-20) + super()._turn_error(tokens)

    def _name(self) -> str:
        scale = f"_scale{self.rope_scale!r}" if self.rope_scale != 1 else ""
        return f"{super()._name()}_theta{self.rope_theta!r}{scale}"

    def _angle_inputs(self) -> dict[str, Any]:
        return {"positions": tensor_of("int32", "num_tokens")}

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return rope_at_positions, self.options


@dataclass(frozen=True)
class RaggedRope(ComputedRope):
    """A request's tokens are consecutive, and their positions count on from its offset."""

    kind = "rope"
    helpers = (rotated, rope_at_positions)

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [(cls("bfloat16", 2, 1, 64, 64, True, 1.0, 1e6), Case(5))]

    def axes(self, case: Case) -> dict[str, int]:
        requests = min(case.rows, MOST_REQUESTS)
        return {"num_tokens": case.rows, "batch_size": requests, "len_indptr": requests + 1}

    def index_tensors(self, case: Case) -> dict[str, Tensor]:
        requests = min(case.rows, MOST_REQUESTS)
        indptr = torch.randint(case.rows, (requests + 1,), dtype=torch.int32).sort().values
        indptr[0], indptr[-2], indptr[-1] = 0, case.rows - 1, case.rows  # one far token
        return {"indptr": indptr, "offsets": self._positions(requests, NEAR)}

    def _angle_inputs(self) -> dict[str, Any]:
        return {
            "indptr": tensor_of("int32", "len_indptr"),
            "offsets": tensor_of("int32", "batch_size"),
        }

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return rope_from_offsets, self.options


@dataclass(frozen=True)
class Llama31Rope(ComputedRope):
    kind = "llama31_rope_pos_ids"

    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    old_context_len: float = 8192.0

    @property
    def ramp(self) -> tuple[float, float]:
        span = self.high_freq_factor - self.low_freq_factor
        return self.old_context_len / (2 * math.pi * span), -self.low_freq_factor / span

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [(cls("bfloat16", 4, 1, 128, 128, False, 8.0, 5e5), Case(3))]

    def _name(self) -> str:
        ramp = (self.low_freq_factor, self.high_freq_factor, self.old_context_len)
        suffix = "" if ramp == (1, 4, 8192) else "_low{!r}_high{!r}_context{!r}".format(*ramp)
        return super()._name() + suffix


@dataclass(frozen=True)
class Llama31RaggedRope(Llama31Rope, RaggedRope):
    kind = "llama31_rope"


OPS = (CachedRope, ComputedRope, RaggedRope, Llama31Rope, Llama31RaggedRope)
