"""flashinfer's sampling module, and a Philox state for generators that have none."""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fib_apply.cpu_backend._compiled import HALF, CompiledModule, check
from fib_apply.cpu_backend._replacing import replace

FLOAT = (torch.float32,)
RADIX_VOCABULARY = 2048
HUGE_LOGIT = 2**29  # the noise that flashinfer adds to one is lost in rounding


def with_any_generator(original: Callable[..., Any]) -> Callable[..., Any]:
    """A CPU generator has no offset. So one is drawn, among as many numbers as a GPU's skips."""

    @functools.wraps(original)
    def get_seed_and_offset(
        increment: int, generator: torch.Generator | None = None, device: Any = None
    ) -> tuple[int, int]:
        # Releases that name no device make a fresh generator for each call.
        generator = generator or (torch.default_generator if device else torch.Generator())
        numbers = torch.randint(1 << 60, (-(-increment // 4),), generator=generator)
        seed = generator.initial_seed()
        return seed - (seed >> 63 << 64), 4 * int(numbers[0])

    return get_seed_and_offset


def _sampler(keep: Callable[..., Tensor]) -> Any:
    """`keep` takes the rows and a column for each threshold, and returns the tokens' weights."""
    count = keep.__code__.co_argcount - 1

    @torch.no_grad()
    def draw(x: Tensor, samples: Tensor, *rest: Any) -> None:
        check("probs", x, (None, None), FLOAT, contiguous=True)
        # From 0.6 on: `valid` comes first, and the seed and the offset may each be a tensor.
        if isinstance(rest[0], Tensor) and rest[0].dtype == torch.bool:
            rest[0].fill_(True)
            rest = rest[1:]
        indices, state = rest[0], rest[2 + 2 * count :]
        if len(state) == 4:
            state = tuple(n if t is None else int(t[0]) for t, n in (state[:2], state[2:]))
        x = x.masked_fill(x.isnan(), -math.inf)
        weights = keep(x, *(_column(x, *rest[1 + 2 * n : 3 + 2 * n]) for n in range(count)))
        weights = (weights if indices is None else weights[indices]).nan_to_num(0, math.inf)
        weights = weights.clamp(min=0)
        # A running sum that overflows does so at one token, and a row without mass gives 0.
        total = weights.sum(-1, keepdim=True)
        weights = weights.where(
            (total > 0) & (total < math.inf), _only(weights, weights.argmax(-1))
        )
        generator = torch.Generator().manual_seed(hash(state))
        samples.copy_(weights.multinomial(1, generator=generator).view(-1))

    return staticmethod(draw)


def _column(x: Tensor, per_row: Tensor | None, scalar: float) -> Tensor:
    if per_row is None:
        return torch.full((len(x), 1), scalar)
    check("the sampling parameter", per_row, (len(x),), [per_row.dtype])
    return per_row[:, None]


def _only(x: Tensor, tokens: Tensor) -> Tensor:
    return tokens[:, None] == torch.arange(x.shape[1])


def _last_likeliest(x: Tensor) -> Tensor:
    return _only(x, x.shape[1] - 1 - x.flip(-1).argmax(-1))


def _by_noise(x: Tensor) -> Tensor:
    top = x.amax(-1, keepdim=True)
    return x.softmax(-1).where(top.abs() < HUGE_LOGIT, _last_likeliest(x) & (top > -math.inf))


def _min_p(x: Tensor, p: Tensor) -> Tensor:
    """Where no running sum passes its target, flashinfer takes the last token that is kept."""
    top = x.amax(-1, keepdim=True)
    kept = x.where(x >= p * top, 0)
    total = kept.sum(-1, keepdim=True)
    return kept.where((total > 0) & (total < math.inf), _last_likeliest(x) & (top >= 0))


def _filter_top_k(x: Tensor, per_row: Tensor | None, scalar: int, *row_states: Any) -> Tensor:
    """Releases with row states rank by bits, which puts a NaN without a sign above +inf."""
    k, last = _column(x, per_row, scalar), x.isnan() & (x.signbit() | (not row_states))
    kept = _top_k(x.masked_fill(last, -math.inf), k) & ~x.isnan()
    return kept | (bool(row_states) & x.isnan() & ((k < 0) | (k >= x.shape[1])))


def _top_k(x: Tensor, k: Tensor) -> Tensor:
    places = k.where(k >= 0, x.shape[1]).clamp(1, x.shape[1]).long() - 1
    return x >= x.sort(descending=True).values.gather(1, places)


def _top_p(x: Tensor, p: Tensor) -> Tensor:
    ranked = x.sort(descending=True).values
    short = (ranked.double().cumsum(-1) < p.where(p < 1, math.inf)).sum(-1, keepdim=True)
    return _top_k(x, short + 1)


class SamplingModule(CompiledModule):
    sampling_from_logits = _sampler(_by_noise)
    sampling_from_probs = _sampler(lambda x: x)
    top_k_sampling_from_probs = _sampler(lambda x, k: x * _top_k(x, k))
    top_p_sampling_from_probs = _sampler(lambda x, p: x * _top_p(x, p))
    min_p_sampling_from_probs = _sampler(_min_p)
    top_k_top_p_sampling_from_probs = _sampler(lambda x, k, p: x * _top_k(x, k) * _top_p(x, p))

    def build_and_load(self) -> "SamplingModule":
        return self

    @torch.no_grad()
    def softmax(self, workspace: Tensor, x: Tensor, out: Tensor, *rest: Any) -> None:
        check("logits", x, (None, None), FLOAT, contiguous=True)
        temperature = _column(x, *rest[:2]).float()
        x = x * (1 / temperature).where(temperature != 0, 0)
        out.copy_(x.where(x != math.inf, -math.inf).softmax(-1).where(x != math.inf, math.inf))

    @torch.no_grad()
    def top_p_renorm_probs(self, x: Tensor, out: Tensor, *rest: Any) -> None:
        check("probs", x, (None, None), FLOAT, contiguous=True)
        is_radix = len(rest) > 2 and x.shape[1] >= RADIX_VOCABULARY
        x = x.nan_to_num(0, math.inf).clamp(min=0)
        total = x.double().sum(-1, keepdim=True)
        shares = x / total.where((total > 0) & (total < math.inf), 1) if is_radix else x
        _renormalise(
            x.where(_top_p(shares, _column(x, *rest[:2])), 0), out, 1 if is_radix else 1e-8
        )

    @torch.no_grad()
    def top_k_renorm_probs(self, x: Tensor, out: Tensor, *rest: Any) -> None:
        check("probs", x, (None, None), FLOAT + HALF, contiguous=True)
        _renormalise(x.float().where(_filter_top_k(x, *rest) & (x > 0), 0), out, 1e-8)

    @torch.no_grad()
    def top_k_mask_logits(self, x: Tensor, out: Tensor, *rest: Any) -> None:
        check("logits", x, (None, None), FLOAT + HALF, contiguous=True)
        out.copy_(x.where(_filter_top_k(x, *rest), -math.inf))


def _renormalise(kept: Tensor, out: Tensor, if_massless: float) -> None:
    mass = kept.sum(-1, keepdim=True)
    out.copy_(kept / mass.where(mass > 1e-8, if_massless))


def patch() -> None:
    sampling = importlib.import_module("flashinfer.sampling")
    replace(
        "flashinfer.sampling",
        gen_sampling_module=SamplingModule,
        get_seed_and_offset=with_any_generator(sampling.get_seed_and_offset),
        _get_row_states_buffer=lambda *args: torch.empty(0),
        _TOP_K_FIRST_FAST_PATH_MAX_K=0,  # that path is another module's
    )
