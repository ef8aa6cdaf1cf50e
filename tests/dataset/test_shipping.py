"""Evidence that is about to be shipped loses only records that change no choice."""

import orjson
import pytest

from fib_apply import settings
from fib_apply.data import files
from tests.shipping import merge, pruned


def line(rows, ours, config=0):
    clock = {"stock": 10.0, "ours": ours, "spread": [0, 0]}
    evidence = {
        **{"op": {}, "form": ["rmsnorm", [], "cuda"], "gpu": "", "digest": "", "sweep": ""},
        **{"config": {"number": config}, "rows": rows, "length": 1, "longest": 1},
        **{"device": clock, "host": clock},
    }
    return orjson.dumps({"workload": {"uuid": str(rows)}, "evaluation": {"fib_apply": evidence}})


@pytest.mark.parametrize(
    ("times", "standard", "kept"),
    [
        ([5, 5, 5, 5], set(), [0, 3]),
        ([5, 5, 5, 5], {"2"}, [0, 1, 3]),
        ([5, 8, 5, 5], set(), [0, 1, 3]),
        ([5, 5, 12, 5], set(), [0, 1, 2, 3]),
    ],
    ids=["even wins", "a standard workload", "a lesser win", "a loss"],
)
def test_one_configuration(times, standard, kept):
    lines = [line(1 << n, ours) for n, ours in enumerate(times)]
    assert pruned(lines, standard) == [lines[n] for n in kept]


def test_a_configuration_that_is_never_chosen_goes():
    chosen, other = ([line(rows, 5 + config, config) for rows in (1, 2)] for config in (0, 1))
    assert pruned(other + chosen, set()) == chosen


def test_a_loss_that_parts_two_ranges_stays_though_another_is_chosen_there():
    parted = [line(1 << n, ours) for n, ours in enumerate([4, 4, 12, 4, 4])]
    steady = [line(1 << n, 6, config=1) for n in range(5)]
    assert set(pruned(parted + steady, set())) >= set(parted)


@pytest.mark.parametrize(("log", "merged"), [("Mismatch", 0), ("OutOfResources", 1)])
def test_a_failure_keeps_its_form_out_unless_the_configuration_does_not_fit(tmp_path, log, merged):
    place = "evidence/layernorm/layernorm_h4096.jsonl"
    shipped = (settings.SHIPPED_DATASET / place).read_bytes()
    passed, failed = (orjson.loads(shipped.splitlines()[0]) for _ in range(2))
    passed["evaluation"]["fib_apply"]["gpu"] = "gfx942"
    failed["evaluation"] |= {"status": "RUNTIME_ERROR", "log": log}
    failed["evaluation"]["fib_apply"] |= {"gpu": "gfx942", "config": {}, "device": None}
    files.append_lines(tmp_path / "new" / place, map(orjson.dumps, (passed, failed)))
    for name in ("definitions/layernorm/layernorm_h4096.json", f"workloads/{place[9:]}", place):
        files.write_atomic(tmp_path / "old" / name, (settings.SHIPPED_DATASET / name).read_bytes())
    merge(tmp_path / "new", tmp_path / "old")
    assert (tmp_path / "old" / place).read_bytes() == shipped + (
        orjson.dumps(passed) + b"\n"
    ) * merged
