"""Writes evidence with chosen timings, in docs/dataset.md's format, and asks what it chooses."""

import json

from fib_apply import ops
from fib_apply.adapters.base import Call, Form
from fib_apply.evidence.records import CHECKS, installed_versions
from fib_apply.evidence.table import Table
from fib_apply.hardware import CPU_INDEX
from fib_apply.kernels.launch.catalog import kernels
from fib_apply.ops.sizes import Size
from tests.builders.solutions import returning

NORM = {
    "op": {"kind": "rmsnorm", "dtype": "bfloat16", "hidden_size": 128, "eps": 1e-6},
    "form": ["rmsnorm", [], "cuda"],
}
DECODE = {
    "op": {"kind": "gqa_paged_decode", "dtype": "bfloat16", "num_qo_heads": 4, "num_kv_heads": 2}
    | {"head_dim": 64, "page_size": 4, "layout": "NHD", "window_left": -1, "soft_cap": 0.0},
    "form": ["batch_decode", [], "cuda-cores"],
}
GPU, KERNEL = "cpu-4cu-0gib", "fib_apply.rmsnorm"
OLD, NEW = "2026-01-01T00:00:00+00:00", "2026-02-01T00:00:00.000001+00:00"


class Dataset:
    def __init__(self, root):
        self.root, self.digests = root, {name: each.digest for name, each in kernels().items()}
        self.file = root / "evidence" / "any" / "measured.jsonl"

    def add(self, solution):
        path = self.root / "solutions" / f"{solution.name}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(solution.model_dump_json())
        self.digests[solution.name] = solution.digest

    def measure(self, name, *sizes, device=2, host=2, spread=0.0, libs=None, **changes):
        """A size is rows, or (rows, mean length[, longest]). Clocks are given as speedups.

        `device=None` is a failure. A name that is not known yet becomes a solution.
        """
        if name not in self.digests:
            self.add(returning(name, f"x  # {name}"))
        status = changes.pop("status", "PASSED" if device else "INCORRECT_NUMERICAL")
        clocks = {
            clock: {"stock": 10, "ours": 10 / ratio, "spread": [spread, spread]}
            for clock, ratio in ({"device": device, "host": host} if device else {}).items()
        }
        for size in sizes:
            rows, *lengths = size if isinstance(size, tuple) else (size, 1)
            evidence = {"version": 1, **NORM, "gpu": GPU, "digest": self.digests[name]}
            evidence |= {"sweep": OLD, "rows": rows, "length": lengths[0], "longest": lengths[-1]}
            evaluation = {
                "status": status,
                "environment": {"hardware": "CPU", "libs": installed_versions() | (libs or {})},
                "timestamp": OLD,
                **({"correctness": {}, "performance": {}} if status == "PASSED" else {}),
                "fib_apply": evidence | {"checks": CHECKS} | clocks | changes,
            }
            workload = {"uuid": str(size), "axes": {"batch_size": rows}, "inputs": {}}
            trace = {"definition": "any", "workload": workload, "solution": name}
            self.append(json.dumps(trace | {"evaluation": evaluation}))

    def append(self, line):
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with open(self.file, "a") as file:
            print(line, file=file)


def chooser(dataset, margin=1.02, op=NORM["op"], form=NORM["form"]):
    """A function from a size to its choice. It reads the evidence once."""
    table, op = Table(dataset.root, margin), ops.from_constants(op)
    form = Form(form[0], tuple(form[1]), form[2])
    return lambda *size: table.choose(Call(op, form, Size(*size), CPU_INDEX))


def names_in(choice):
    """The eager choice and the captured one."""
    return tuple(each and each.name for each in choice)


def eager(dataset, *rows, **options):
    choose = chooser(dataset, **options)
    return [names_in(choose(each))[0] for each in rows]
