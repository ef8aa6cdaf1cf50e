"""Token draws, and the filters that come before them. An op is one of flashinfer's functions."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fib_apply.ops import sampling_edges
from fib_apply.ops.base import SMALL_ROWS, Op, axes_of, tensor_of
from fib_apply.ops.edges import Edge, padding
from fib_apply.ops.sizes import Case, Size, rungs_around
from fib_apply.ops.traffic import Traffic

USUAL = {"top_k": 50, "top_p": 0.9, "min_p": 0.05, "temperature": 0.7}
PEAKED, FLAT = 5.0, 1.0  # standard deviations of logits
SMALL_K = 64  # up to here, our time hardly depends on k or on the values
MOST_ELEMENTS = 1 << 26
SUFFIXES = {"float32": "", "bfloat16": "_bf16", "float16": "_fp16"}
# How top-p follows top-k. The last keeps the first of the tokens that tie for the k-th place.
JOINT, TOP_K_FIRST, EXACT_K = "joint", "top_k_first", "exact_k"
# From flashinfer 0.6 on: the result keeps the input's dtype; top-p is a share of the row's sum.
SAME_DTYPE, OF_SUM = "same_dtype", "of_sum"


def ranked(rule: str, scores: torch.Tensor, top_k: "torch.Tensor | int") -> list[torch.Tensor]:
    """The scores with -inf for NaN, and each row's places among the top k that are left for them.

    From flashinfer 0.6 on, a filter gives a place to each NaN that has no sign.
    """
    k = torch.as_tensor(top_k, device=scores.device).double().view(-1, 1)
    k = k.clamp(min=1).where((k >= 0) & (k < scores.shape[1]), math.inf)
    nans = (scores.isnan() & ~scores.signbit()).sum(-1, keepdim=True)
    return [scores.masked_fill(scores.isnan(), -math.inf), k - nans * (rule == "same_dtype")]


def filtered(
    rule: str,
    probs: "torch.Tensor | None" = None,
    logits: "torch.Tensor | None" = None,
    top_k: "torch.Tensor | int" = -1,
    top_p: "torch.Tensor | float" = 1.0,
    min_p: "torch.Tensor | float" = 0.0,
) -> torch.Tensor:
    """A token stays if the count and the mass of strictly likelier ones are below k and p."""
    scores = logits if probs is None else probs
    assert scores is not None
    scores, k = ranked(rule, scores, top_k)
    weights = scores.double().softmax(-1) if probs is None else scores.double().clamp(min=0)
    p, least = (torch.as_tensor(x).to(weights).view(-1, 1) for x in (top_p, min_p))
    p = p.float().where(p < 1, math.inf)
    if (k.isfinite() | p.isfinite()).any():
        ordered, tokens = (-scores.float()).sort(stable=True)
        likelier = torch.searchsorted(ordered, ordered)
        places = torch.arange(scores.shape[1], device=scores.device)
        kept = weights.gather(1, tokens).where((places if rule == "exact_k" else likelier) < k, 0)
        if rule in ("top_k_first", "exact_k", "of_sum"):
            p = p * kept.sum(-1, keepdim=True)
        kept = kept.where((likelier == 0) | ((kept.cumsum(-1) - kept).gather(1, likelier) < p), 0)
        weights = torch.empty_like(kept).scatter_(1, tokens, kept)
    floor = least.float().clamp(max=1) * weights.amax(-1, keepdim=True).float()
    weights = weights.masked_fill(weights < floor, 0)
    mass = weights.sum(-1, keepdim=True).float()
    shares = weights / mass.where(mass > 1e-8, 1 if rule == "of_sum" else 1e-8)
    return shares.to(scores.dtype if rule == "same_dtype" else torch.float32)


def drawn(rule: str, seed: "int | None", offset: int, **given: "torch.Tensor") -> torch.Tensor:
    """Each token's chance or, given a seed, a draw. Any draw with these chances is right.

    A row that is no distribution has one token, which is flashinfer's.
    """
    x, by_logits = given.get("probs", given.get("logits")), "logits" in given
    assert x is not None
    scores = ranked(rule, x.float(), -1)[0]
    top, tokens = scores.amax(-1, keepdim=True), torch.arange(x.shape[1], device=x.device)
    empty = top <= (-math.inf if by_logits else 0)
    odd = empty | (top if by_logits else scores.clamp(min=0).sum(-1, keepdim=True)).isinf()
    likeliest = tokens.where(scores == top, x.shape[1]).amin(-1, keepdim=True)
    if "min_p" in given or (by_logits and not rule):
        odd |= by_logits & (top.abs() >= 2**29)  # where rounding swallows its noise
        likeliest = (tokens * (scores == top)).amax(-1, keepdim=True)
    elif rule == "top_k_first" or (by_logits and rule == "joint"):
        odd |= (rule == "joint") & x.isnan().any(-1, keepdim=True)
        likeliest *= 0
    likeliest = likeliest.where(~empty, (x[:, -1:] == 0) * ("min_p" in given) * tokens[-1])
    weights = torch.where(odd, tokens == likeliest, filtered(rule, **given))
    if seed is None:
        return weights / weights.sum(-1, keepdim=True)
    generator = torch.Generator(x.device).manual_seed(hash((seed, offset)))
    return weights.multinomial(1, generator=generator).view(-1).int()


def masked(rule: str, logits: torch.Tensor, top_k: "torch.Tensor | int") -> torch.Tensor:
    scores, k = ranked(rule, logits, top_k)
    least = scores.sort(descending=True)[0].gather(1, k.clamp(1, scores.shape[1]).long() - 1)
    kept = scores.masked_fill((scores < least) | (k < 1), -math.inf)
    return kept.where(k.isfinite(), logits) if rule == "same_dtype" else kept.float()


def softmax(logits: torch.Tensor, temperature: "torch.Tensor | float") -> torch.Tensor:
    """A temperature of 0 scales by 0: it is not greedy. +inf stays, and is left out of the sum."""
    divisor = torch.as_tensor(temperature, device=logits.device).float().view(-1, 1)
    scaled = logits.double() * (1 / divisor).where(divisor != 0, 0)
    infinite = scaled.float() == math.inf
    return (
        scaled.masked_fill(infinite, -math.inf).softmax(-1).masked_fill(infinite, math.inf).float()
    )


@dataclass(frozen=True)
class Sampling(Op):
    op_type = "sampling"
    foreseeable = True
    magnitudes = (1.0, 0.2, 4.0)

    function: str
    vocab_size: int
    rule: str = ""
    per_row: str = ""  # the thresholds that are tensors, with spaces between

    @property
    def source(self) -> str:
        return "probs" if self.function.endswith("probs") else "logits"

    @property
    def thresholds(self) -> tuple[str, ...]:
        named = tuple(name for name in USUAL if name in self.function)
        return ("temperature",) if self.function == "softmax" else named

    def size(self, case: Case) -> Size:
        return Size(case.rows)

    def axes(self, case: Case) -> dict[str, int]:
        return {"batch_size": case.rows}

    def case(self, axes: Mapping[str, int], stored: Mapping[str, Any]) -> Case:
        """Per-row thresholds are left out, since a later call's may be any."""
        names = (stored.keys() & self.thresholds) - {*self.per_row.split()}
        scalars = {name: torch.as_tensor(stored[name]).item() for name in names}
        return Case(axes["batch_size"], scalars=scalars)

    def index_tensors(self, case: Case) -> dict[str, torch.Tensor]:
        return {name: self._threshold(name, case) for name in self.per_row.split()}

    def ladder(self, traced: Sequence[Size], small: bool) -> list[Case]:
        ceiling = SMALL_ROWS // 2 if small else MOST_ELEMENTS // self.vocab_size
        return [Case(rows) for rows in rungs_around((size.rows for size in traced), 12, ceiling)]

    def between(self, case: Case) -> Case:
        return dataclasses.replace(case, rows=case.rows * 3 // 4 | 1)

    def inputs(self, case: Case, device: torch.device, magnitude: float = 1.0) -> dict[str, Any]:
        """At magnitude 1, which is timed, rows have the shape that flatters our kernels least.

        With a small k, flashinfer is at its fastest on peaked rows. Otherwise we are at our
        slowest on flat ones. Apply cannot see per-row thresholds, so the worst for us are timed.
        """
        values = torch.empty(case.rows, self.vocab_size, device=device).normal_(std=magnitude)
        values = values if magnitude == 1 else values.bfloat16()  # as a model's, these have ties
        inputs: dict[str, Any] = {self.source: self.shaped(values, case)}
        for name in self.thresholds:
            each = self._threshold(name, case)
            if magnitude == 1 and name in self.per_row and name not in case.scalars:
                each.fill_(self.vocab_size // 2 if name == "top_k" else USUAL[name])
            inputs[name] = each.to(device) if name in self.per_row else each[0].item()
        return inputs

    def edges(self, case: Case) -> Sequence[Edge]:
        cuts = self.thresholds and self.function != "softmax"
        # flashinfer follows that rule only for a small k.
        most_k = SMALL_K if self.rule == EXACT_K else self.vocab_size
        return [
            *sampling_edges.of_scores(case, self.source, lambda x: self.shaped(x, case)),
            *(sampling_edges.of_thresholds(case, most_k) if cuts else ()),
            *(padding(case, self.source) if self.function == "softmax" else ()),
        ]

    def shaped(self, normal: torch.Tensor, case: Case) -> torch.Tensor:
        """Logits or probabilities, from normally distributed values."""
        k = case.scalars.get("top_k", math.inf if "top_k" in self.per_row else USUAL["top_k"])
        usual = PEAKED if "top_k" in self.thresholds and k <= SMALL_K else FLAT
        values = normal.float() * case.scalars.get("spread", usual)
        if self.source == "probs":
            values = values.softmax(-1)
        if self.function == "top_p_renorm_probs":
            # Sums of these are exact in any order, so that rounding cannot move the cut.
            values = (values * 2**24).floor() / 2**24
            values.scatter_add_(1, values.argmax(-1, True), 1 - values.sum(-1, True))
        return values.to(self.torch_dtype)

    def _threshold(self, name: str, case: Case) -> torch.Tensor:
        """The case's value in the first row, and lesser ones or none in the others."""
        value, turns = case.scalars.get(name, USUAL[name]), range(case.rows)
        if name == "top_k":
            ks = [value, max(value // 2, 1), self.vocab_size, 1]
            return torch.tensor([ks[row % 4] for row in turns]).clamp(max=2**31 - 1).int()
        return torch.tensor([value + (1 - value) * (row % 4) / 3 for row in turns])

    @property
    def name(self) -> str:
        return self._name() + SUFFIXES[self.dtype]

    @staticmethod
    def bytes_moved(traffic: Traffic) -> float | None:
        inputs = traffic.definition.inputs.keys()
        # A plain draw stops reading at its token.
        return traffic.total() if inputs & {"logits", "top_k", "top_p", "min_p"} else None

    def _name(self) -> str:
        # The public samplers take no seed and return int64, so their names are not for these.
        parts = [self.rule, *(f"rows_{name}" for name in self.per_row.split())]
        parts += ["seeded"] * self.draws
        return "_".join([self.function, f"v{self.vocab_size}", *filter(None, parts)])

    def _fields(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> dict[str, Any]:
        given = {self.source: tensor_of(self.dtype, "batch_size", "vocab_size")}
        for name in self.thresholds:
            shape = ["batch_size"] if name in self.per_row else None
            given[name] = {"shape": shape, "dtype": "int32" if name == "top_k" else "float32"}
        return {
            "description": f"flashinfer's {self.function}{self.rule and ', '}{self.rule}.",
            "tags": [f"fi_api:flashinfer.sampling.{self.function}"],
            "axes": axes_of("batch_size", vocab_size=self.vocab_size),
            "inputs": {**given, **inputs},
            "outputs": outputs,
        }

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        if self.function == "softmax":
            return softmax, {}
        filters = masked if self.function == "top_k_mask_logits" else filtered
        return drawn if self.draws else filters, {"rule": self.rule}


@dataclass(frozen=True)
class Filter(Sampling):
    kind = "sampling_filter"
    helpers = (ranked,)

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [
            (cls("float32", "softmax", 5000), Case(2)),
            (cls("bfloat16", "top_k_mask_logits", 3001, SAME_DTYPE, "top_k"), Case(3)),
            (cls("float32", "top_p_renorm_probs", 2400, OF_SUM), Case(1)),
            (cls("float32", "top_p_renorm_probs", 4200, "", "top_p"), Case(2)),
        ]

    @property
    def result_dtype(self) -> torch.dtype:
        return self.torch_dtype if self.rule == SAME_DTYPE else torch.float32

    def mismatches(self, name: str, got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        return super().mismatches(name, got, expected) | (got.dtype != expected.dtype)

    def disagrees(self, name: str, got: torch.Tensor, expected: torch.Tensor) -> bool:
        """Rounding may move top-p's cut by a sliver of the mass, and by the last tied tokens."""
        if self.function != "top_p_renorm_probs":
            return super().disagrees(name, got, expected)
        kept = (got > 0) & (expected > 0)
        larger = torch.maximum(got, expected).float()
        disputed = larger.masked_fill(kept | expected.isnan(), 0)
        edge = disputed.amax(-1, keepdim=True)
        past_edge = (disputed * (disputed < edge)).sum(-1, keepdim=True) > 1e-4
        in_bulk = edge > 1.01 * larger.masked_fill(~kept, 1).amin(-1, keepdim=True)
        moved = edge > 0
        got, expected = (
            torch.where(moved, x * kept / (x * kept).sum(-1, keepdim=True), x)
            for x in (got, expected)
        )
        return bool((past_edge | in_bulk).any()) or super().disagrees(name, got, expected)

    def tolerance(self, name: str, expected: torch.Tensor) -> torch.Tensor:
        if self.function == "top_k_mask_logits":
            return torch.zeros_like(expected)
        # An exponent near 100 is rounded by 2^-18, and some kernels flush subnormal numbers.
        limits = torch.finfo(self.result_dtype)
        floor = max(limits.smallest_normal * limits.eps, 1e-35)
        return max(2 * limits.eps, 1e-4) * expected.abs() + floor

    def _definition(self) -> dict[str, Any]:
        dtype = str(self.result_dtype).removeprefix("torch.")
        return self._fields({}, {"output": tensor_of(dtype, "batch_size", "vocab_size")})


@dataclass(frozen=True)
class Draw(Sampling):
    kind = "sampling"
    draws = True
    helpers = (ranked, filtered)

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        both = "top_k_top_p_sampling_from_"
        return [
            (cls("float32", "min_p_sampling_from_probs", 3000), Case(2)),
            (cls("float32", f"{both}probs", 5000, JOINT, "top_k top_p"), Case(3)),
            (cls("bfloat16", f"{both}logits", 2501, EXACT_K), Case(1)),
        ]

    def inputs(self, case: Case, device: torch.device, magnitude: float = 1.0) -> dict[str, Any]:
        seed, offset = torch.randint(1 << 60, (2,)).tolist()
        return {**super().inputs(case, device, magnitude), "seed": seed, "offset": 4 * offset}

    def chances(self, inputs: Mapping[str, Any], leniently: bool = False) -> torch.Tensor:
        """Leniently, a token that another rounding or another choice among ties keeps stays too."""
        given: dict[str, Any] = {**inputs, "seed": None, "offset": 0}
        if leniently and "top_p" in given:
            # flashinfer rounds the probabilities of 16-bit logits to 16 bits.
            given["top_p"] = given["top_p"] + (2e-4 if self.dtype == "float32" else 2e-2)
        chances = drawn(self.rule, **given)
        if leniently and self.rule == EXACT_K:
            chances += drawn(TOP_K_FIRST, **given)
        return chances

    def comparable(
        self, inputs: Mapping[str, Any], outputs: Sequence[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        """1 for each token that could have been drawn."""
        tokens = outputs[0].long()[:, None]
        inside = tokens.clamp(0, self.vocab_size - 1)
        possible = self.chances(inputs, leniently=True).gather(1, inside) > 0
        return [(possible & (tokens == inside)).view(-1).float()]

    def tolerance(self, name: str, expected: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(expected)

    def _definition(self) -> dict[str, Any]:
        state = {name: {"shape": None, "dtype": "int64"} for name in ("seed", "offset")}
        return self._fields(state, {"samples": tensor_of("int32", "batch_size")})


OPS = (Filter, Draw)
