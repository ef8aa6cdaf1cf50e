"""Launches a Triton kernel without `kernel[grid]`'s 10 µs or more of argument binding."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
import triton
import wrapt

from fib_apply import hardware
from fib_apply.errors import Declined
from fib_apply.hardware import ALIGNMENT, BUFFER_LIMIT
from fib_apply.kernels.launch.shortcut import Variable, shortcut, source_of

Config = Mapping[str, int]
Grid = tuple[int, int, int]
Launcher = Callable[..., None]
BeforeLoad = Callable[[Sequence["Launch"]], None]

TRITON_OPTIONS = (
    *("num_warps", "num_stages", "maxnreg"),
    *("waves_per_eu", "kpack", "matrix_instr_nonkdim"),
)
# Triton unloads a binary that nothing refers to, whatever launchers and graphs hold its handle.
_loaded: set[Any] = set()
_binaries: dict[Hashable, Any] = {}  # by `_specialisation`, which is far quicker than Triton's own
_makers: dict[Hashable, Callable[..., Launcher] | None] = {}


@dataclass(frozen=True)
class Launch:
    """One launch. The kernel's parameters are its tensors, then its scalars, then its constants."""

    kernel: Any
    grid: Grid
    tensors: Sequence[torch.Tensor]
    specialised: int  # how many leading tensors Triton specialises on; the kernel exempts the rest
    scalars: Sequence[float]
    constants: Mapping[str, Any]
    config: Config
    varying: bool = False  # whether each call supplies the scalars anew

    @property
    def keywords(self) -> dict[str, Any]:
        options = {name: self.config[name] for name in TRITON_OPTIONS if name in self.config}
        if self.config.get("pdl"):
            options["launch_pdl"] = True
        # Stated, since Triton warns that its default will change.
        return {**self.constants, **options, "enable_fp_fusion": True}

    def run(self) -> None:
        """Launch the ordinary way."""
        settle_cache_key(self.kernel)
        self.kernel[self.grid](*self.tensors, *self.scalars, **self.keywords)


@dataclass(frozen=True, kw_only=True)
class LaunchByRows(Launch):
    """Once bound, it takes any rows in its first tensor. All of a group are so, or none."""

    grid_at: Callable[[int], Grid]


def _rules(launches: Sequence[Launch]) -> list[Callable[[int], Grid]]:
    return [step.grid_at for step in launches if isinstance(step, LaunchByRows)]


def bind(launches: Sequence[Launch], before_load: BeforeLoad = lambda _: None) -> Launcher:
    """Build and load `launches`, which share their tensors. Returns `launch(*tensors)`.

    Scalars, constants and grids are fixed. The caller vouches that later tensors have the
    device, dtypes, shapes and strides of these; what else Triton specialises on is checked here.

    Varying launches share their scalars too. `launch` then takes `supply=`, a function that returns
    them, and calls it once nothing can be declined any more: it may advance a random generator.

    `before_load` hears of launches whose binaries are needed, and may raise to spare the wait.
    """
    examples = launches[0].tensors
    device = examples[0].get_device()
    if not isinstance(launches[0].kernel, triton.runtime.JITFunction):
        return _ordinary(launches)  # interpreted
    _require_aligned(examples[: launches[0].specialised])
    with torch.cuda.device(device):  # a negative index leaves the current device alone
        if on_amd():
            launch = _for_each_storage_size(launches, before_load)
        else:
            launch = _direct(launches, examples, before_load)
    return _on_device(launch, device) if torch.cuda.device_count() > 1 else launch


def _specialisation(step: Launch, tensors: Hashable) -> Hashable:
    """All that picks a binary: tensors are aligned or exempt, and of integers only the width."""
    widths = [
        (-(2**31) <= x < 2**31, x < 2**63) if type(x) is int else type(x) for x in step.scalars
    ]
    return step.kernel.fn, tensors, repr((step.keywords, widths))


def _direct(
    launches: Sequence[Launch], examples: Sequence[torch.Tensor], before_load: BeforeLoad
) -> Launcher:
    tensors = [(t.dtype, t.untyped_storage().nbytes() <= BUFFER_LIMIT) for t in examples]
    kinds = [_specialisation(step, (examples[0].get_device(), *tensors)) for step in launches]
    if not all(map(_binaries.__contains__, kinds)):
        before_load([replace(step, tensors=examples) for step in launches])
    for step, kind in zip(launches, kinds, strict=True):
        if kind not in _binaries:
            _binaries[kind] = _load(step, examples)
    binaries = tuple(map(_binaries.get, kinds))
    addresses = [*map(id, examples)]
    key = binaries, tuple(map(addresses.index, addresses)), launches[0].varying
    if key not in _makers:
        _makers[key] = _maker(launches, *key)
    if not (make := _makers[key]):
        return _ordinary(launches)
    scalars, rules = launches[0].scalars, _rules(launches)
    row = examples[0].shape[1:].numel()
    grids = functools.cache(lambda count: [x for rule in rules for x in rule(count // row)])
    fixed = (x for step in launches for x in (*step.grid, *step.scalars))
    return make(lambda: scalars, grids, *fixed)


def _maker(
    launches: Sequence[Launch], binaries: Sequence[Any], twins: Sequence[int], varying: bool
) -> Callable[..., Launcher] | None:
    """Takes grids and scalars, so that another size costs an application no compiling of Python.

    `twins` gives each operand's first place. One that is given twice is asked for its address once.
    """
    scope: dict[str, Any] = {"unaligned": _unaligned}
    supplied = [Variable(f"scalar{n}") for n in range(len(launches[0].scalars))]
    pointers = [Variable(f"pointer{n}") for n in range(len(twins))]
    # Written out, since loops and argument lists would cost a fifth of the whole launch.
    lines = [
        f"def launch({', '.join(f'tensor{n}' for n in range(len(twins)))}"
        f"{', supply=usual' * varying}):",
        *(
            f"pointer{n} = {f'pointer{at} if tensor{n} is tensor{at} else ' * (at < n)}"
            f"tensor{n}.data_ptr()"
            for n, at in enumerate(twins)
        ),
        f"if ({' | '.join(pointers[: launches[0].specialised])}) % {ALIGNMENT}: raise unaligned()",
        stream_line(scope),
        *[f"{', '.join(supplied)}, = supply()"] * varying,
    ]
    parameters, calls = ["usual", "grids"], []
    grids: list[Variable] = []
    for step, compiled in zip(launches, binaries, strict=True):
        own = [Variable(f"fixed{len(parameters) + n}") for n in range(3 + len(step.scalars))]
        parameters += own
        if isinstance(step, LaunchByRows):
            own[:3] = [Variable(f"grid{len(grids) + n}") for n in range(3)]
            grids += own[:3]
        named = step.kernel.arg_names[len(twins) + len(step.scalars) :]
        tail = (*(supplied if varying else own[3:]), *(step.constants[name] for name in named))
        examples = dict(zip(map(str, own), (*step.grid, *step.scalars), strict=True))
        calls.append(line_of(compiled, own[:3], (*pointers, *tail), scope, examples))
    if not all(calls):
        return None
    lines += [f"{', '.join(grids)} = grids(tensor0.numel())"] * bool(grids)
    body = "\n        ".join(lines + calls)
    exec(f"def make({', '.join(parameters)}):\n    {body}\n    return launch", scope)
    make: Callable[..., Launcher] = scope["make"]
    return make


def stream_line(scope: dict[str, Any]) -> str:
    driver = triton.runtime.driver.active
    return f"stream = {source_of(driver.get_current_stream, scope)}({driver.get_current_device()})"


def line_of(
    compiled: Any,
    grid: Sequence[Any],
    arguments: Sequence[Any],
    scope: dict[str, Any],
    examples: Mapping[str, Any] | None = None,
) -> str:
    """Source that launches a loaded binary on `stream`. Empty if this Triton is not recognised."""
    if not _recognised(compiled, grid):
        return ""
    _loaded.add(compiled)
    head = (*grid, Variable("stream"), compiled.function, compiled.packed_metadata)
    function, passed = shortcut(compiled.run, (*head, None, None, None, *arguments), examples)
    return source_of(function, scope) + source_of(passed, scope)


def settle_cache_key(function: Any, seen: tuple[int, ...] = ()) -> None:
    """Hash a JIT function's helpers before it, so that every process looks for the same binary.

    In Triton 3.6 its key holds a helper's constants only if that helper has been hashed already.
    """
    if getattr(function, "hash", "") is not None or id(function) in seen:
        return
    names, scope = function.fn.__code__.co_names, function.fn.__globals__
    named = [scope[name] for name in names if name in scope]
    modules = [vars(x) for x in named if isinstance(x, ModuleType) and "triton." not in x.__name__]
    for each in named + [module[name] for module in modules for name in names if name in module]:
        if type(each).__module__.startswith("triton."):
            settle_cache_key(each, (*seen, id(function)))
    function.cache_key  # noqa: B018


def _load(step: Launch, examples: Sequence[torch.Tensor]) -> Any:
    settle_cache_key(step.kernel)
    compiled = step.kernel.warmup(*examples, *step.scalars, grid=step.grid, **step.keywords)
    compiled[step.grid]  # loads the binary, so that no launch fails after another has written
    _loaded.add(compiled)
    return compiled


def _recognised(compiled: Any, grid: Sequence[Any]) -> bool:
    """Whether Triton itself passes a compiled kernel the arguments that `_direct` would."""
    seen: list[Any] = []

    class Recorder(wrapt.ObjectProxy):  # type: ignore[type-arg]
        def run(self, *arguments: Any) -> None:
            seen.extend(arguments)

        def launch_metadata(self, *arguments: Any) -> None:
            return None

    stream, argument = object(), object()
    try:
        type(compiled).__getitem__(Recorder(compiled), grid)(argument, stream=stream)
        head = [*grid, stream, compiled.function, compiled.packed_metadata, None]
    except (AttributeError, TypeError):
        return False
    return seen[:7] == head and seen[9:] == [argument]  # two profiling hooks lie between


def _for_each_storage_size(launches: Sequence[Launch], before_load: BeforeLoad) -> Launcher:
    examples = launches[0].tensors
    specialised = launches[0].specialised
    # Keep no example alive: one of them may be a whole KV cache.
    launches = [replace(launch, tensors=()) for launch in launches]
    variants: dict[tuple[bool, ...], Launcher] = {}

    def variant(tensors: Sequence[torch.Tensor]) -> Launcher:
        small = tuple([t.untyped_storage().nbytes() <= BUFFER_LIMIT for t in tensors[:specialised]])
        if small not in variants:
            if hardware.capturing(tensors[0].get_device()):
                raise Declined("first seen under graph capture")
            _require_aligned(tensors[:specialised])
            variants[small] = _direct(launches, tensors, before_load)
        return variants[small]

    variant(examples)
    return lambda *tensors, **supply: variant(tensors)(*tensors, **supply)


def _ordinary(launches: Sequence[Launch]) -> Launcher:
    specialised = launches[0].specialised
    steps = [(step.kernel, step.grid, step.scalars, step.keywords) for step in launches]
    rules = _rules(launches)

    def launch(*tensors: torch.Tensor, supply: Callable[[], Sequence[float]] | None = None) -> None:
        _require_aligned(tensors[:specialised])
        supplied = supply() if supply else None
        for number, (kernel, grid, scalars, keywords) in enumerate(steps):
            run = kernel[rules[number](len(tensors[0])) if rules else grid]
            run(*tensors, *(supplied or scalars), **keywords)

    return launch


def _on_device(launch: Launcher, device: int) -> Launcher:
    def guarded(*tensors: torch.Tensor, **supply: Any) -> None:
        if torch.cuda.current_device() == device:
            return launch(*tensors, **supply)
        with torch.cuda.device(device):
            return launch(*tensors, **supply)

    return guarded


def on_amd() -> bool:
    return _is_hip(triton.runtime.driver.active)


@functools.cache
def _is_hip(driver: Any) -> bool:
    return bool(driver.get_current_target().backend == "hip")


def _require_aligned(tensors: Sequence[torch.Tensor]) -> None:
    if any(tensor.data_ptr() % ALIGNMENT for tensor in tensors):
        raise _unaligned()


def _unaligned() -> Declined:
    return Declined(f"a tensor is not aligned to {ALIGNMENT} bytes")
