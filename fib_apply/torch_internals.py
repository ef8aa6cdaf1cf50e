"""Every private name of torch that fib_apply uses, since any release may take one away.

Each export is torch's own object, so that a call costs no Python frame. In place of a missing name
stands a function that raises `Declined`, and the feature that needs the name stays off.
"""

import enum
import functools
import operator
from typing import Any

import torch

from fib_apply.errors import Declined
from fib_apply.log import warn_once


class Feature(enum.Enum):
    """What needs a name. The value says what happens without it."""

    ADAPTERS = "all adapted calls run unmodified"
    LINEAR = "torch's linear runs unmodified"
    SOLUTIONS = "a dataset's own solutions are not used"
    CUSTOM_OPS = "calls inside torch.compile run unmodified"
    FUSION = "captured calls are not fused"
    EARLY_BUILDS = "kernels are built only once they are called"
    BENCHMARK_DELAY = "benchmarks cannot delay the GPU, which checks streams and steadies timings"


GPU_BUILD = bool(torch.backends.cuda.is_built())  # type: ignore[no-untyped-call]
missing: dict[str, Feature] = {}


def available(feature: Feature) -> bool:
    """Whether this torch has all that `feature` needs. If not, that is logged once."""
    names = [name for name, each in missing.items() if each is feature]
    if names:
        warn_once(
            f"torch {torch.__version__} has no {', '.join(names)}, so {feature.value}. "
            "Upgrade fib_apply, or use another release of torch."
        )
    return not names


def require(feature: Feature) -> None:
    if not available(feature):
        raise Declined("torch lacks a private name that fib_apply needs")


def _find(path: str, feature: Feature = Feature.ADAPTERS) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        missing[f"torch.{path}"] = feature
        return lambda *_, **__: require(feature)


def _find_for_gpu(path: str, feature: Feature = Feature.ADAPTERS, on_cpu: Any = None) -> Any:
    return _find(path, feature) if GPU_BUILD else on_cpu


def _reader(path: str, feature: Feature = Feature.ADAPTERS) -> Any:
    """Reads the attribute that `path` ends in, from any object of its owner's kind."""
    _find(path, feature)
    return operator.attrgetter(path.rpartition(".")[2])


extension = torch._C  # the compiled module, without which torch itself cannot be imported

TensorGuards = _find("_C._dynamo.guards.TensorGuards")
DisableTorchFunction = _find("_C.DisableTorchFunction")
is_zero_tensor = _find("Tensor._is_zerotensor")
version_of = _reader("Tensor._version")
storage_handle = _reader("UntypedStorage._cdata")
storage_use_count = _find("_C._storage_Use_Count")  # takes a `storage_handle`
schema_of = _reader("ops.aten.linear.default._schema")
empty_strided_cuda = _find_for_gpu("_C._dynamo.guards._empty_strided_cuda")
is_capturing = _find_for_gpu("_C._cuda_isCurrentStreamCapturing", on_cpu=bool)
current_raw_stream = _find_for_gpu("_C._cuda_getCurrentRawStream", on_cpu=int)

DispatchKey = _find("_C.DispatchKey", Feature.LINEAR)
linear_at_key = _find("ops.aten.linear.default._op_dk", Feature.LINEAR)
compiled_operator = _reader("ops.aten.linear.default._op", Feature.LINEAR)
has_kernel_at_key = _find("_C._dispatch_has_kernel_for_dispatch_key", Feature.LINEAR)
dispatch_mode_count = _find("_C._len_torch_dispatch_stack", Feature.LINEAR)
destroy_library = _find("library.Library._destroy", Feature.LINEAR)
FrameAction = _find("_C._dynamo.eval_frame._FrameAction", Feature.LINEAR)
FrameExecStrategy = _find("_C._dynamo.eval_frame._FrameExecStrategy", Feature.LINEAR)
set_code_exec_strategy = _find("_C._dynamo.eval_frame.set_code_exec_strategy", Feature.LINEAR)
forward_ad_level = functools.partial(
    _reader("autograd.forward_ad._current_level", Feature.LINEAR), torch.autograd.forward_ad
)

is_autocasting = _find("_C._is_any_autocast_enabled", Feature.SOLUTIONS)
DisableAutocast = _find("_C._DisableAutocast", Feature.SOLUTIONS)
has_function_mode = _find("_C._is_torch_function_mode_enabled", Feature.SOLUTIONS)
current_function_mode = _find("overrides._get_current_function_mode", Feature.SOLUTIONS)

CustomOpDef = _find("_library.custom_ops.CustomOpDef", Feature.CUSTOM_OPS)
storage_at = _find("_C._construct_storage_from_data_pointer", Feature.FUSION)
on_gpu_start = _find_for_gpu("cuda._lazy_call", Feature.EARLY_BUILDS)
gpu_sleep = _find_for_gpu("cuda._sleep", Feature.BENCHMARK_DELAY)


def collective_timeout() -> float | None:
    """The shortest of any process group's, in seconds. None if this torch does not tell."""
    try:
        groups: Any = torch.distributed.distributed_c10d._world.pg_map
        backends = [each._get_backend(kind) for each in groups for kind in each._device_types]
        return float(min(each.options._timeout.total_seconds() for each in backends))
    except (AttributeError, RuntimeError, ValueError):
        return None
