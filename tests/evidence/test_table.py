"""Which solution the evidence in a dataset's files chooses."""

import json
import shutil

import pytest

from fib_apply.evidence.records import installed_versions
from fib_apply.ops.sizes import UNKNOWN_LENGTH
from tests.builders.solutions import returning
from tests.evidence.measured import DECODE, KERNEL, NEW, NORM, OLD, chooser, eager, names_in


def names(dataset, *size, **options):
    return names_in(chooser(dataset, **options)(*size))


def test_a_winner_serves_between_its_sizes_and_not_beyond(dataset):
    dataset.measure("a", 4, 16)
    assert eager(dataset, 3, 4, 5, 15, 16, 17) == [None, "a", "a", "a", "a", None]


@pytest.mark.parametrize("ratio", [0.5, 1.0])
def test_a_size_that_is_not_won_breaks_the_range(dataset, ratio):
    dataset.measure("a", 1, 4, 16, 32)
    dataset.measure("a", 8, device=ratio, host=ratio)
    assert eager(dataset, 3, 4, 5, 8, 15, 16, 20) == ["a", "a", None, None, None, "a", "a"]


def test_two_solutions_do_not_make_one_range(dataset):
    dataset.measure("a", 4)
    dataset.measure("b", 16)
    assert eager(dataset, 4, 8, 16) == ["a", None, "b"]


def test_nor_do_two_sweeps_or_two_configurations(dataset):
    dataset.measure("a", 4, sweep=OLD)
    dataset.measure("a", 16, sweep=NEW)
    dataset.measure(KERNEL, 32, config={"num_warps": 2})
    dataset.measure(KERNEL, 64, config={"num_warps": 8})
    assert eager(dataset, 4, 8, 16, 32, 48, 64) == ["a", None, "a", KERNEL, None, KERNEL]
    assert chooser(dataset)(64).eager.config == {"num_warps": 8}


def test_the_fastest_is_chosen_for_each_mode(dataset):
    dataset.measure("light", 1, 8, device=1.5, host=1.5)
    dataset.measure("fast_kernel", 1, 8, device=3, host=1.1)
    dataset.measure("neither", 1, 8, device=1.2, host=1.2)
    assert names(dataset, 4) == ("light", "fast_kernel")


@pytest.mark.parametrize(
    ("measured", "eagerly", "captured"),
    [
        ({"device": 1.5, "host": 1.0}, True, True),
        ({"device": 1.0, "host": 1.5}, True, False),
        ({"device": 1.5, "host": 0.9}, False, True),
        ({"device": 0.9, "host": 3.0}, False, False),
        ({"device": 1.015, "host": 1.015}, False, False),
        ({"capturable": False}, True, False),
        # A difference inside the noise is no win, and a small one is no loss.
        ({"device": 1.15, "host": 1.15, "spread": 0.1}, False, False),
        ({"device": 1.25, "host": 1.0, "spread": 0.1}, True, True),
        ({"device": 0.98, "host": 2.0, "spread": 0.02}, True, False),
        ({"device": 0.98, "host": 2.0}, False, False),
        ({"device": 0.96, "host": 2.0, "spread": 0.2}, False, False),
    ],
    ids=str,
)
def test_the_two_clocks(dataset, measured, eagerly, captured):
    dataset.measure("a", 2, **measured)
    assert tuple(map(bool, names(dataset, 2))) == (eagerly, captured)


@pytest.mark.parametrize(
    ("ratio", "margin", "chosen"),
    [(1.4, 1.5, False), (1.6, 1.5, True), (1.005, 1, False), (0.6, 0.5, True), (0.4, 0.5, False)],
)
def test_the_margin(dataset, ratio, margin, chosen):
    dataset.measure("a", 2, device=ratio, host=ratio)
    assert tuple(map(bool, names(dataset, 2, margin=margin))) == (chosen, chosen)


def test_a_margin_of_zero_takes_the_best_that_passed_where_it_was_measured(dataset):
    dataset.measure("slow", 1, 4, device=0.01, host=0.01)
    dataset.measure("slower", 1, 4, device=0.001, host=0.001)
    dataset.measure("wrong", 1, 4, status="INCORRECT_NUMERICAL")
    assert eager(dataset, 2, 5, margin=0) == ["slow", None]


@pytest.mark.parametrize(
    "stale",
    [
        {"gpu": "sm90-132cu-80gib"},
        {"gpu": "other", "remark": "cpu-4cu-0gib"},
        {"libs": {"torch": "1.13.0"}},
        {"libs": {"triton": "2.1.0"}},
        {"libs": {"rocm": "6.0.0"}},
        {"digest": "0" * 64},
        {"op": NORM["op"] | {"eps": 1e-5}},
        {"op": NORM["op"] | {"dtype": "float16"}},
        {"form": ["rmsnorm", ["out"], "cuda"]},
        {"form": ["rmsnorm", [], "cute-dsl"]},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["a", KERNEL])
def test_evidence_of_anything_else_is_never_applied(dataset, caplog, name, stale):
    dataset.measure(name, 2, **stale)
    assert names(dataset, 2, margin=0) == (None, None)
    (message,) = caplog.messages
    assert "fib-apply run" in message


def test_a_patch_release_matters_only_for_flashinfer(dataset):
    patched = {n: ".".join([*v.split(".")[:2], "99+x"]) for n, v in installed_versions().items()}
    dataset.measure("a", 1, libs={"flashinfer": patched.pop("flashinfer")})
    dataset.measure("b", 2, libs=patched)
    assert eager(dataset, 1, 2) == [None, "b"]


def test_an_edited_or_deleted_solution_loses_its_evidence(dataset):
    dataset.measure("a", 2, device=3, host=3)
    dataset.measure("b", 2)
    dataset.add(returning("a", "-x"))
    assert eager(dataset, 2) == ["b"]
    shutil.rmtree(dataset.root / "solutions")
    assert eager(dataset, 2) == [None]


@pytest.mark.parametrize("order", [1, -1], ids=["appended", "merged_out_of_order"])
def test_the_newest_sweep_to_cover_a_size_decides(dataset, order):
    sweeps = [((1, 64), {"sweep": OLD}), ((4, 16), {"sweep": NEW, "device": 0.5})]
    for sizes, measured in sweeps[::order]:
        dataset.measure("a", *sizes, **measured)
    assert eager(dataset, 2, 4, 8, 32) == ["a", None, None, "a"]


def test_a_failure_voids_its_sweep_and_older_ones_but_not_a_newer_one(dataset, caplog):
    dataset.measure("a", 1, 2, sweep="2025")
    dataset.measure("a", 4, 8)
    dataset.measure("a", 4096, device=None)
    assert eager(dataset, 1, 4, margin=0) == [None, None]
    assert not caplog.messages
    dataset.measure("a", 4, sweep=NEW)
    assert eager(dataset, 1, 4, 8) == [None, "a", None]


def test_a_failure_voids_one_configuration(dataset):
    dataset.measure(KERNEL, 2, config={"num_warps": 2, "pdl": 0}, device=3, host=3)
    dataset.measure(KERNEL, 2, config={"num_warps": 8})
    dataset.measure(KERNEL, 9, config={"pdl": 0, "num_warps": 2}, device=None, sweep=NEW)
    assert chooser(dataset)(2).eager.config == {"num_warps": 8}


def test_the_users_evidence_overrules_the_shipped_however_old(dataset, shipped):
    shipped.measure(KERNEL, 1, 64, sweep=NEW)
    assert eager(dataset, 2, 8) == [KERNEL, KERNEL]
    assert not dataset.root.exists()
    dataset.measure(KERNEL, 8, device=0.5)
    assert eager(dataset, 2, 8) == [KERNEL, None]
    dataset.measure(KERNEL, 9, device=None)
    assert eager(dataset, 2, 8) == [None, None]


def test_attention_is_chosen_inside_a_box_of_batch_sizes_and_lengths(dataset):
    dataset.measure("a", (2, 64), (2, 1024), (8, 64), (8, 256), **DECODE)
    inside, outside = [(2, 1024), (5, 64), (5, 128)], [(2, 32), (2, 2048), (5, 512), (9, 64)]
    assert {names(dataset, *size, **DECODE) for size in inside} == {("a", "a")}
    assert {names(dataset, *size, **DECODE) for size in outside} == {(None, None)}


def test_a_skewed_batch_that_loses_counts_against_its_mean_length(dataset):
    dataset.measure("a", (4, 64), (4, 256), **DECODE)
    dataset.measure("a", (4, 256, 1000), device=0.8, **DECODE)
    assert [names(dataset, 4, n, **DECODE)[0] for n in (64, 128, 256)] == ["a", None, None]


def test_a_skewed_batch_that_wins_does_not_speak_for_even_ones(dataset):
    for name, even in (("erratic", 0.9), ("steady", 1.1)):
        dataset.measure(name, (4, 64), (4, 1024), device=even, **DECODE)
        dataset.measure(name, (4, 128, 1000), device=4 / even**4, **DECODE)
    assert {names(dataset, 4, n, **DECODE) for n in (128, 256)} == {("steady", "steady")}


def test_a_size_is_won_if_one_of_its_batches_is_and_the_others_tie(dataset):
    dataset.measure("a", (4, 64), (4, 256), device=1, **DECODE)
    dataset.measure("a", (4, 256, 1000), **DECODE)
    assert [names(dataset, 4, n, **DECODE)[1] for n in (64, 128, 256)] == [None, None, "a"]


# Four requests in a buffer of 4096 tokens: from one token each to full, and one long request.
SHORTEST, MIDDLE, FULL, SKEWED = GRAPH = (4, 4, 1), (4, 64), (4, 1024), (4, 1024, 4096)


@pytest.mark.parametrize(
    ("point", "ratio", "captured"),
    [(MIDDLE, 2, "a"), (SHORTEST, 1.0, "a")]
    + [(point, 0.9, None) for point in GRAPH]
    + [(point, None, None) for point in (SHORTEST, SKEWED)],
    ids=str,
)
def test_a_graph_needs_the_whole_range_without_a_loss(dataset, point, ratio, captured):
    """`point` alone has this ratio, or with None was never measured."""
    dataset.measure("a", (4, 16), *(set(GRAPH) - {point}), **DECODE)
    if ratio:
        dataset.measure("a", point, device=ratio, **DECODE)
    assert names(dataset, 4, 16, 4096, **DECODE) == ("a", captured)
    # Where the host does not know the lengths, an eager call is held to the same rule.
    assert names(dataset, 4, UNKNOWN_LENGTH, 4096, **DECODE) == (captured, captured)


def test_a_graph_between_two_batch_sizes_heeds_a_loss_at_a_traced_one(dataset):
    larger = [(16, *lengths) for _, *lengths in GRAPH]
    dataset.measure("a", *GRAPH, *larger, (6, 64), (12, 64), **DECODE)
    dataset.measure("a", (9, 64), device=0.8, **DECODE)
    captured = [rows for rows in range(1, 20) if names(dataset, rows, 4, 4096, **DECODE)[1]]
    assert captured == [4, 5, 6, 12, 13, 14, 15, 16]


def test_a_graph_gets_what_is_fastest_on_usual_contexts(dataset):
    for name, on_one_token, later in (("quick_start", 9, 1.2), ("quick_later", 1.1, 1.5)):
        dataset.measure(name, SHORTEST, device=on_one_token, **DECODE)
        dataset.measure(name, MIDDLE, FULL, SKEWED, device=later, **DECODE)
    assert names(dataset, 4, 64, 4096, **DECODE)[1] == "quick_later"


def test_a_graph_is_not_captured_for_ties_alone(dataset):
    dataset.measure("a", *GRAPH, device=1.0, **DECODE)
    assert names(dataset, 4, 64, 4096, **DECODE) == ("a", None)


def test_the_range_of_a_graph_ends_at_its_buffers_capacity(dataset):
    dataset.measure("a", *GRAPH, **DECODE)
    assert names(dataset, 4, 4, 8192, **DECODE)[1] is None
    dataset.measure("a", (4, 2048), (4, 2048, 8192), device=0.5, **DECODE)
    assert [names(dataset, 4, 4, room, **DECODE)[1] for room in (4096, 8192)] == ["a", None]


def test_the_range_of_a_huge_buffer_ends_at_128k(dataset):
    dataset.measure("a", (1, 4, 1), (1, 64 << 10), **DECODE)
    assert names(dataset, 1, 4, 1 << 24, **DECODE)[1] is None
    dataset.measure("a", (1, 128 << 10), **DECODE)
    assert names(dataset, 1, 4, 1 << 24, **DECODE)[1] == "a"


def test_bom_crlf_and_blank_lines_read_like_a_clean_file(dataset, caplog):
    dataset.measure("a", 1, 4)
    text = dataset.file.read_text().strip().replace("\n", "\r\n\r\n")
    dataset.file.write_bytes(f"\ufeff{text}".encode())
    (dataset.root / "evidence").rename(dataset.root / "traces")
    assert eager(dataset, 2) == ["a"]
    assert not caplog.messages


@pytest.mark.parametrize(
    "damage",
    [
        lambda line: line[:-20],
        lambda line: f"[{line}]",
        lambda line: line.replace('"solution": "a"', '"solution": null'),
        lambda line: line.replace('"version": 1', '"version": 2'),
        lambda line: line.replace('"ours": 5.0', '"ours": 0'),
        lambda line: line.replace('"stock": 10', '"stock": "Infinity"'),
        lambda line: line.replace("[0.0, 0.0]", '["NaN", 0.0]'),
    ],
    ids=["torn", "list", "no_solution", "later_version", "zero", "infinite", "nan"],
)
def test_a_damaged_line_costs_only_itself(dataset, caplog, damage):
    dataset.measure("a", 8)
    dataset.file.write_text(f"{damage(dataset.file.read_text().strip())}\n" * 2)
    dataset.measure("a", 2)
    assert eager(dataset, 2, 8) == ["a", None]
    (message,) = caplog.messages
    assert f"{dataset.file}:1" in message


def test_what_is_not_evidence_costs_nothing(dataset, caplog):
    dataset.measure("a", 8)
    by_the_peer = json.loads(dataset.file.read_text())
    by_the_peer["evaluation"]["log"] = by_the_peer["evaluation"].pop("fib_apply")["gpu"]
    dataset.file.write_text(f"{json.dumps(by_the_peer)}\n")
    dataset.file.with_name("a_folder.jsonl").mkdir()
    dataset.file.with_name("dangling.jsonl").symlink_to("nowhere")
    dataset.measure("a", 2)
    assert eager(dataset, 2, 8) == ["a", None]
    assert ["1 imported traces" in message for message in caplog.messages] == [True]
