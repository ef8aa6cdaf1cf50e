"""Samplers are judged by the distribution of their draws, which is known exactly."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fib_apply.bench.checks.judging import Judge, Mismatch
from fib_apply.bench.harness.base import NotRunnable, Tensors
from fib_apply.bench.harness.by_definition import ReferenceHarness
from fib_apply.bench.harness.inputs import Inputs, new_seed
from fib_apply.data import Definition

FALSE_ALARMS = 1e-7  # the chance that one test rejects an exact sampler is below this
ROUNDING = 2e-4  # how far float32 sums may move a cumulative probability
RANKS = 32  # the likeliest tokens are counted one by one
DOUBT = 4.5  # three standard deviations
REPLAYS = 100


def is_sampler(definition: Definition) -> bool:
    outputs = [str(spec.dtype) for spec in definition.outputs.values()]
    probs = definition.inputs.get("probs")
    known = set(definition.inputs) <= {"probs", "top_k", "top_p"}
    drawn = outputs in (["int32"], ["int64"]) and definition.op_type == "sampling"
    return drawn and known and probs is not None and len(probs.shape or ()) == 2


class SamplerInputs(Inputs):
    def refill(self, seed: int | None, magnitude: float = 1.0) -> None:
        """As from a language model: a few likely tokens, and a long tail."""
        super().refill(seed)
        generator = torch.Generator(self.device).manual_seed(new_seed() if seed is None else seed)
        vocabulary = self.values["probs"].shape[1]
        for name, tensor in self.random.items():
            values = torch.rand(tensor.shape, device=self.device, generator=generator)
            if name == "probs":
                values = values.clamp_(min=1e-9).pow_(-1.4)
                for first, end in ((0, -1), (1, 0)):  # where a wrong mask would lose them
                    values[first::8, end] = 1.5 * values[first::8].amax(-1)
                values /= values.sum(-1, keepdim=True)
            elif name == "top_k":
                values = (1 + 63 * values).int()
                values.view(-1)[2::8] = 1000
                values.clamp_(max=vocabulary)
            else:
                values = 0.5 + 0.49 * values
            tensor.data.copy_(values)


class Bias(NamedTuple):
    fault: str | None
    doubtful: bool = False  # more draws might find one
    distance: float = 0.0  # total variation, over the likeliest ranks


class Law:
    """What each row's draw should follow: the k likeliest tokens, then the nucleus among those."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.probs = probs = values["probs"].float()
        ranked, self.tokens = probs.sort(-1, descending=True)

        def column(name: str, default: float) -> Tensor:
            given = values.get(name)
            return torch.as_tensor(default if given is None else given).to(probs).view(-1, 1)

        k, p = column("top_k", 0), column("top_p", 2)
        ranks = torch.arange(probs.shape[1], device=probs.device)
        kept = ranked.double() * ((ranks < k) | (k <= 0))
        kept /= kept.sum(-1, keepdim=True)
        before = kept.cumsum(-1) - kept
        p = p.clamp(min=0)
        # A token that ties with the last one kept, or that rounding might keep, is allowed.
        allowed = (kept > 0) & (before <= p + ROUNDING)
        self.least = ranked.masked_fill(~allowed, math.inf).amin(-1)
        kept *= before <= p
        self.by_rank = kept / kept.sum(-1, keepdim=True)

    def forbidden(self, draws: Tensor) -> str | None:
        """`draws` has a row for each request, and a column for each call."""
        if draws.numel() and (draws.min() < 0 or draws.max() >= self.probs.shape[1]):
            return "a token outside the vocabulary was drawn"
        count = int((self.probs.gather(1, draws) < self.least[:, None]).sum())
        return f"{count} of {draws.numel()} draws are of excluded tokens" if count else None

    def bias(self, draws: Tensor) -> str | None:
        return self.test(draws).fault

    def test(self, draws: Tensor) -> Bias:
        """Counts many events, and names one that happened too seldom or too often.

        Chernoff's bound holds for any number of draws, and for rows whose chances differ.
        """
        if reason := self.forbidden(draws):
            return Bias(reason)
        rows, vocabulary = self.probs.shape
        ids = torch.arange(vocabulary, device=draws.device)
        ranks = torch.empty_like(self.tokens).scatter_(1, self.tokens, ids.expand(rows, -1))
        ranks = ranks.gather(1, draws)
        by_id = torch.zeros_like(self.by_rank).scatter_(1, self.tokens, self.by_rank)

        def pooled(drawn: Tensor, chances: Tensor) -> Tensor:
            seen = torch.bincount(drawn.flatten(), minlength=vocabulary).double() / drawn.numel()
            return torch.stack([seen, chances.mean(0)])

        rank, token = pooled(ranks, self.by_rank), pooled(draws, by_id)
        cuts = [n for n in (*range(2, RANKS), *(RANKS << s for s in range(16))) if n < vocabulary]
        sixteenths = [vocabulary * n // 16 for n in range(1, 16)]
        events = {f"the token of rank {n + 1}": rank[:, n] for n in range(min(RANKS, vocabulary))}
        events |= {f"one of the {n} likeliest tokens": rank[:, :n].sum(1) for n in cuts}
        events |= {f"a token below {n}": token[:, :n].sum(1) for n in sixteenths}
        events |= {
            f"a token equal to {rest} modulo {step}": token[:, rest::step].sum(1)
            for step in (2, 8)
            for rest in range(step)
        }
        each_row = torch.stack([(ranks == 0).double().mean(1), self.by_rank[:, 0]])
        names = [*events, *(f"the likeliest token of row {row}" for row in range(rows))]
        seen, chance = torch.cat([torch.stack([*events.values()], 1), each_row], 1).clamp(0, 1)
        trials = seen.new_tensor([draws.numel()] * len(events) + [draws.shape[1]] * rows)
        near = seen.clamp(chance - ROUNDING, chance + ROUNDING).clamp(1e-12, 1 - 1e-12)
        surprise = trials * (seen.xlogy(seen / near) + (1 - seen).xlogy((1 - seen) / (1 - near)))
        worst = int(surprise.argmax())
        if surprise[worst] > math.log(2 * len(names) / FALSE_ALARMS):
            return Bias(
                f"{names[worst]} came up in {seen[worst]:.2%} of {int(trials[worst])} draws, "
                f"not {chance[worst]:.2%}"
            )
        distance = float(rank[:, :RANKS].diff(dim=0).abs().sum()) / 2
        return Bias(None, bool(surprise[: len(events)].max() > DOUBT), distance)


def draws_of(call: Callable[[], Any], count: int) -> Tensor:
    return torch.stack([call()[0].long().view(-1).clone() for _ in range(count)], 1)


class SamplerHarness(ReferenceHarness):
    def submit(self, judge: Judge, got: Tensors, expected: Tensors) -> None:
        law = Law(self.values)
        (ours,), (theirs,) = got.values(), self._fitted(got, expected).values()
        require_known(law.forbidden(theirs.long().view(-1, 1)))
        if reason := law.forbidden(ours.long().view(-1, 1)):
            raise Mismatch(reason)

    def replays_well(self, replay: Callable[[], Any]) -> bool:
        """A seed that is chosen on the host is frozen into the graph."""
        return not Law(self.values).bias(draws_of(replay, REPLAYS))


def require_known(fault: str | None) -> None:
    if fault:
        raise NotRunnable(f"the reference is not top-k, then top-p sampling: {fault}")
