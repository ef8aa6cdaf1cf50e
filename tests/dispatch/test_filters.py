"""FIB_INCLUDE and FIB_EXCLUDE. The solutions give odd results, which show who served a call."""

import pytest

import fib_apply
from tests.builders.solutions import returning
from tests.dispatch.counting import counted
from tests.records import marked, measured, ones, solution, store
from tests.tracing.calls import norm_inputs, on_the_cpu_back_end

pytestmark = [on_the_cpu_back_end, pytest.mark.usefixtures("unchecked")]
# FIB_INCLUDE, FIB_EXCLUDE, and which of adds_1 (the faster) and adds_2 serves.
CASES = [
    ("", " ,", 1),
    ("", "adds_1", 2),
    ("", "other, ADDS_[1]\r", 2),
    ("", "adds", 1),
    ("", "adds_1 adds_2", None),
    ("", "{definition}", None),
    ("*_2", "", 2),
    ("{definition}", "", 1),
    ("{definition}", "adds_1", 2),
    ("other", "", None),
]


@pytest.fixture
def choose(monkeypatch):
    def set_variables(include, exclude, definition):
        monkeypatch.setenv("FIB_INCLUDE", include.format(definition=definition))
        monkeypatch.setenv("FIB_EXCLUDE", exclude.format(definition=definition))

    return set_variables


@pytest.mark.parametrize(("include", "exclude", "mark"), CASES)
def test_an_adapted_call(flashinfer, dataset, choose, caplog, include, exclude, mark):
    for each, ratio in ((1, 3), (2, 2)):
        dataset.add(returning(f"adds_{each}", f"x + {each}"))
        dataset.measure(f"adds_{each}", 1, 8, device=ratio, host=ratio)
    x, weight = norm_inputs(4)
    expected = x + mark if mark else flashinfer.rmsnorm(x, weight)
    choose(include, exclude, "rmsnorm_h12?")
    with fib_apply.enable_apply(), counted() as calls:
        assert flashinfer.rmsnorm(x, weight).equal(expected)
    assert calls == {"hits" if mark else "misses": 1}
    # Nothing else is logged, such as that there is no evidence.
    assert all("matches no" in each for each in caplog.messages)


@pytest.mark.parametrize("policy", ["fallback_only", "use_def_best"])
@pytest.mark.parametrize(("include", "exclude", "mark"), CASES)
def test_a_call_of_apply(dataset_path, choose, caplog, include, exclude, mark, policy):
    first, second = marked(1), marked(2)
    store(dataset_path, [first, second], [measured(first, 2, 3), measured(second, 2, 2)])
    choose(include, exclude, "scale_*")
    rows = 2 if policy == "fallback_only" else 5
    with fib_apply.enable_apply(apply_config=fib_apply.ApplyConfig(on_miss_policy=policy)):
        result = fib_apply.apply("scale_w4")(lambda x, factor: x * factor)(ones(rows), 1.0)
    assert result.equal(ones(rows) + (mark or 0))
    assert all("matches no" in each for each in caplog.messages)


def test_a_solution_that_is_left_out_is_not_built(dataset_path, choose, tmp_path):
    witness = tmp_path / "built"
    suspect = solution("suspect", f"open({str(witness)!r}, 'w').close()\nrun = lambda x, f: x")
    store(dataset_path, [suspect], [measured(suspect, 2)])
    for exclude, built in (("suspect", False), ("", True)):
        choose("", exclude, "")
        with fib_apply.enable_apply():
            fib_apply.apply("scale_w4")(lambda x, factor: x * factor)(ones(9), 1.0)
        assert witness.exists() is built
