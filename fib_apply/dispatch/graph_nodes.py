"""Looks at a graph while it is being captured, and gives one of its nodes another kernel."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from ctypes import byref, c_int, c_size_t, c_ulonglong, c_void_p
from typing import Any, NamedTuple

import torch

from fib_apply import hardware
from fib_apply.dispatch import capture

# Where the driver's current form of a function has a suffix. The runtime's forms would not take
# a kernel that Triton has loaded, and their parameters differ between releases.
_CUDA_V2 = ("StreamBeginCapture", "GraphKernelNodeGetParams", "GraphKernelNodeSetParams")


class Tip(NamedTuple):
    """While it stays equal, no stream has added to the graph, and this one has waited for none."""

    capture: int
    count: int  # type: ignore[assignment]
    last: tuple[int, ...]  # the nodes that the stream's next launch would follow


def tip(device: int) -> Tip:
    """Of the current stream, which is capturing."""
    status, number, graph, size, count = c_int(), c_ulonglong(), c_void_p(), c_size_t(), c_size_t()
    last = ctypes.POINTER(c_void_p)()
    answers = map(byref, (status, number, graph, last, size))
    _call("StreamGetCaptureInfo_v2", _stream(device), *answers)
    _call("GraphGetNodes", graph, None, byref(count))
    return Tip(number.value, count.value, tuple(last[n] for n in range(size.value)))


def replace(device: int, node: int, launch: Callable[[], object]) -> None:
    """Have `node` do what `launch` does, which is one kernel. After an error it is unchanged.

    The launch is captured apart and its node copied, so nothing here knows Triton's parameters.
    """
    with _captured(device, launch) as graph:
        source, count, parameters = c_void_p(), c_size_t(), (c_ulonglong * 64)()
        _call("GraphGetNodes", graph, None, byref(count))
        if count.value != 1:
            raise RuntimeError(f"it makes {count.value} launches")
        _call("GraphGetNodes", graph, byref(source), byref(count))
        _call("GraphKernelNodeGetParams", source, parameters)
        _call("GraphKernelNodeSetParams", c_void_p(node), parameters)


def replay_once(device: int, work: Callable[[], object]) -> None:
    """Capture `work` and run that graph, outside any capture of the application's."""
    with capture.aside(device), _captured(device, work, "replaying") as graph:
        runnable = c_void_p()
        _call("GraphInstantiateWithFlags", byref(runnable), graph, c_ulonglong(0))
        try:
            _call("GraphLaunch", runnable, _stream(device))
            torch.cuda.current_stream(device).synchronize()
        finally:
            _call("GraphExecDestroy", runnable)


@contextlib.contextmanager
def _captured(
    device: int, work: Callable[[], object], purpose: str = "copying"
) -> Iterator[c_void_p]:
    """By the driver alone: torch allows one capture at a time."""
    graph = c_void_p()
    with capture.relaxed(device):
        try:
            with torch.cuda.stream(capture.own_stream(device, purpose)):
                _call("StreamBeginCapture", _stream(device), capture.RELAXED)
                try:
                    work()
                finally:
                    _call("StreamEndCapture", _stream(device), byref(graph))
            yield graph
        finally:
            if graph:
                _call("GraphDestroy", graph)


def _stream(device: int) -> c_void_p:
    return c_void_p(torch.cuda.current_stream(device).cuda_stream)


def _call(name: str, *arguments: Any) -> None:
    if status := _function(name)(*arguments):
        raise RuntimeError(f"{name} gave error {status}")


@functools.cache
def _function(name: str) -> Callable[..., int]:
    if torch.version.hip:
        return hardware.runtime_function(name)
    return ctypes.CDLL("libcuda.so.1")[f"cu{name}{'_v2' * (name in _CUDA_V2)}"]
