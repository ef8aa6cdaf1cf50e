"""Moves the compiling and tuning of other people's Triton kernels off the calling thread.

Triton calls a hook before it compiles. Ours abandons the solution's call, as a failure would, and
has the compile server build that very specialisation. An autotuner is given the choices that it
made under `run`, and so times nothing.
"""

import functools
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import triton
import wrapt

from fib_apply.errors import Priority
from fib_apply.kernels.launch import background, compile_server, precompile, dry_run
from fib_apply.kernels.launch.launcher import settle_cache_key
from fib_apply.kernels.launch.origin import Origin, require_done, running

_tuners: dict[str, set[Any]] = defaultdict(set)  # those that have timed, by solution


class _Hook:
    def __init__(self, earlier: Callable[..., Any] | None) -> None:
        self._earlier = earlier

    def __call__(self, **facts: Any) -> Any:
        if (origin := running.origin) and not origin.may_wait:
            _require_built(origin, facts["fn"], facts["compile"]["specialization_data"])
        return self._earlier and self._earlier(**facts)


def watch() -> None:
    """The application's own kernels and autotuners are passed on."""
    knobs, tuner = triton.knobs.runtime, triton.runtime.Autotuner
    if not isinstance(knobs.jit_cache_hook, _Hook):
        knobs.jit_cache_hook = _Hook(knobs.jit_cache_hook)
    if not isinstance(vars(tuner)["_bench"], wrapt.FunctionWrapper):
        wrapt.wrap_function_wrapper(tuner, "_bench", _time)


def choices(digest: str) -> dict[str, int]:
    """Of a solution's autotuners: by a kernel's name and its key's numbers, which configuration."""
    return {
        " ".join([tuner.base_fn.__name__, *map(str, _numbers(key))]): tuner.configs.index(config)
        for tuner in _tuners[digest]
        for key, config in tuner.cache.items()
        if config in tuner.configs
    }


def _time(timed: Any, tuner: Any, args: Any, options: dict[str, Any]) -> Any:
    if (origin := running.origin) is None:
        return timed(*args, **options)
    tuner.cache_results = False  # which would store made-up times, or keep `run` from a choice
    if origin.tuned is None:
        dry_run.put_off()
        _tuners[origin.digest].add(tuner)
        return timed(*args, **options)
    given = {**tuner.nargs, **options}
    key = _numbers(given[name] for name in tuner.keys if name in given)
    return [_distance(origin.tuned, tuner, options["config"], key)]


def _distance(tuned: Mapping[str, int], tuner: Any, config: Any, key: list[float]) -> float:
    """To the nearest key for which `run` chose `config`."""
    distances = [math.inf]
    for text, number in tuned.items():
        name, *theirs = text.split()
        if name == tuner.base_fn.__name__ and tuner.configs[number : number + 1] == [config]:
            pairs = zip(key, map(float, theirs), strict=False)
            distances.append(sum(abs(math.asinh(a) - math.asinh(b)) for a, b in pairs))
    return min(distances)


def _numbers(values: Iterable[Any]) -> list[float]:
    return [each + 0 for each in values if isinstance(each, int | float)]


def _require_built(origin: Origin, function: Any, specialisation: str) -> None:
    if _kernel(function.module, function.name) is not function.jit_function:
        raise RuntimeError(
            f"{function.name} is defined inside a function, so only a waiting call can compile it"
        )
    settle_cache_key(function.jit_function)
    work = functools.partial(_build, origin, function.module, function.name, specialisation)
    # If the build has failed, Triton now meets the error itself.
    require_done(background.submit(f"{origin.digest} {specialisation}", work, Priority.ASKED))


def _kernel(module: str, name: str) -> Any:
    """A module's kernel, from inside any autotuner or heuristic."""
    layer: Any = getattr(sys.modules.get(module), name, None)
    while isinstance(getattr(layer, "fn", None), triton.runtime.KernelInterface):
        layer = layer.fn
    return layer


def _build(origin: Origin, module: str, name: str, specialisation: str, target: Any) -> None:
    precompile.aim_at(target)
    origin.load()
    settle_cache_key(function := _kernel(module, name))
    compile_server.build_launcher(function.preload(specialisation), target)
