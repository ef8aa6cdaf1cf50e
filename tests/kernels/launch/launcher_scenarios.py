"""What `test_launcher` does in a process with a stand-in HIP. Each returns what it observed."""

import dataclasses
import functools
import gc
import weakref
from typing import NamedTuple
from unittest import mock

import torch
from triton.backends.amd.driver import HIPLauncher
from triton.compiler import CompiledKernel
from triton.runtime import JITFunction, OutOfResources

from fib_apply import hardware
from fib_apply.errors import Declined
from fib_apply.kernels.aot import trials
from fib_apply.kernels.launch import launcher
from fib_apply.ops.sizes import Case
from tests.cli import faulty_kernels
from tests.kernels.launch.stand_in_hip import StandInHip

hip = None


class Outcome(NamedTuple):
    bound: list  # what reached HIP from `bind`'s launcher
    ordinary: list | None  # and from `kernel[grid]`, unless the call was declined
    declined: str | None
    went_through_jit: bool
    went_through_python_half: bool  # of Triton's launcher
    modules_loaded: int  # by the call, as opposed to by `bind`


def start(arch, folder):
    global hip
    hip = StandInHip(arch, folder)


def usual_trial(arch, kind, large=False):
    """The default configuration on an op's most usual problem."""
    return next(t for t in trials.trials(arch) if t.op.kind == kind and t.large == large)


def _launches(kind, large=False):
    trial = usual_trial(hip.gpu.arch, kind, large)
    return trial.launches(hip.gpu, trial.placed(trial.inputs()))[0]


def _bind(kind):
    launches = _launches(kind)
    for launch in launches:
        launch.kernel.device_caches.clear()  # so that it is loaded anew
    launcher._binaries.clear()
    return launcher.bind(launches), launches


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def _call(bound, launches, tensors):
    declined, loaded = None, hip.modules_loaded

    def call():
        nonlocal declined
        try:
            bound(*tensors)
        except Declined as reason:
            declined = str(reason)

    def call_ordinarily():
        for launch in launches:
            dataclasses.replace(launch, tensors=tensors).run()

    with spy(JITFunction, "run") as jit, spy(HIPLauncher, "__call__") as python_half:
        seen = hip.record(launches, call)
    loaded = hip.modules_loaded - loaded
    ordinary = None if declined else hip.record(launches, call_ordinarily)
    return Outcome(seen, ordinary, declined, jit.called, python_half.called, loaded)


def other_tensors(kind, sizes):
    """Bind, then call with fresh tensors of each size of storage, each on another stream."""
    bound, launches = _bind(kind)
    outcomes = []
    for large in sizes:
        hip.stream += 1
        outcomes.append(_call(bound, launches, _launches(kind, large)[0].tensors))
    return outcomes


def other_sizes(kind, steps):
    """Bind with other grids and scalars, then call each. Also counts what the binding redid."""
    launches = _bind(kind)[1]
    sizes = [
        [
            dataclasses.replace(x, grid=(n, 2, 1), scalars=[each + step for each in x.scalars])
            for x in launches
        ]
        for n, step in enumerate(steps, 3)
    ]
    asking = mock.Mock()
    with spy(launcher, "_maker") as writing, spy(JITFunction, "run") as looking_up:
        bound = [launcher.bind(each, asking) for each in sizes]
    pairs = zip(bound, sizes, strict=True)
    redone = sum(each.call_count for each in (asking, writing, looking_up))
    return [_call(each, own, own[0].tensors) for each, own in pairs], redone


def other_rows(kind, counts):
    """Bind once. Each call is held against the launches that the kernel makes for its rows."""
    bound, trial = _bind(kind)[0], usual_trial(hip.gpu.arch, kind)
    trials = (dataclasses.replace(trial, case=Case(rows)) for rows in counts)
    groups = [each.launches(hip.gpu, each.placed(each.inputs()))[0] for each in trials]
    calls = (functools.partial(bound, supply=mock.Mock(return_value=x[0].scalars)) for x in groups)
    return [_call(call, own, own[0].tensors) for call, own in zip(calls, groups, strict=True)]


def supplied_scalars(kind, scalars):
    """Returns the outcome, and how often `supply` is called when a tensor is misaligned."""
    bound, launches = _bind(kind)
    supply, (first, *others) = mock.Mock(return_value=scalars), launches[0].tensors
    bound = functools.partial(bound, supply=supply)
    moved = first.new_empty(1 + first.numel())[1:].view_as(first)
    _call(bound, launches, [moved, *others])
    calls = supply.call_count
    launches = [dataclasses.replace(launch, scalars=scalars) for launch in launches]
    return _call(bound, launches, [first, *others]), calls


def each_tensor_moved(kind, elements):
    """Call with one tensor at a time lying `elements` into its storage."""
    bound, launches = _bind(kind)
    outcomes = []
    for position, tensor in enumerate(launches[0].tensors):
        tensors = list(launches[0].tensors)
        tensors[position] = tensor.new_empty(elements + tensor.numel())[elements:].view_as(tensor)
        outcomes.append(_call(bound, launches, tensors))
    return launches[0].specialised, outcomes


def at_the_buffer_limit(kind):
    """Call with a first tensor whose storage is just under 2 GiB, then exactly that."""
    bound, launches = _bind(kind)
    first, *others = launches[0].tensors
    outcomes = []
    for size in (2**31 - 1, 2**31):
        tensor = first.new_empty(0).set_(torch.UntypedStorage(size), 0, first.shape)
        outcomes.append(_call(bound, launches, [tensor, *others]))
    return outcomes


def under_capture(kind):
    """Call with the size of storage that was bound, then with the other."""
    bound, launches = _bind(kind)
    with mock.patch.object(hardware, "capturing", return_value=True):
        return [_call(bound, launches, _launches(kind, x)[0].tensors) for x in (False, True)]


def _with_an_extra_argument(self, grid):
    self._init_handles()

    def runner(*arguments, stream=None):
        head = (*grid, stream, self.function, self.packed_metadata, None, None, None)
        self.run(*head, "extra", *arguments)

    return runner


def _without_a_stream(self, grid):
    self._init_handles()
    return lambda *arguments: None


def _with_another_method(self, grid):
    self._init_handles()
    return lambda *arguments, stream=None: self.start(grid, stream, arguments)


OTHER_INTERFACES = {
    "extra argument": _with_an_extra_argument,
    "no stream": _without_a_stream,
    "another method": _with_another_method,
}


def other_interface(kind, name):
    with mock.patch.object(CompiledKernel, "__getitem__", OTHER_INTERFACES[name]):
        bound, launches = _bind(kind)
        return _call(bound, launches, _launches(kind)[0].tensors)


def with_another_python_half(kind):
    """One that makes an argument anew for each call, as it would scratch memory."""
    stock = HIPLauncher.__call__

    def call(self, *arguments):
        stock(self, *(float(str(x)) if isinstance(x, float) else x for x in arguments))

    with mock.patch.object(HIPLauncher, "__call__", call):
        bound, launches = _bind(kind)
        return _call(bound, launches, _launches(kind)[0].tensors)


def with_too_much_lds():
    """The error of binding two launches, of which the second cannot be loaded."""
    tensors = tuple(torch.zeros(65536, dtype=torch.bfloat16) for _ in range(2))
    launches = [
        launcher.Launch(function, (1, 1, 1), tensors, 2, (), {}, {"num_warps": 16})
        for function in (faulty_kernels.copies, faulty_kernels.gathers)
    ]
    try:
        launcher.bind(launches)
    except OutOfResources as error:
        return str(error)


def tensors_kept_alive(kind):
    _bound, launches = _bind(kind)
    references = [weakref.ref(tensor) for tensor in launches[0].tensors]
    del launches
    gc.collect()
    return sum(reference() is not None for reference in references)


def parameter_roles():
    """For each launch of each trial: its parameters' roles, as declared and as it passes them."""
    roles = {}
    for trial in trials.trials(hip.gpu.arch, everything=True):
        for launch in [] if trial.large else trial.launches(hip.gpu, trial.inputs())[0]:
            passed = ["specialised"] * launch.specialised
            passed += ["exempt"] * (len(launch.tensors) - launch.specialised)
            passed += ["float" if isinstance(x, float) else "exempt" for x in launch.scalars]
            passed += ["constant"] * len(launch.constants)
            absent = {name for name, value in launch.constants.items() if value is None}
            for parameter, role in zip(launch.kernel.params, passed, strict=True):
                # Triton never specialises on a float, and always takes None for a constant.
                if role != "float" and parameter.name not in absent:
                    name = f"{launch.kernel.__name__}.{parameter.name}"
                    roles.setdefault(name, set()).update([role, _declared(parameter)])
    return roles


def _declared(parameter):
    if parameter.is_constexpr:
        return "constant"
    return "exempt" if parameter.do_not_specialize else "specialised"
