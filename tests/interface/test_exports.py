"""Someone who uses flashinfer-bench finds each of its names, with its parameters."""

import importlib
import inspect

import pytest
import torch

import fib_apply
from fib_apply.agents import extract_solution_to_files, pack_solution_from_files
from fib_apply.compile import BuilderRegistry, BuildError
from tests.records import SCALE, marked, ones, solution

# docs/flashinfer-bench.md lists these.
LEFT_OUT = {"Builder", "function_to_schema", "get_all_tool_schemas"}


@pytest.mark.parametrize("path", ["", ".apply", ".tracing", ".data", ".compile", ".agents"])
def test_each_name_is_here_with_its_parameters(path):
    theirs = pytest.importorskip(f"flashinfer_bench{path}")
    ours = importlib.import_module(f"fib_apply{path}")
    for name in set(theirs.__all__) - LEFT_OUT:
        if not name.startswith("flashinfer_bench_"):
            assert name in dir(ours)
            expected, found = getattr(theirs, name), getattr(ours, name)
            if inspect.isfunction(expected):
                assert [*inspect.signature(found).parameters] == [
                    *inspect.signature(expected).parameters
                ]


def test_the_function_apply_outlives_importing_its_package():
    importlib.import_module("fib_apply.apply.config")
    assert inspect.isfunction(fib_apply.apply)
    assert not hasattr(fib_apply, "Problem")


def test_importing_and_decorating_load_nothing_heavy(python):
    program = """
        import sys
        from fib_apply import apply, enable_tracing

        assert apply("name")(abs)(-1) == 1
        enable_tracing()
        print(*sorted({"torch", "triton", "pydantic"} & sys.modules.keys()))
    """
    assert python(program).stdout.strip() == ""


def test_a_built_solution_can_be_called_in_each_style():
    registry, y = BuilderRegistry.get_instance(), ones(2)
    runnable = registry.build(SCALE, marked(1))
    runnable.call_destination_passing(ones(2), 3, y)
    results = [runnable(ones(2), 3), runnable.call_kwargs(factor=3, x=ones(2)), y]
    results.append(runnable.call_value_returning(ones(2), 3))
    expected = registry.build_reference(SCALE)(ones(2), 3) + 1
    assert all(torch.equal(result, expected) for result in results)
    assert expected.max() == 4
    with pytest.raises(BuildError, match="SyntaxError"):
        registry.build(SCALE, solution("broken", "def"))


def test_a_solution_survives_a_round_trip_through_files(tmp_path):
    original = solution(
        "two", {"main.py": "from sub.impl import run\n", "sub/impl.py": "run = 1\n"}
    )
    folder = extract_solution_to_files(original, tmp_path)
    assert pack_solution_from_files(folder, original.spec, "two", SCALE.name, "me") == original
