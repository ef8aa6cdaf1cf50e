"""The hit rate of a continuous-batching run, tuned from the trace of another such run.

    python -m tests.benchmarks.hit_rate
    python -m tests.benchmarks.hit_rate --size tiny --steps 12 --slots 3 --longest 48

Requests arrive in waves, with their prompts already in the cache, and leave as they finish. Every
shape that was not substituted is then timed with a kernel forced on it, to tell a win that was
missed from a call that was rightly left to flashinfer. The run is eager: replays are not calls.
"""

import argparse
import functools
import math
import random
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

import torch

import fib_apply
from fib_apply import settings
from fib_apply.bench.harness import timing
from fib_apply.bench.harness.through_adapter import AdapterHarness
from fib_apply.demo.llama import DecodeBatch, shuffled_cache
from fib_apply.demo.synthetic import sample
from fib_apply.dispatch import active
from fib_apply.errors import Declined
from fib_apply.evidence.table import Table
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.sizes import Case
from tests.benchmarks import steps
from tests.substitution import shipped

COLUMNS = ("Substituted", "Missed, though faster", "Missed, and no faster", "Declined")
HIT, LOST, SPARED, DECLINED = COLUMNS


def schedule(seed: int, options):
    """For each step, the length of the request in each busy slot."""
    draw, lengths, ends = random.Random(seed), {}, {}
    lifetime = max(options.steps // 12, 2)
    for step in range(options.steps):
        load = options.slots * math.sin(2 * math.pi * step / options.steps) ** 2
        for slot in range(options.slots):
            free = slot not in lengths
            if free and (not lengths or draw.random() < (load - len(lengths)) / options.slots):
                prompt = int(options.longest / 8 * draw.lognormvariate(0, 1)) + 1
                lengths[slot] = min(prompt, options.longest - 1)
                answer = math.ceil(draw.expovariate(1 / lifetime))
                ends[slot] = min(lengths[slot] + answer, options.longest)
        yield lengths
        lengths = {slot: length + 1 for slot, length in lengths.items() if length < ends[slot]}


def serve(batch_of, pages, seed: int, options) -> dict:
    """Returns each route that apply took, with the lengths of the step that opened it."""
    routes = {}
    for lengths in schedule(seed, options):
        batch = batch_of(len(lengths))
        tokens = torch.randint(batch.cache.model.shape.vocabulary, (batch.size,))
        batch.prepare_ragged(tokens, [pages[slot, :length] for slot, length in lengths.items()])
        sample(batch.forward()).tolist()
        for site in active.sites:
            for route in site.routes.values():
                routes.setdefault(route, tuple(lengths.values()))
    return routes


def is_faster(call, lengths, table: Table) -> bool:
    """Whether the configuration that the evidence likes best, or else the default, wins here."""
    candidate = table.choose(call).eager or shipped()(call).eager
    if candidate is None:
        return False
    case = Case(call.size.rows, lengths if isinstance(call.op, GqaDecode) else ())
    harness = AdapterHarness(call.op, call.form, case, for_timing=True)
    try:
        sides = [harness.stock, harness.substituted(candidate)]
        for side in sides:
            side[0]()
    except Declined:
        return False
    stock, ours = map(median, timing.eager_samples(sides, 5, 30, 5 if steps.ON_GPU else 1)[1])
    return stock / ours >= settings.DEFAULT_MIN_SPEEDUP


def outcomes(routes: dict, root: Path) -> dict[str, Counter]:
    table, tallies = Table(root, margin=0), defaultdict(Counter)
    for route, lengths in routes.items():
        declined = route.calls if route.refusal else sum((route.declines or {}).values())
        tally = tallies[route.adapter.name]
        tally.update({HIT: route.hits, DECLINED: declined})
        if missed := route.calls - route.hits - declined:
            tally[LOST if is_faster(route.call, lengths, table) else SPARED] += missed
    return {**tallies, "all": sum(tallies.values(), Counter())}


def rate(tally: Counter) -> str:
    """A declined call counts against it, though it might have been no faster."""
    possible = tally.total() - tally[SPARED]
    return f"{tally[HIT] / possible:.1%}" if possible else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--size", choices=steps.SHAPES, default="qwen-1.5b")
    add("--steps", type=int, default=400)
    add("--slots", type=int, default=64, help="the largest batch")
    add("--longest", type=int, default=4096, help="the most tokens in a request")
    add("--local", type=Path, help="a dataset to keep, so that a second run need not tune")
    options = parser.parse_args()
    steps.start()
    cache, pages = shuffled_cache(steps.model_of(options.size), options.slots, options.longest)
    run = functools.partial(serve, functools.cache(functools.partial(DecodeBatch, cache)), pages)
    with steps.dataset(options.local) as root:
        steps.tune(root, lambda: run(1, options))
        with fib_apply.enable_apply(root):
            routes = run(2, options)
        with fib_apply.enable_apply(root):  # a harness's plan is heard only while apply is on
            tallies = outcomes(routes, root)
    rows = [
        [name, *map(tally.__getitem__, COLUMNS), rate(tally)] for name, tally in tallies.items()
    ]
    steps.print_table(["Calls", *COLUMNS, "Hit rate where faster"], rows)
    sizes = [len(lengths) for lengths in schedule(2, options)]
    print(f"\n{len(set(sizes))} batch sizes, from {min(sizes)} to {max(sizes)}.")
    print("Reasons for declining:", fib_apply.stats()["declined"] or "none")


if __name__ == "__main__":
    main()
