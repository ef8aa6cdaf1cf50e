"""What real Python solutions do, beyond returning a value from one file."""

import sys

import pytest
import torch

from fib_apply.builders import build
from fib_apply.data import Solution, TraceSet, load_json_file
from fib_apply.ops.rmsnorm import FusedAddRMSNorm
from tests.records import SCALE, marked, ones, solution, store
from tests.substitution import normal

DOUBLE = "def double(x):\n    return 2 * x\n"


def run(sources):
    (result,) = build(solution("habit", sources), SCALE.model_dump())(ones(2), 2)
    return result.unique().item()


@pytest.mark.parametrize("stated", [{}, {"destination_passing_style": True}], ids=["", "stated"])
@pytest.mark.parametrize(
    "body",
    [
        "x, factor = args; return x * factor",
        "assert len(args) == 2; return args[0] * args[1]",
        "return {2: torch.mul}[len(args)](*args)",
        "x, factor, y = args; return y.copy_(x * factor)",
        "return (lambda x, factor, y: setattr(y, 'data', x * factor))(*args)",
        "args[-1].copy_(args[0] * args[1]); return None",
    ],
)
def test_any_arguments_are_taken_in_the_style_that_they_accept(body, stated):
    source = f"import torch\ndef run(*args, **kwargs):\n    {body}\n"
    function = build(solution("any", source, **stated), SCALE.model_dump())
    assert [function(ones(2), factor)[0].unique().item() for factor in (2, 3)] == [2, 3]


def test_an_unstated_style_stays_so_and_no_output_is_taken_for_an_option(dataset_path):
    source = "def run(*args):\n    return args[0] * args[1] if len(args) < 3 else -args[0]"
    store(dataset_path, [solution("old", source)])
    stored = TraceSet.from_path(dataset_path).get_solution("old")
    assert build(stored, SCALE.model_dump())(ones(2), 2)[0].unique().item() == 2


def test_a_fault_is_not_hidden_by_the_other_styles_refusal():
    with pytest.raises(ZeroDivisionError):
        run("def run(*args):\n    x, factor = args\n    return x * (factor // 0)")


@pytest.mark.parametrize(
    "sources",
    [
        {
            "main.py": "def run(x, f):\n    import json\n    return json.double(x)",
            "json.py": DOUBLE,
        },
        {"a/main.py": "from util import double\nrun = lambda x, f: double(x)", "a/util.py": DOUBLE},
        {"main.py": "import lib.ops\nrun = lambda x, f: lib.ops.double(x)", "lib/ops.py": DOUBLE},
        {"torch.py": "import torch\nrun = lambda x, f: torch.mul(x, f)"},
        {"torch/main.py": "import torch\nrun = lambda x, f: torch.mul(x, f)"},
        {"my-kernel.v2.py": "\ufeffdef run(x, f):\r\n    return x * f\r\n"},
    ],
    ids=["late and shadowing", "beside", "dotted", "own name", "folder's name", "odd name"],
)
def test_files_find_one_another_and_nothing_leaks(sources):
    assert run(sources) == 2
    assert not hasattr(sys.modules["json"], "double")
    assert not {"util", "lib"} & sys.modules.keys()


def test_an_output_may_have_an_axis_that_no_input_has():
    fields = SCALE.model_dump()
    fields["axes"]["two"] = {"type": "const", "value": 2}
    fields["outputs"] = {"y": {"shape": ["rows", "two"], "dtype": "float32"}}
    function = build(solution("wide", "def run(x, factor, y):\n    y.fill_(factor)\n"), fields)
    assert function(ones(3), 5)[0].tolist() == [[5, 5]] * 3


def test_a_solution_may_overwrite_what_flashinfer_overwrites(flashinfer):
    source = """
        import flashinfer

        def run(x, residual, weight):
            flashinfer.norm.fused_add_rmsnorm(x, residual, weight, 1e-6)
            return x
    """
    function = build(solution("stock", source), FusedAddRMSNorm("bfloat16", 64, 1e-6).definition())
    zeros = normal(2, 64, scale=0)
    function(zeros, zeros.clone(), normal(64))  # a warm-up, in which nothing seems to change
    inputs = normal(2, 64), normal(2, 64), normal(64)
    before = [each.clone() for each in inputs]
    (result,) = function(*inputs)
    assert all(map(torch.equal, inputs, before))
    flashinfer.norm.fused_add_rmsnorm(*before, 1e-6)
    assert torch.equal(result, before[0])


def test_an_older_entry_point_names_only_the_function(tmp_path):
    path = tmp_path / "old.json"
    path.write_text(marked(1).model_dump_json().replace("main.py::run", "run"))
    assert load_json_file(Solution, path) == marked(1)
