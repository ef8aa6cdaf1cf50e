"""Which processor a device is, as far as kernels and evidence care."""

import ctypes
import functools
import platform
from collections.abc import Callable
from dataclasses import dataclass

import torch

CPU_INDEX = -1  # what Tensor.get_device() says of a CPU tensor
ALIGNMENT = 16  # bytes: Triton builds another binary for an address that is not a multiple
BUFFER_LIMIT = 2**31 - 1  # bytes: on AMD, also for storage past this size
_CLOCK_RATE = 5  # hipDeviceAttributeClockRate: the peak, in kHz
checking_streams: set[int] = set()  # our own, which run only while the application waits


@dataclass(frozen=True)
class Gpu:
    arch: str  # "gfx942", "sm90", or "cpu" under Triton's interpreter
    compute_units: int
    memory_gib: int
    lanes: int
    name: str = ""
    megahertz: int = 0  # only where nothing else tells two models apart

    @property
    def model(self) -> str:
        """The identity in evidence. Not the marketing name, which depends on the install."""
        clock = f"-{self.megahertz}mhz" if self.megahertz else ""
        return f"{self.arch}-{self.compute_units}cu-{self.memory_gib}gib{clock}"


@functools.cache
def identify(index: int) -> Gpu:
    if index == CPU_INDEX:
        # A few pretend units, so that interpreted kernels still split their work.
        return Gpu("cpu", 4, 0, 32, f"CPU ({platform.machine()})")
    device = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        arch = device.gcnArchName.split(":")[0]
    else:
        arch = f"sm{device.major}{device.minor}"
    # Drivers reserve differing amounts, so one model's memory varies by some hundred MiB.
    memory_gib = 4 * round(device.total_memory / (4 << 30))
    kilohertz = ctypes.c_int()
    if arch == "gfx950":  # MI350X or MI355X. torch reports no clock on ROCm
        runtime_function("DeviceGetAttribute")(ctypes.byref(kilohertz), _CLOCK_RATE, index)
    size = (device.multi_processor_count, memory_gib, device.warp_size)
    return Gpu(arch, *size, device.name, kilohertz.value // 1000)


def runtime_function(name: str) -> Callable[..., int]:
    """One of CUDA's or HIP's, by its name after that prefix."""
    return _runtime()[("hip" if torch.version.hip else "cuda") + name]


@functools.cache
def _runtime() -> ctypes.CDLL:
    from fib_apply.torch_internals import extension

    return ctypes.CDLL(extension.__file__)  # whose symbols include those of torch's own runtime


def default_index() -> int:
    return torch.cuda.current_device() if torch.cuda.is_available() else CPU_INDEX


def torch_device(index: int) -> torch.device:
    return torch.device("cpu") if index == CPU_INDEX else torch.device("cuda", index)


def capturing(index: int) -> bool:
    return index != CPU_INDEX and torch.cuda.is_current_stream_capturing()
