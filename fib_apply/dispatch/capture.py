"""Waiting for the GPU without spoiling a graph capture, in this thread or in another."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator

import torch

from fib_apply import hardware

RELAXED = 2  # cudaStreamCaptureModeRelaxed, and HIP's


@contextlib.contextmanager
def relaxed(device: int) -> Iterator[None]:
    """By default, a capture in any thread forbids every thread to wait for a stream."""
    if device == hardware.CPU_INDEX:
        yield
        return
    mode = ctypes.c_int(RELAXED)
    _exchange_mode()(ctypes.byref(mode))
    try:
        yield
    finally:
        _exchange_mode()(ctypes.byref(mode))


@contextlib.contextmanager
def aside(device: int) -> Iterator[None]:
    """In the midst of this thread's capture: work that runs now, and stays out of the graph."""
    with relaxed(device), torch.cuda.stream(stream := own_stream(device, "checking")):
        try:
            yield
        finally:
            stream.synchronize()


@functools.cache
def _exchange_mode() -> Callable[..., int]:
    return hardware.runtime_function("ThreadExchangeStreamCaptureMode")


@functools.cache
def own_stream(device: int, purpose: str) -> torch.cuda.Stream:
    """Not from torch's pool, which hands out the same few streams again: one may be capturing."""
    handle, non_blocking = ctypes.c_void_p(), 1
    create = hardware.runtime_function("StreamCreateWithFlags")
    with torch.cuda.device(device):
        if status := create(ctypes.byref(handle), non_blocking):
            raise RuntimeError(f"no stream could be made: error {status}")
    hardware.checking_streams.add(handle.value or 0)
    stream: torch.cuda.Stream = torch.cuda.ExternalStream(handle.value, device)  # type: ignore[no-untyped-call]
    return stream
