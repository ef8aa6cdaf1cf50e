"""The two clocks: device time from graph replays, and host time from eager calls.

Every function times several sides in turn, round after round, so that drift hits all alike.
Capturing needs the current stream to be a side stream: see `use_side_stream`.
"""

import functools
import gc
import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fib_apply import hardware, torch_internals
from fib_apply.bench.harness import turns
from fib_apply.evidence.records import Clock

Calls = Sequence[Callable[[], Any]]
GRAPH_CALLS, BRIEF_CALLS = 24, 3
BATCH_MICROSECONDS = 5000  # a timed batch of slow calls is cut short to about this
REST_FACTOR, LONGEST_REST_MICROSECONDS = 8, 50_000
HEAD_START_MICROSECONDS = 500  # for the host, whose delays must not count as the device's
CYCLES_PER_MICROSECOND = 2000  # roughly
# MI300's L2_cache_size is one chiplet's. Behind it lie 256 MiB of Infinity Cache.
AMD_COLD_BYTES = 512 << 20
ROOM_BYTES = 1 << 30  # for binaries, graphs and what those allocate


def cold_bytes(device: int) -> int:
    """How much must be read before nothing read earlier is still cached."""
    if device == hardware.CPU_INDEX:
        return 0
    if torch.version.hip:
        return AMD_COLD_BYTES
    return 4 * int(torch.cuda.get_device_properties(device).L2_cache_size)


def cold_copies(device: int, nbytes: int) -> int:
    return max(min(-(-cold_bytes(device) // nbytes), GRAPH_CALLS), 1)


def use_side_stream() -> None:
    if torch.cuda.is_available():
        torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def make_room(nbytes: int = ROOM_BYTES) -> None:
    """Only if memory is short, since torch must then ask the driver for every block again."""
    if torch.cuda.is_available() and torch.cuda.mem_get_info()[0] < nbytes:
        gc.collect()
        torch.cuda.empty_cache()


def keep_busy(microseconds: float) -> None:
    """Hold up the current stream, so that the host runs ahead of it. One thread spins."""
    if torch_internals.available(torch_internals.Feature.BENCHMARK_DELAY):
        torch_internals.gpu_sleep(int(microseconds * CYCLES_PER_MICROSECOND))


def capture(work: Callable[[], Any], pool: Any = None) -> tuple[torch.cuda.CUDAGraph, Any]:
    """Without `torch.cuda.graph`, whose garbage collection would outlast the measurement."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool or _pool().pool())
    try:
        result = work()
    finally:
        graph.capture_end()
    return graph, result


def can_be_captured(calls: Calls) -> bool:
    """Whether a call avoids waiting for the device, which a capture would not survive."""
    warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
    torch.cuda.set_sync_debug_mode("error")
    try:
        calls[0]()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return False
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return True


def replayer(call: Callable[[], Any]) -> Callable[[], Any]:
    """Captures a call, and returns what replays it. Without a GPU, that is the call itself."""
    if not torch.cuda.is_available():
        return call
    graph, returned = capture(call)

    def replay() -> Any:
        graph.replay()
        return returned

    return replay


def device_is_spoiled() -> bool:
    """After a device error, a process can run nothing more."""
    try:
        synchronize()
    except RuntimeError:
        return True
    return False


@turns.alone()
def device_samples(
    sides: Sequence[Calls],
    rounds: int,
    flush: bool = True,
    rested: bool = False,
    briefly: bool = False,
) -> list[list[float]]:
    """Microseconds per call, in replays that start with cold caches.

    Sustained arithmetic reaches the power limit, and the clock then wanders by some percent.
    Ratios survive that. For times that repeat too, the GPU is `rested` before each replay.
    To rank configurations, slow calls are repeated only `briefly`, but not just once: a call's
    launch may overlap the one before, and that can cost it 7%.
    """
    once = max(_replay_times([capture(side[0])[0] for side in sides], 1, flush))[0]
    count = max(min(GRAPH_CALLS, int(BATCH_MICROSECONDS / 2 / once)), 1)
    if briefly:
        count = min(count, max(int(BATCH_MICROSECONDS / 8 / once), BRIEF_CALLS))
    graphs = [capture(functools.partial(_repeat, side, count))[0] for side in sides]
    rest = min(REST_FACTOR * once * count, LONGEST_REST_MICROSECONDS) if rested else 0.0
    return [[us / count for us in times] for times in _replay_times(graphs, rounds, flush, rest)]


def eager_time(call: Callable[[], Any]) -> tuple[Any, float, float]:
    """What it returns, and the microseconds until the host is free and until the device is."""
    synchronize()
    start = time.perf_counter()
    returned = call()
    issued = time.perf_counter()
    synchronize()
    return returned, (issued - start) * 1e6, (time.perf_counter() - start) * 1e6


def eager_samples(
    sides: Sequence[Calls], warmup: int, iterations: int, rounds: int
) -> tuple[list[list[float]], list[list[float]]]:
    """Microseconds per call until the host is free again, and until the device is."""
    once = max(_eager_time(side, 1)[1] for side in sides)
    count = max(min(iterations, int(BATCH_MICROSECONDS / once)), 1)
    for side in sides:
        _repeat(side, min(warmup, count - 1))
    samples = [[_eager_time(side, count) for side in sides] for _ in range(rounds)]
    by_side = list(zip(*samples, strict=True))
    return [[t[0] for t in side] for side in by_side], [[t[1] for t in side] for side in by_side]


def clock(stock: Sequence[float], ours: Sequence[float]) -> Clock:
    return Clock(
        stock=round(statistics.median(stock), 3),
        ours=round(statistics.median(ours), 3),
        spread=(_spread(stock), _spread(ours)),
    )


def _spread(samples: Sequence[float]) -> float:
    if len(samples) < 2:
        return 0.0
    low, median, high = statistics.quantiles(samples, method="inclusive")
    return round((high - low) / 2 / median, 4)


def _repeat(calls: Calls, count: int) -> None:
    for call in itertools.islice(itertools.cycle(calls), count):
        call()


def _eager_time(calls: Calls, count: int) -> tuple[float, float]:
    _, issued, done = eager_time(functools.partial(_repeat, calls, count))
    return issued / count, done / count


def _replay_times(
    graphs: Sequence[Any], rounds: int, flush: bool, rest: float = 0.0
) -> list[list[float]]:
    """Events stay outside the graphs, as ROCm requires."""
    ballast = _ballast(torch.cuda.current_device())
    events: list[list[Any]] = [[] for _ in graphs]
    for graph in graphs:
        graph.replay()  # the first replay uploads the graph
    keep_busy(HEAD_START_MICROSECONDS)
    for _ in range(rounds):
        for graph, pairs in zip(graphs, events, strict=True):
            start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
            if rest:
                keep_busy(max(rest, HEAD_START_MICROSECONDS))
            # Either keeps the device busy while the host enqueues the replay.
            _ = ballast.sum() if flush else graph.replay()
            start.record()
            graph.replay()
            end.record()
            pairs.append((start, end))
    synchronize()
    return [[start.elapsed_time(end) * 1e3 for start, end in pairs] for pairs in events]


@functools.cache
def _ballast(device: int) -> torch.Tensor:
    return torch.zeros(cold_bytes(device) // 4, dtype=torch.float32, device=device)


@functools.cache
def _pool() -> torch.cuda.CUDAGraph:
    """A graph that keeps one memory pool alive for all the others."""
    return capture(lambda: torch.zeros(1, device="cuda"), torch.cuda.graph_pool_handle())[0]
