"""From a solution's sources to a function."""

import sys

import pytest
import torch

from fib_apply import builders, settings
from fib_apply.builders import BuildError, WrongDtype, WrongShape, build
from fib_apply.errors import Building
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.rmsnorm import RMSNorm
from fib_apply.ops.sizes import Case
from tests.builders.solutions import TRITON_NORM, returning, solution
from tests.ops import exact
from tests.tracing.calls import norm_inputs, on_the_cpu_back_end

DEFINITION = RMSNorm("bfloat16", 128, 1e-6).definition()
X, WEIGHT = norm_inputs(3)


def output(solution):
    (result,) = build(solution, DEFINITION)(X, WEIGHT)
    return result


@pytest.mark.parametrize(
    ("source", "spec"),
    [
        ("def run(x, w): return x * w", {"destination_passing_style": False}),
        ("def run(x, w): return x * w", {}),  # the default says otherwise, and is often left
        ("def run(x, w, block=64): return [x * w]", {}),
        ("def run(x, w): return {'other': 1, 'output': x * w}", {}),
        ("def run(*inputs): return inputs[0] * inputs[1]", {"destination_passing_style": False}),
        ("def run(*args, **kwargs): return args[0] * args[1]", {}),
        ("def run(x, w, device=None, *, block=8): return x.to(device) * w", {}),
        ("def run(x, w, out): out.copy_(x * w)", {}),
        ("def run(x, w, y, block=8): y.copy_(x * w); return 0", {}),
        ("def run(*tensors): tensors[2].copy_(tensors[0] * tensors[1])", {}),
        ("def run(x, w, out=None): out.copy_(x * w)", {"destination_passing_style": True}),
        ("\ufeffdef run(x, w):\r\n\r\n    return x * w\r\n", {"language": "Python"}),
    ],
)
def test_each_calling_style(source, spec):
    assert output(solution("styled", source, **spec)).equal(X * WEIGHT)


def test_several_outputs_come_in_the_definitions_order():
    op = GqaDecode("bfloat16", 4, 2, 64, 1)
    inputs = op.inputs(Case(3, (2, 1, 4)), torch.device("cpu"))
    sources = [
        "def run(q, k, v, a, b, scale): return {'lse': q[..., 0].float(), 'output': -q}",
        "def run(q, k, v, a, b, scale, out, lse): out.copy_(-q), lse.copy_(q[..., 0])",
    ]
    for source in sources:
        out, lse = build(solution("pair", source), op.definition())(*inputs.values())
        assert out.equal(-inputs["q"]) and lse.equal(inputs["q"][..., 0].float())


@on_the_cpu_back_end
def test_a_triton_kernel():
    result = output(solution("triton", TRITON_NORM.format(eps=1e-6), language="triton"))
    exact.assert_rounded(result, exact.rmsnorm(X, WEIGHT, 1e-6))


@pytest.mark.parametrize(
    "main",
    [
        "from helper import FACTOR\ndef run(x, w): return x * FACTOR",
        "from .helper import FACTOR\ndef run(x, w): return x * FACTOR",
        "from parts.inner import FACTOR\ndef run(x, w): return x * FACTOR",
    ],
    ids=["bare", "relative", "folder"],
)
def test_solutions_with_the_same_file_names_do_not_mix(main):
    path = list(sys.path)
    for factor in (2, 4):
        files = dict.fromkeys(["helper.py", "parts/inner.py"], f"FACTOR = {factor}")
        assert output(solution("same", main, files=files)).equal(X * factor)
    assert sys.path == path and not {"helper", "parts", "main"} & set(sys.modules)


def test_the_applications_module_is_not_taken_for_the_solutions(monkeypatch, tmp_path):
    (tmp_path / "utils.py").write_text("FACTOR = 8")
    monkeypatch.syspath_prepend(tmp_path)
    main = "import utils\ndef run(x, w): return x * utils.FACTOR"
    try:
        # First while the application could import its own, then after it has.
        for factor in (2, 4):
            mine = solution("mine", main, files={"utils.py": f"FACTOR = {factor}"})
            assert output(mine).equal(X * factor)
            assert __import__("utils").FACTOR == 8
    finally:
        sys.modules.pop("utils", None)


def test_an_entry_point_in_a_folder():
    files = {"src/kernel.py": "def go(x, w): return -x"}
    assert output(solution("deep", "1 / 0", files=files, entry_point="src/kernel.py::go")).equal(-X)


def test_a_damaged_cache_is_written_again():
    mine = returning("cached", "x + 1  # a source that this process has not built")
    path = settings.cache_path() / "fib_apply" / f"fib_solution_{mine.digest[:24]}" / "main.py"
    path.parent.mkdir(parents=True)
    path.write_text("def run(x, weight): return x")
    assert output(mine).equal(X + 1)
    assert path.read_text() == mine.sources[0].content


@pytest.mark.parametrize(
    ("source", "spec", "cause"),
    [
        ("def run(:", {}, "SyntaxError"),
        ("import an_absent_package", {}, "an_absent_package"),
        ("def other(): pass", {}, "'run'"),
        ("raise SystemExit(3)", {}, "SystemExit"),
        ("void run() {}", {"language": "tilelang"}, "needs the tilelang package"),
        ("def run(x): ...", {}, r"takes \(x\), which is neither"),
    ],
)
def test_what_cannot_be_built_says_why(source, spec, cause):
    with pytest.raises(BuildError, match=cause):
        build(solution("broken", source, **spec), DEFINITION)


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        ("x[:1]", WrongShape),
        ("x[None]", WrongShape),
        ("None", WrongShape),
        ("x, x", WrongShape),
        ("{'result': x}", WrongShape),
        ("x.float()", WrongDtype),
        ("x.to('meta')", WrongDtype),
    ],
)
def test_a_wrong_result_is_refused(expression, error):
    with pytest.raises(error, match="output"):
        output(returning("wrong", expression))


def test_a_package_that_is_not_yet_imported_is_imported_by_another_thread(tmp_path, monkeypatch):
    waits = "import os, time\nwhile not os.path.exists(__file__ + '.go'): time.sleep(0.01)"
    (tmp_path / "slow_package.py").write_text(waits)
    monkeypatch.syspath_prepend(tmp_path)
    own = solution("importing", "import math, slow_package\ndef run(x, w): return x * w")
    with pytest.raises(Building) as building:
        builders.build(own, DEFINITION, wait=False)
    (tmp_path / "slow_package.py.go").touch()
    building.value.build.result()
    assert builders.build(own, DEFINITION, wait=False)(X, WEIGHT)[0].equal(X * WEIGHT)


def test_an_extension_that_a_call_compiles_is_compiled_by_another_thread():
    source = """
        from torch.utils.cpp_extension import load_inline
        def run(x, w):
            try:
                load_inline("broken", "#error mine", no_implicit_headers=True)
            except Exception as error:
                return x * ("#error mine" in str(error) or "Ninja is required" in str(error))
        """
    builders.start(own := solution("lazy", source)).result()
    function = builders.build(own, DEFINITION, wait=False)
    with pytest.raises(Building) as building:
        function(X, WEIGHT)
    building.value.build.exception()
    assert function(X, WEIGHT)[0].equal(X)


def test_a_solution_that_would_compile_in_the_call_serves_only_calls_that_may_wait():
    source = "import torch\ndef run(x, w): return torch.compile(torch.mul, disable=True)(x, w)"
    own = solution("compiling", source)
    with pytest.raises(builders.BuildError, match=r"uses torch\.compile"):
        builders.build(own, DEFINITION, wait=False)
    assert builders.build(own, DEFINITION)(X, WEIGHT)[0].equal(X * WEIGHT)
    mentioning = solution("mentioning", "def run(x, w): return x * w  # beats torch.compile")
    assert builders.build(mentioning, DEFINITION, wait=False)(X, WEIGHT)[0].equal(X * WEIGHT)
