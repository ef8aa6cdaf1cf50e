"""flashinfer's sampling functions with the shipped kernels substituted, against stock."""

import inspect

import pytest
import torch

from fib_apply.adapters.flashinfer.host_generator import HostGenerator
from fib_apply.candidates.candidate import Choice
from fib_apply.errors import DrawFailed
from tests.adapters.shared import expecting, from_source
from tests.substitution import DEVICE, assert_declined, normal, substituting

ROWS, VOCABULARY = 3, 300


def logits(dtype=torch.float32):
    return normal(ROWS, VOCABULARY, dtype=dtype, scale=2)


def probs():
    return logits().softmax(-1)


def per_row(*values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def seeded(seed=7):
    return torch.Generator(DEVICE).manual_seed(seed)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("softmax", lambda: [logits()]),
        ("softmax", lambda: [logits(torch.bfloat16), 2]),
        ("softmax", lambda: [logits(), per_row(0.5, 0.0, 1.5)]),
        ("top_k_mask_logits", lambda: [logits(torch.float16), per_row(1, 20, 999)]),
        ("top_k_renorm_probs", lambda: [probs(), 5]),
        ("top_k_renorm_prob", lambda: [probs().bfloat16(), per_row(3, 9, 1, dtype=torch.int32)]),
        ("top_p_renorm_probs", lambda: [probs(), 0.8]),
        ("top_p_renorm_prob", lambda: [probs(), per_row(0.1, 0.5, 1.0)]),
    ],
)
def test_a_filter_gives_stocks_result(flashinfer, name, arguments):
    if name == "softmax" and DEVICE == "cpu" and flashinfer.__version__ >= "0.7":
        pytest.skip("this release refuses CPU tensors")
    function, given = getattr(flashinfer.sampling, name), arguments()
    expected = function(*given)
    with expecting(hits=1):
        got = function(*given)
    torch.testing.assert_close(got, expected, rtol=max(1e-5, torch.finfo(got.dtype).eps), atol=0)


# Thresholds that leave only the likeliest token, so that stock's draw is known too.
GREEDY = [
    ("sampling_from_probs", lambda x: [(x == x.amax(-1, True)).float()], {}),
    ("sampling_from_logits", lambda x: [x * 1e5], {}),
    ("top_k_sampling_from_probs", lambda x: [x.softmax(-1), 1], {"deterministic": False}),
    ("top_p_sampling_from_probs", lambda x: [x.softmax(-1), per_row(*[1e-4] * ROWS)], {}),
    ("min_p_sampling_from_probs", lambda x: [x.softmax(-1), 1], {"check_nan": False}),
    ("top_k_top_p_sampling_from_probs", lambda x: [x.softmax(-1), 9, 0.1], {}),
    ("top_k_top_p_sampling_from_logits", lambda x: [x, per_row(1, 1, 1), 0.9], {}),
    (
        "top_k_top_p_sampling_from_probs",
        lambda x: [x.softmax(-1), per_row(1, 999, 1), per_row(0.9, 1e-4, 1.0), None, "joint"],
        {},
    ),
]


@pytest.mark.parametrize(("name", "arguments", "keywords"), GREEDY)
def test_a_draw_is_stocks_and_advances_the_generator_alike(flashinfer, name, arguments, keywords):
    x, ours, theirs = logits(), seeded(), seeded()
    expected = getattr(flashinfer, name)(*arguments(x), generator=theirs, **keywords)
    with expecting(hits=1):
        got = getattr(flashinfer, name)(*arguments(x), generator=ours, **keywords)
    torch.testing.assert_close(got, expected)
    assert got.tolist() == x.argmax(-1).tolist()
    assert ours.get_state().equal(theirs.get_state())
    assert not ours.get_state().equal(seeded().get_state())


def test_a_seed_decides_the_tokens_and_each_call_takes_its_own_threshold(flashinfer):
    x, draw, generator = (logits() / 9).softmax(-1), flashinfer.min_p_sampling_from_probs, seeded()
    with expecting(hits=5):
        first, second = (draw(x, 0.01, generator=generator) for _ in range(2))
        again, other = (draw(x, 0.01, generator=seeded(seed)) for seed in (7, 2**64 - 1))
        greedy = draw(x, 1.0, generator=seeded())
    assert first.equal(again) and not first.equal(second) and not first.equal(other)
    assert greedy.tolist() == x.argmax(-1).tolist()


def test_no_number_of_batch_sizes_sends_a_draw_back_to_stock(flashinfer, monkeypatch):
    monkeypatch.setenv("FIB_APPLY_SAMPLING", "1")
    monkeypatch.setattr("fib_apply.admission.WINDOW", 2)
    with expecting(hits=ROWS):
        for rows in range(1, ROWS + 1):
            flashinfer.sampling_from_probs(probs()[:rows])


def test_the_default_generator_is_the_one_that_stock_uses(flashinfer):
    def next_numbers():
        torch.manual_seed(1)
        flashinfer.sampling_from_probs(probs())
        return torch.rand(4, device=DEVICE)

    expected = next_numbers()
    with expecting(hits=1):
        assert next_numbers().equal(expected)


def test_flashinfer_advances_a_host_generator_as_it_would_a_gpus(flashinfer, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    advance, generator = inspect.unwrap(flashinfer.sampling.get_seed_and_offset), HostGenerator(5)
    first, second = (advance(6, generator) for _ in range(2))
    assert (first[0], second[0], second[1] - first[1], generator.get_offset()) == (5, 5, 8, 16)


def unaligned():
    return probs().new_empty(ROWS * VOCABULARY + 1)[1:].view(ROWS, -1).copy_(probs())


@pytest.mark.parametrize(
    ("reason", "arguments", "keywords"),
    [
        ("indices was given", lambda: [probs(), 5, 0.9, per_row(2, 0, dtype=torch.int32)], {}),
        ("check_nan was given", lambda: [probs(), 5, 0.9], {"check_nan": True}),
        ("filter_apply_order is unknown", lambda: [probs(), 5, 0.9, None, "top_p_first"], None),
        ("top_k is not a positive integer", lambda: [probs(), -1, 0.9], {}),
        ("a threshold has an unexpected shape", lambda: [probs(), per_row(1, 2), 0.9], {}),
        ("top_p has an unexpected dtype", lambda: [probs(), 5, per_row(1, 1, 1).half()], {}),
        ("top_p is out of range", lambda: [probs(), 5, 0.0], {}),
        ("top_p is not a number", lambda: [probs(), 5, None], {}),
        ("the input is not contiguous", lambda: [probs()[:, ::2], 5, 0.9], {}),
        ("the input is not a matrix", lambda: [probs()[None], 5, 0.9], {}),
        ("the dtype is not float32, bfloat16 or float16", lambda: [probs().double(), 5, 0.9], {}),
        pytest.param(
            "a tensor is not aligned to 16 bytes",
            lambda: [unaligned(), 5, 0.9],
            {},
            marks=pytest.mark.skipif(DEVICE != "cpu", reason="flashinfer's own kernel may fault"),
        ),
    ],
)
def test_a_declined_draw_has_not_touched_the_generator(flashinfer, reason, arguments, keywords):
    def scenario():
        generator = seeded()
        more = {} if keywords is None else {"filter_apply_order": "joint", **keywords}
        draw = flashinfer.top_k_top_p_sampling_from_probs
        return draw(*arguments(), generator=generator, **more), generator.get_state()

    assert_declined(scenario, reason)


def test_what_is_no_generator_gets_stocks_error(flashinfer):
    reason = "the generator gives no seed"
    assert_declined(lambda: flashinfer.sampling_from_probs(probs(), generator="7"), reason)


@pytest.mark.parametrize("source", ["def run(:", "def run(probs, seed, offset): 1 / 0"])
def test_a_failing_draw_is_raised_every_time(flashinfer, source):
    with substituting(from_source(source, f"sampling_from_probs_v{VOCABULARY}_seeded", "broken")):
        for _ in range(2):
            with pytest.raises(DrawFailed, match=r"solution broken failed.*FIB_APPLY_SAMPLING"):
                flashinfer.sampling_from_probs(probs())


@pytest.mark.parametrize(
    ("name", "thresholds", "flags"),
    [
        ("top_p_sampling_from_probs", (0.8,), ()),
        ("top_p_sampling_from_probs", (0.55,), ("p0.5",)),
        ("top_k_top_p_sampling_from_probs", (20, 0.55), ()),
        ("top_k_top_p_sampling_from_probs", (200, 0.05), ("k256", "p0.0")),
        ("min_p_sampling_from_probs", (0.05,), ()),
    ],
)
def test_thresholds_that_cost_more_need_evidence_of_their_own(flashinfer, name, thresholds, flags):
    calls = []
    with substituting(lambda call: calls.append(call) or Choice()):
        getattr(flashinfer.sampling, name)(probs(), *thresholds)
    assert [call.form.flags for call in calls] == [flags]
