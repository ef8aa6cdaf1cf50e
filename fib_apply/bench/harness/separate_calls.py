"""What a fused kernel is timed against: its chain's calls, each by the fastest kernel for it.

Apply would serve them so. A fused kernel that beat only the host's calls could slow a graph down.
"""

import contextlib
import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from fib_apply import hardware
from fib_apply.adapters.base import Arguments, Call
from fib_apply.bench.harness import timing
from fib_apply.bench.scheduling import compiling
from fib_apply.candidates.candidate import Candidate
from fib_apply.dispatch.site import Site
from fib_apply.errors import Declined
from fib_apply.kernels.launch.catalog import kernels_for

Function = Callable[..., Any]
ROUNDS = 3
_fastest: dict[Any, list[Candidate | None]] = {}  # by op and size. None is the host's own


def fastest(
    chain: Any,
    parts: Sequence[Site],
    calls: Sequence[Arguments],
    serving: Callable[[Site, Candidate], Function],
) -> Function:
    """Like the `chain`'s original. One part is varied at a time, and the whole chain is timed."""
    op, inputs = calls[0][0]

    def function(choices: Sequence[Candidate | None]) -> Function:
        pairs = zip(parts, choices, strict=True)
        functions = [serving(site, each) if each else site.original for site, each in pairs]
        return functools.partial(chain.separately, functions)

    if (key := (op, len(inputs[0]))) not in _fastest:
        options = _options(chain, parts, op, inputs)
        best = [next(iter(each), None) for each in options]
        for at, candidates in enumerate(options):
            tried = [[*best[:at], each, *best[at + 1 :]] for each in (*candidates, None)]
            sides = [[functools.partial(f, *a) for a, _ in calls] for f in map(function, tried)]
            for side in sides:
                side[0]()
            times = [*map(statistics.median, timing.device_samples(sides, ROUNDS))]
            best = tried[times.index(min(times))]
        _fastest[key] = best
    return function(_fastest[key])


def _options(chain: Any, parts: Sequence[Site], op: Any, inputs: Any) -> list[list[Candidate]]:
    """For each part, the shipped kernels' configurations that can serve it. All are compiled."""
    options: list[list[Candidate]] = []
    launches: list[Any] = []

    def noting(site: Site, *args: Any, **kwargs: Any) -> Any:
        options.append([])
        with contextlib.suppress(Declined):
            key, context, tensors = site.read(*args, **kwargs)
            site.adapter.check(call := site.adapter.describe(key), tensors)
            for each in _candidates(call):
                each.with_launches(launches.extend, site.adapter, call, context, tensors)
                options[-1].append(each)
        return site.original(*args, **kwargs)

    chain.separately([functools.partial(noting, site) for site in parts], op, inputs)
    compiling.compile_all(launches)
    return options


def _candidates(call: Call) -> list[Candidate]:
    arch = hardware.identify(call.device).arch
    return [Candidate(k.name, k.digest, c) for k in kernels_for(call.op) for c in k.space(arch)]
