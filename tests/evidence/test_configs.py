"""What an `ApplyConfig` means for flashinfer's calls."""

import json

import pytest

from fib_apply import ApplyConfig, enable_apply
from fib_apply.evidence.table import Table
from tests.builders.solutions import returning, solution
from tests.evidence.measured import GPU, KERNEL, NORM
from tests.tracing.calls import norm_inputs, on_the_cpu_back_end

pytestmark = [on_the_cpu_back_end, pytest.mark.usefixtures("unchecked")]


@pytest.fixture
def served(flashinfer, dataset):
    """The sizes, of those given, at which a solution that wins from 2 to 4 rows is used."""
    dataset.add(returning("negating", "-x"))
    dataset.measure("negating", 2, 4)
    dataset.measure("negating", 6, device=0.5)
    x, weight = norm_inputs(9)

    def run(config, *sizes):
        with enable_apply(None, config):
            return [n for n in sizes if flashinfer.rmsnorm(x[:n], weight).equal(-x[:n])]

    return run


def test_a_config_goes_by_the_name_of_the_calls_definition(served):
    assert served({"rmsnorm_h128": ApplyConfig()}, 2) == [2]
    assert served({"rmsnorm_h4096": ApplyConfig()}, 2) == []


def test_the_best_solution_may_serve_beyond_the_evidence_but_not_against_it(served):
    assert served(ApplyConfig(), 1, 3, 6, 9) == [3]
    assert served(ApplyConfig(on_miss_policy="use_def_best"), 1, 3, 6, 9) == [1, 3, 9]


def test_an_error_limit_rules_a_solution_out(served, dataset):
    traces = [json.loads(line) for line in dataset.file.read_text().splitlines()]
    traces[0]["evaluation"]["correctness"] = {"max_absolute_error": 0.125}
    dataset.file.write_text("\n".join(map(json.dumps, traces)))
    assert served(ApplyConfig(max_atol=0.125), 2) == [2]
    assert served(ApplyConfig(max_atol=0.1), 2) == []


@pytest.mark.parametrize("ratio", [0, 1])
def test_the_first_call_builds_the_winners_of_other_sizes(served, dataset, tmp_path, ratio):
    witness = tmp_path / "built"
    dataset.add(solution("later", f"open({str(witness)!r}, 'w').close()\nrun = max\n"))
    dataset.measure("later", 64)
    assert served(ApplyConfig(aot_ratio=ratio), 2) == [2]
    assert witness.exists() == bool(ratio)


def test_what_is_built_ahead_is_each_sizes_winner_in_either_mode(dataset, shipped):
    narrow, wide = {"num_warps": 1}, {"num_warps": 4}
    dataset.measure(KERNEL, 1, 6, device=3, host=3, config=narrow)
    dataset.measure(KERNEL, 6, 16, device=4, host=0.5, config=wide)  # only for graphs
    dataset.measure(KERNEL, 1, 16, device=0.5, config={"num_warps": 8})
    shipped.measure(KERNEL, 1, op=NORM["op"] | {"hidden_size": 64})  # perhaps another model's
    table = Table(dataset.root, 1.02)
    ((op, form),) = table.foreseen(GPU, bool)
    winners = table.winners(GPU, op, form)
    assert (op.name, [*winners.values()]) == ("rmsnorm_h128", [[1, 2, 4, 6], [6, 8, 16]])
    assert [each.config for each in winners] == [narrow, wide]
