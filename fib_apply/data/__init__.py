"""FlashInfer-Trace records and datasets. Nothing in a dataset is executed here."""

from fib_apply.data.definition import AxisConst, AxisSpec, AxisVar, Definition, TensorSpec
from fib_apply.data.json_utils import (
    append_jsonl_file,
    load_json_file,
    load_jsonl_file,
    save_json_file,
    save_jsonl_file,
)
from fib_apply.data.reader import Problem, read_definitions, read_solutions
from fib_apply.data.solution import (
    BuildSpec,
    Solution,
    SourceFile,
    SupportedBindings,
    SupportedLanguages,
)
from fib_apply.data.trace import (
    Correctness,
    Environment,
    Evaluation,
    EvaluationStatus,
    Performance,
    Trace,
)
from fib_apply.data.trace_set import TraceSet
from fib_apply.data.workload import InputSpec, RandomInput, SafetensorsInput, ScalarInput, Workload

__all__ = [
    "AxisConst",
    "AxisSpec",
    "AxisVar",
    "BuildSpec",
    "Correctness",
    "Definition",
    "Environment",
    "Evaluation",
    "EvaluationStatus",
    "InputSpec",
    "Performance",
    "Problem",
    "RandomInput",
    "SafetensorsInput",
    "ScalarInput",
    "Solution",
    "SourceFile",
    "SupportedBindings",
    "SupportedLanguages",
    "TensorSpec",
    "Trace",
    "TraceSet",
    "Workload",
    "append_jsonl_file",
    "load_json_file",
    "load_jsonl_file",
    "read_definitions",
    "read_solutions",
    "save_json_file",
    "save_jsonl_file",
]
