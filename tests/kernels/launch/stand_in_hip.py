"""Triton's real AMD driver on a stand-in HIP library, which records what it is given.

Needs a C compiler and Python's headers, as Triton does. One process serves one architecture.
"""

import ctypes
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.amd import driver as amd

from fib_apply.kernels.aot.amd_report import ARCHITECTURES

ON_LAUNCH = ctypes.CFUNCTYPE(
    None,
    ctypes.c_void_p,
    ctypes.POINTER(ctypes.c_uint),
    ctypes.c_void_p,
    ctypes.POINTER(ctypes.c_void_p),
)


class Launched(NamedTuple):
    binary: int
    grid: tuple
    threads: int
    lds: int
    stream: int
    arguments: list[bytes]


class StandInHip:
    def __init__(self, arch, folder):
        path = _build(arch, folder)
        os.environ["TRITON_LIBHIP_PATH"] = str(path)
        self.gpu, self.stream = ARCHITECTURES[arch].gpu, 1
        self._library = ctypes.CDLL(str(path))
        driver = amd.HIPDriver()
        driver.get_current_device = lambda: 0
        driver.get_current_stream = lambda device: self.stream
        triton.runtime.driver.set_active(driver)

    @property
    def modules_loaded(self):
        return ctypes.c_size_t.in_dll(self._library, "modules_loaded").value

    def record(self, launches, action):
        """What reaches HIP during `action()`. `launches` tell the sizes of the arguments."""
        seen = []

        @ON_LAUNCH
        def on_launch(binary, sizes, stream, arguments):
            widths = _widths(launches[len(seen) % len(launches)])
            values = [ctypes.string_at(arguments[n], width) for n, width in enumerate(widths)]
            seen.append(Launched(binary, tuple(sizes[:3]), sizes[3], sizes[4], stream, values))

        hook = ctypes.c_void_p.in_dll(self._library, "on_launch")
        hook.value = ctypes.cast(on_launch, ctypes.c_void_p).value
        action()
        return seen


def _widths(launch):
    scalars = [value for value in launch.scalars if value is not None]  # which Triton leaves out
    wide = [isinstance(value, int) and not -(2**31) <= value < 2**31 for value in scalars]
    return [8] * len(launch.tensors) + [8 if is_wide else 4 for is_wide in wide]


def _build(arch, folder):
    path = Path(folder, "libamdhip64.so")
    command = ["cc", "-shared", "-fPIC", Path(__file__).with_suffix(".c"), "-o", path]
    command += [f"-I{amd.include_dirs[0]}", f'-DARCH="{arch}"', f"-DLDS={ARCHITECTURES[arch].lds}"]
    if "hipDeviceProp_tR0000" in Path(amd.__file__).with_suffix(".c").read_text():
        command.append("-DOLD_PROPERTIES")
    subprocess.run(command, check=True)
    return path
