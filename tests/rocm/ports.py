"""Packages named `flashinfer` that are, or imitate, its ROCm port, and a process that imports one.

The port is not on PyPI. To test its real releases too, list their source trees:

    AMD_FLASHINFER_SOURCES=~/v0.5.3+amd.2:~/amd-integration pytest tests/rocm
"""

import importlib.util
import os
import sys
from pathlib import Path

ROCM = "7.1.0"
SOURCES = [
    Path(tree).expanduser()
    for tree in os.environ.get("AMD_FLASHINFER_SOURCES", "").split(os.pathsep)
    if tree
]
CUSTOM_OPS = "FLASHINFER_USE_TORCH_CUSTOM_OPS"

# Upstream's own modules, arranged as the port's 0.5.3 arranges them.
IMITATION = f"""
import os, sys
from . import utils

__version__ = "0.5.3+amd.2"
if os.environ["{CUSTOM_OPS}"] == "1":
    plain = utils.register_custom_op, utils.register_fake_op
    utils.register_custom_op = torch.library.custom_op
    utils.register_fake_op = torch.library.register_fake
    from . import norm
    utils.register_custom_op, utils.register_fake_op = plain

from .decode_rocm import BatchDecodeWithPagedKVCacheWrapper
from .norm import fused_add_rmsnorm, rmsnorm
from .prefill import BatchPrefillWithPagedKVCacheWrapper
from . import decode_rocm as decode

sys.modules["flashinfer.decode"] = decode
"""


def imitate(folder):
    upstream = Path(importlib.util.find_spec("flashinfer").origin).parent
    package = _link(folder, upstream, IMITATION)
    (package / "decode_rocm.py").symlink_to(upstream / "decode.py")


def assemble(folder, tree):
    """A source tree, with the files that its build would generate."""
    source = tree / "flashinfer"
    package = _link(folder, source, (source / "__init__.py").read_text(encoding="utf-8"))
    version = "__version__ = '0+source'\n"
    (package / "_version.py").write_text(version)
    (package / "__config__.py").write_text(version + "show = get_info = lambda key=None: False\n")
    # The port finds aiter's stand-in, and asks for its version.
    (installed := folder / "amd_aiter-0.1.0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: amd-aiter\nVersion: 0.1.0\n")


def _link(folder, source, root_text):
    package = folder / "flashinfer"
    package.mkdir()
    for entry in source.iterdir():
        if entry.name not in ("__init__.py", "__pycache__", "_version.py", "__config__.py"):
            (package / entry.name).symlink_to(entry)
    as_on_rocm = f"import torch\ntorch.version.hip = {ROCM!r}\n"
    (package / "__init__.py").write_text(as_on_rocm + root_text, encoding="utf-8")
    return package


def enter(folder, custom_ops):
    """Make this new process, and its children, import the package in `folder`, on the CPU."""
    (folder / ".info").mkdir()
    (folder / ".info" / "version").write_text(ROCM)
    os.environ.update(
        {CUSTOM_OPS: str(int(custom_ops))},
        PYTHONPATH=os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")])),
        ROCM_PATH=str(folder),
        FLASHINFER_WORKSPACE_BASE=str(folder),
        FLASHINFER_ROCM_ARCH_LIST="gfx942",
        PYTORCH_ROCM_ARCH="gfx942",
        CUDA_VISIBLE_DEVICES="",
        HIP_VISIBLE_DEVICES="",
        FIB_DATASET_PATH=str(folder / "dataset"),
        FIB_CACHE_PATH=str(folder / "cache"),
        FIB_MIN_SPEEDUP="0",  # an interpreted kernel is never the faster
    )
    sys.path.insert(0, str(folder))

    from fib_apply import cpu_backend

    cpu_backend.install()
