"""Small records of each kind."""

from fib_apply.data import Definition, Solution, Trace, TraceSet

DEFINITION = {
    "name": "gather",
    "op_type": "lookup",
    "axes": {"rows": {"type": "var"}, "width": {"type": "const", "value": 8}},
    "inputs": {
        "x": {"shape": ["rows", "width"], "dtype": "bfloat16"},
        "indices": {"shape": ["rows"], "dtype": "int32"},
        "alpha": {"shape": None, "dtype": "float32"},
    },
    "outputs": {"y": {"shape": ["rows", "width"], "dtype": "bfloat16"}},
    "reference": "raise SystemExit\ndef run(x, indices, alpha):\n    return x[indices] * alpha\n",
}
SPEC = {"language": "python", "target_hardware": ["cpu"], "entry_point": "main.py::run"}
SOLUTION = {
    "name": "fast",
    "definition": "gather",
    "author": "ada",
    "spec": SPEC,
    "sources": [{"path": "main.py", "content": "raise SystemExit"}],
}
WORKLOAD = {"uuid": "w", "axes": {"rows": 4}, "inputs": {"x": {"type": "random"}}}
EVALUATION = {
    "status": "PASSED",
    "environment": {"hardware": "cpu"},
    "timestamp": "2026-01-01T00:00:00",
    "correctness": {},
    "performance": {"latency_ms": 1.0, "speedup_factor": 2.0},
}
TRACE = {"definition": "gather", "workload": WORKLOAD, "solution": "fast", "evaluation": EVALUATION}


def definition(**changes):
    return Definition(**DEFINITION | changes)


def solution(**changes):
    return Solution(**SOLUTION | changes)


def workload_trace(**changes):
    return Trace(definition="gather", workload=WORKLOAD | changes)


def result(rows=4, **changes):
    workload = WORKLOAD | {"axes": {"rows": rows}}
    return Trace(**TRACE | {"workload": workload, "evaluation": EVALUATION | changes})


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def dataset_in(root):
    """With the definition, and nothing else."""
    dataset = TraceSet.from_path(root)
    dataset.add_definition(definition())
    return dataset


def contents(root):
    """The files in a dataset's folders, and so without its lock."""
    paths = (path for path in root.glob("*/**/*") if path.is_file())
    return {path.relative_to(root): path.read_bytes() for path in paths}
