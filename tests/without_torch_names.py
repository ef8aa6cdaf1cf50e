"""Usage: without_torch_names.py TASK NAME...

For each name, a forked child deletes it from torch and does the task. It prints one line of JSON:
the task's result, and what fib_apply has logged.
"""

import contextlib
import importlib
import io
import json
import logging
import operator
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch


@contextlib.contextmanager
def deleted(name):
    """Only while fib_apply looks: a torch that had dropped a name would not itself use it."""
    path, _, attribute = name.rpartition(".")
    with contextlib.ExitStack() as undo:
        if name:
            owner = operator.attrgetter(path)(torch)
            undo.callback(setattr, owner, attribute, getattr(owner, attribute))
            if isinstance(owner, type):  # it may be inherited from a class in C
                setattr(owner, attribute, Absent())
            else:
                delattr(owner, attribute)
        yield


class Absent:
    def __get__(self, *_):
        raise AttributeError


def serve():
    """Which of three kinds of call are substituted. All must be right."""
    import fib_apply
    from tests.records import SCALE, ones
    from tests.substitution import normal, substituting

    x, weight = normal(2, 64), normal(64, 64, scale=0.1)
    with substituting():
        normed = sys.modules["flashinfer"].rmsnorm(x, weight[0])
        product = torch.nn.functional.linear(x, weight)
    expected = x.double() / x.double().square().mean(-1, keepdim=True).sqrt() * weight[0]
    torch.testing.assert_close(normed, expected.bfloat16())
    torch.testing.assert_close(product, (x.double() @ weight.double().T).bfloat16())
    with fib_apply.enable_apply():
        assert fib_apply.apply(SCALE.name, (ones(2), 3.0), fallback=torch.mul).equal(3 * ones(2))
    return sorted(name for name, each in fib_apply.stats()["adapters"].items() if each["hits"])


def gpu_build():
    """Whether flashinfer is patched."""
    from fib_apply.adapters.base import adapters
    from fib_apply.bench.harness import timing
    from fib_apply.dispatch import active, fusion

    timing.keep_busy(1)
    fusion.follows(adapters()["rmsnorm"], SimpleNamespace(device=0))
    active.once_a_gpu_is_used(list)
    return "fib_apply" in Path(sys.modules["flashinfer"].rmsnorm.__code__.co_filename).parts


def doctor():
    from fib_apply.cli import main

    def printed(*options):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            main(["doctor", *options])
        return text.getvalue()

    return printed(), json.loads(printed("--json"))


def main(task, *names):
    import fib_apply
    from fib_apply import cpu_backend, settings

    fib_apply.uninstall()
    cpu_backend.install()
    for module in (
        "flashinfer",
        "fib_apply.data",
        "fib_apply.kernels.launch.catalog",
    ):  # once for all
        importlib.import_module(module)
    settings.SHIPPED_DATASET = Path("absent")  # reading it takes seconds
    assert "fib_apply.torch_internals" not in sys.modules
    os.environ["FIB_PATCH_TORCH"] = "1"
    if task == "gpu_build":
        torch.version.cuda, torch.backends.cuda.is_built = "12.8", lambda: True
        torch._C._cuda_isCurrentStreamCapturing, torch._C._cuda_getCurrentRawStream = bool, int
        torch.cuda._sleep = int
    logging.getLogger("fib_apply").addHandler(logging.StreamHandler(log := io.StringIO()))
    for name in names:
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0, name
            continue
        with deleted(name):
            import fib_apply.torch_internals
        fib_apply.install()
        result = globals()[task]()
        print(json.dumps([result, log.getvalue().splitlines()]), flush=True)
        os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
