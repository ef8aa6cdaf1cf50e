"""What fib_apply adds: time per call, time to import, and GPU memory.

    python -m tests.benchmarks.overhead

flashinfer's own time varies by more than is to be measured, so the real wrappers are put around a
function with flashinfer's signature that does nothing, and a hit's kernel does nothing either.
"""

import functools
import itertools
import math
import os
import subprocess
import sys
import tempfile
import timeit
from statistics import median
from unittest import mock

import torch

import fib_apply
from fib_apply import ApplyConfig, hardware
from fib_apply.adapters.base import Form
from fib_apply.apply.runtime import ApplyRuntime
from fib_apply.candidates.candidate import Candidate, Choice
from fib_apply.dispatch import active
from fib_apply.dispatch.site import Site
from fib_apply.evidence.records import installed_versions
from fib_apply.ops.sizes import Case
from fib_apply.patching.linear import ALLOWANCE
from tests.benchmarks.against_flashinfer import settle
from tests.benchmarks.suites.decode_step import FUSED_NORM, LLAMA_8B
from tests.substitution import DEVICE

CALLS, ROUNDS = 2000, 25
IMPORT = """
import logging, time, wrapt
start = time.perf_counter()
import fib_apply
print((time.perf_counter() - start) * 1e3)
"""


def nothing(*_, **__):
    pass


class Idle(Candidate):
    def prepare(self, adapter, call, context, tensors, wait):
        return adapter.with_kernel(call, lambda *_, **__: nothing, context, tensors)


def setup_of(op, case, backend="", flags=()):
    site = next(each for each in active.sites if each.adapter.op_class is type(op))
    inputs = op.inputs(case, hardware.torch_device(hardware.default_index()))
    form = Form(site.adapter.name, flags, backend)
    return site, site.adapter.setup(op, form, case, inputs, lambda _: 1)


def added(baseline, *functions, calls=CALLS) -> list[float]:
    """The median microseconds by which each function is slower than the baseline."""
    rounds = [
        [timeit.timeit(each, number=calls) / calls * 1e6 for each in (baseline, *functions)]
        for _ in range(ROUNDS)
    ]
    return [median(row[n + 1] - row[0] for row in rounds) for n in range(len(functions))]


def per_call(real: Site, setup) -> list[float]:
    hollow = functools.wraps(real.original)(lambda *_, **__: None)
    idle = Idle("idle", "idle", {})
    states = [
        (lambda call: Choice(), None),
        (lambda call: Choice(idle, idle), None),
        (None, active.recorders[-1]),
    ]
    sites = [Site(real.adapter, hollow) for _ in states]
    for site, state in zip(sites, states, strict=True):
        site.configure(*state)
    functions = [hollow, Site(real.adapter, hollow).wrapper, *(site.wrapper for site in sites)]
    args, kwargs = setup.calls[0]
    figures = added(*(functools.partial(each, *args, **kwargs) for each in functions))
    assert sites[1].counts() == (CALLS * ROUNDS, 0, {})
    return figures


def per_new_value(real: Site, setup) -> list[float]:
    """The mean, with a `k_scale` that is new in every call: of the first calls, and of the next."""
    site = Site(real.adapter, functools.wraps(real.original)(lambda *_, **__: None))
    site.configure(ApplyRuntime(None, ApplyConfig(max_atol=1e-30)), None)  # so that all lose
    (args, kwargs), scales = setup.calls[0], itertools.count(1, 1e-6)
    call = functools.partial(site.wrapper, *args, **kwargs)
    call()
    seconds = timeit.repeat(lambda: call(k_scale=next(scales)), number=CALLS, repeat=2)
    return [each / CALLS * 1e6 for each in seconds]


def per_plan(rows: int) -> float:
    case = Case(rows, (512,) * rows)
    wrapper = setup_of(LLAMA_8B, case, "fa2")[1].calls[0][0][0]
    table = (wrapper._paged_kv_indptr_buf.cpu(), wrapper._paged_kv_indices_buf)
    arguments = (wrapper, *table, torch.ones(rows, dtype=torch.int32), 32, 8, 128, 1)
    patched = getattr(type(wrapper), "_plan_impl", type(wrapper).plan)
    plans = (patched.__wrapped__, patched)
    calls = [functools.partial(plan, *arguments, q_data_type=torch.bfloat16) for plan in plans]
    return added(*calls, calls=40)[0]


def per_missed_linear() -> list[float]:
    """While torch's linear is overridden, and once that has been lifted. The host sets the pace."""
    x = torch.ones(128, 64, dtype=torch.bfloat16, device=DEVICE)
    call, rounds = functools.partial(torch.nn.functional.linear, x, x), []

    def cost() -> float:
        return timeit.timeit(call, number=ALLOWANCE // 2) / (ALLOWANCE // 2) * 1e6

    with mock.patch.dict(os.environ, FIB_PATCH_TORCH="1"), torch.inference_mode():
        for _ in range(ROUNDS):
            stock = cost()
            with fib_apply.enable_apply():
                call()
                first, _, later = cost(), cost(), cost()
            rounds.append((first - stock, later - stock))
    return [*map(median, zip(*rounds, strict=True))]


def device_memory() -> tuple[float, float]:
    """MiB that serving with apply on holds: of torch's, and of the whole device's."""

    def used():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return torch.cuda.memory_allocated(), total - free

    batches = (1, 2, 4, 8, 16, 32, 64, 128, 256)

    def serve():
        setups = [setup_of(FUSED_NORM, Case(rows)) for rows in batches]
        for rows in batches:
            setups.append(setup_of(LLAMA_8B, Case(rows, (1024,) * rows), "fa2", ("graph",)))
        settle(lambda: [site.wrapper(*setup.calls[0][0]) for site, setup in setups])
        return used()

    readings = [serve()]
    with fib_apply.enable_apply():
        readings.append(serve())
    if not fib_apply.stats()["hits"]:  # there is no evidence for this GPU
        return math.nan, math.nan
    return tuple((on - off) / 2**20 for off, on in zip(*readings, strict=True))


def main() -> None:
    import flashinfer  # noqa: F401

    print(hardware.identify(hardware.default_index()).name, installed_versions())
    if torch.cuda.is_available():
        print("GPU memory held: {:.2f} MiB of tensors, {:.0f} MiB in all".format(*device_memory()))
    print("\n| Added, in µs | Off | Miss | Hit | Tracing |\n|---|---|---|---|---|")
    case = Case(16, (512,) * 16)
    with tempfile.TemporaryDirectory() as root, fib_apply.enable_tracing(root):
        for name, arguments in {
            "fused_add_rmsnorm": (FUSED_NORM, Case(16)),
            "decode": (LLAMA_8B, case, "fa2", ("out",)),
            "decode, graph-mode wrapper": (LLAMA_8B, case, "fa2", ("graph", "out")),
        }.items():
            figures = per_call(*setup_of(*arguments))
            print(f"| {name} | {' | '.join(f'{each:.2f}' for each in figures)} |")
        first, later = per_new_value(*setup_of(LLAMA_8B, case, "fa2", ("out",)))
        print(f"\na miss with an ever-new k_scale: {first:.1f} µs, and then {later:.1f} µs", end="")
        for rows in (1, 64):
            print(f"\nadded to a plan of {rows} requests: {per_plan(rows):.1f} µs", end="")
    first, later = per_missed_linear()
    print(f"\na missed linear: {first:.2f} µs, and then {later:.2f} µs", end="")
    times = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(9)]
    print(f"\nimport fib_apply, beyond wrapt and logging: {median(times):.1f} ms")


if __name__ == "__main__":
    main()
