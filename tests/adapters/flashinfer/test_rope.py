"""The contract of the ten rotary embeddings: each rule is honoured, or declined."""

import pytest
import torch

from tests.adapters.shared import expecting
from tests.attention import int32
from tests.ops import exact
from tests.substitution import DEVICE, assert_declined, normal

CACHED = "apply_rope_with_cos_sin_cache"
PLAIN = {"rope_scale": 1, "rope_theta": 1e4}
LLAMA = {
    **{"rope_scale": 8, "rope_theta": 5e5},
    **{"low_freq_factor": 1, "high_freq_factor": 4, "old_context_len": 8192},
}
INDPTR, OFFSETS, POSITIONS = [0, 2, 2, 3], [1000, 7, 30], [1000, 1001, 30]
either_way = pytest.mark.parametrize("suffix", ["", "_inplace"])
off_rocm = pytest.mark.skipif(bool(torch.version.hip), reason="the port reads indices as int32")


def turn(function, fused, call):
    """`fused` as `call(function, q, k)` leaves it, or would if it worked in place."""
    before, (q, k, _) = fused.clone(), fused.split([fused.shape[1] - 3, 2, 1], 1)
    returned = call(function, q, k)
    if function.__name__.endswith("_inplace"):
        assert returned is None
        return fused
    assert type(returned) is tuple and all(each.is_contiguous() for each in returned)
    assert fused.equal(before)
    return torch.cat([*(each.view(len(q), -1, q.shape[2]) for each in returned), fused[:, -1:]], 1)


def assert_turned(got, before, angles, interleave, angle_error=0.0):
    """All but the last head, which stands for the values, and is untouched."""
    expected = exact.rope(before[:, :-1], angles, interleave)
    radius = 2**0.5 * before.abs().max().item()
    rtol, atol = torch.finfo(got.dtype).eps / 2, radius * (angle_error + 2**-19)
    torch.testing.assert_close(got[:, :-1].double().cpu(), expected, rtol=rtol, atol=atol)
    assert got[:, -1].equal(before[:, -1])
    assert got[..., 2 * angles.shape[1] :].equal(before[..., 2 * angles.shape[1] :])


def cache_of(angles):
    return torch.cat([angles.cos(), angles.sin()], 1).float().to(DEVICE)


@either_way
@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize(
    ("heads", "dim", "width", "dtype", "index"),
    [
        (7, 128, 128, torch.bfloat16, torch.int32),
        (1, 256, 48, torch.float16, torch.int32),
        pytest.param(130, 64, 64, torch.bfloat16, torch.int64, marks=off_rocm),
    ],
    ids=["whole head", "part of a head", "many heads"],
)
def test_from_a_cache(flashinfer, one_call, suffix, is_neox, heads, dim, width, dtype, index):
    angles, fused = torch.rand(9, width // 2).double() * 6, normal(2, heads + 3, dim, dtype=dtype)
    before, positions = fused.clone(), int32([8, 0]).to(index)

    def call(function, q, k):
        return function(positions, q.flatten(1), k.flatten(1), dim, cache_of(angles), is_neox)

    got = turn(getattr(flashinfer, CACHED + suffix), fused, call)
    assert_turned(got, before, angles[[8, 0]], not is_neox)


@either_way
def test_the_tail_of_wider_heads_as_latent_attention_passes_it(flashinfer, one_call, suffix):
    angles, wide = torch.rand(9, 32).double() * 6, normal(2, 6, 192)
    before, positions = wide.clone(), int32([3, 5])

    def call(function, q, k):
        return function(positions, q, k, 64, cache_of(angles), is_neox=False)

    got = turn(getattr(flashinfer, CACHED + suffix), wide[..., 128:], call)
    assert_turned(got, before[..., 128:], angles[[3, 5]], interleave=True)
    assert wide[..., :128].equal(before[..., :128])


@either_way
@pytest.mark.parametrize("by", ["", "_pos_ids"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rope", {}),
        ("rope", {"rotary_dim": 32, "interleave": True, "rope_scale": 2.5, "rope_theta": 1e6}),
        ("llama31_rope", {}),
        ("llama31_rope", {"rotary_dim": 96, "rope_scale": 32, "old_context_len": 512}),
        ("llama31_rope", {"interleave": True, "low_freq_factor": 2, "high_freq_factor": 9.0}),
    ],
    ids=str,
)
def test_computed_angles(flashinfer, one_call, suffix, by, name, options):
    fused = normal(3, 6, 128, dtype=torch.float16)
    before, places = fused.clone(), [POSITIONS] if by else [INDPTR, OFFSETS]

    def call(function, q, k):
        return function(q, k, *map(int32, places), **options)

    got = turn(getattr(flashinfer, f"apply_{name}{by}{suffix}"), fused, call)
    constants = {"rotary_dim": 128} | (PLAIN if name == "rope" else LLAMA) | options
    interleave = constants.pop("interleave", False)
    angles = torch.tensor(POSITIONS)[:, None] * exact.rope_frequencies(**constants)
    assert_turned(got, before, angles, interleave, angle_error=1001 * 2**-20)


def test_tokens_outside_every_request_are_left_alone(flashinfer, one_call):
    """A captured batch is padded."""
    fused = normal(5, 5, 64)
    before, places = fused.clone(), (int32([1, 1, 3, 4, 4]), int32([0, 9, 2, 0]))
    got = turn(flashinfer.apply_rope_inplace, fused, lambda f, q, k: f(q, k, *places))
    angles = torch.tensor([0, 9, 10, 2, 0])[:, None] * exact.rope_frequencies(64, **PLAIN)
    assert_turned(got, before, angles, interleave=False, angle_error=10 * 2**-20)
    assert got[::4].equal(before[::4])


def test_the_same_tokens_in_another_number_of_requests(flashinfer):
    q, k = normal(3, 2, 64), normal(3, 1, 64)
    batches = [([0, 3], [4]), ([0, 1, 2, 3], [4, 5, 6]), ([0, 0, 2, 3], [0, 4, 6])]
    with expecting(hits=4):
        results = [flashinfer.apply_rope(q, k, *map(int32, batch)) for batch in batches]
        expected = flashinfer.apply_rope_pos_ids(q, k, int32([4, 5, 6]))
    torch.testing.assert_close(results, [expected] * 3, rtol=0, atol=0)


def usual(dim=64, **changed):
    q, k = normal(3, 4, dim), normal(3, 2, dim)
    return {"q": q, "k": k, "pos_ids": int32([5, 1, 2]), **changed}


DECLINED = {
    "the head size is not 64, 128, 256 or 512": lambda: usual(96),
    "the rotary dimension is unusual": lambda: usual(rotary_dim=24, interleave=True),
    "a frequency parameter is out of range": lambda: usual(rope_scale=-1.0),
    "a frequency parameter is not a number": lambda: usual(rope_theta="large"),
    "q or k has an unexpected shape": lambda: usual(k=normal(3, 64)),
    "k has an unexpected shape": lambda: usual(k=normal(4, 2, 64)),
    "q is not laid out token by token": lambda: usual(q=normal(4, 3, 64).transpose(0, 1)),
    "positions has an unexpected dtype": lambda: usual(pos_ids=int32([5, 1, 2]).to(torch.int16)),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_declined(flashinfer, reason):
    assert_declined(lambda: flashinfer.apply_rope_pos_ids(**DECLINED[reason]()), reason)


@pytest.mark.parametrize(
    ("reason", "width", "cache"),
    [
        ("cos_sin_cache has an unexpected dtype", 128, normal(8, 64)),
        ("cos_sin_cache is not contiguous", 128, normal(8, 128).float()[:, :64]),
        ("q or k has an unexpected shape", 160, normal(8, 64).float()),
    ],
    ids=["dtype", "strides", "half a head"],
)
def test_declined_with_a_cache(flashinfer, reason, width, cache):
    def scenario():
        return getattr(flashinfer, CACHED)(int32([1]), normal(1, width), normal(1, 64), 64, cache)

    assert_declined(scenario, reason)


def test_an_indptr_of_the_wrong_length_is_declined(flashinfer):
    def scenario():
        return flashinfer.apply_rope(*normal(2, 3, 2, 64), int32([0, 3]), int32([0, 0]))

    assert_declined(scenario, "indptr has an unexpected shape")
