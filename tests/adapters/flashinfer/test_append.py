"""The contract of `append_paged_kv_cache`: each rule is honoured, or declined."""

import contextlib

import pytest
import torch

from fib_apply.dispatch import active
from tests.adapters.shared import expecting
from tests.attention import int32
from tests.substitution import assert_declined, normal

REQUESTS, POSITIONS = [0, 0, 2, 1], [3, 4, 0, 1]
LENGTHS = [5, 2, 1]


def table(page_size, spare=0):
    """For LENGTHS, in pages that count down from 9. Then each request's pages, as lists."""
    free = iter(range(9, 0, -1))
    pages = [[next(free) for _ in range(0, length, page_size)] for length in LENGTHS]
    starts = [sum(map(len, pages[:end])) for end in range(4)]
    last = [(length - 1) % page_size + 1 for length in LENGTHS]
    flat = [page for request in pages for page in request] + [0] * spare
    return (int32(flat), int32(starts), int32(last)), pages


def appended(cache, new, pages):
    """`cache` is [pages, 2, page_size, heads, dim], and `new` [tokens, 2, heads, dim]."""
    expected, page_size = cache.clone(), cache.shape[2]
    for entry, request, position in zip(new, REQUESTS, POSITIONS, strict=True):
        expected[pages[request][position // page_size], :, position % page_size] = entry
    return expected


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.parametrize(
    ("page_size", "heads", "dim", "dtype", "index"),
    [
        (4, 3, 128, torch.bfloat16, torch.int32),
        (3, 1, 256, torch.float16, torch.int64),
        (1, 2, 64, torch.bfloat16, torch.int32),
    ],
    ids=["usual", "odd", "no token axis"],
)
def test_writes_its_slots_and_no_others(
    flashinfer, one_call, layout, stacked, page_size, heads, dim, dtype, index
):
    fused, (page_table, pages) = normal(4, 5, heads, dim, dtype=dtype), table(page_size)
    page = [page_size, heads][:: 1 if layout == "NHD" else -1]
    stored = normal(10, 2, *page, dim, dtype=dtype)
    stored = stored if stacked else stored.transpose(0, 1).contiguous().transpose(0, 1)
    by_token = stored if layout == "NHD" else stored.transpose(2, 3)
    expected = appended(by_token, fused[:, 3:], pages)
    given = by_token[:, :, 0] if page_size == 1 else stored
    returned = flashinfer.append_paged_kv_cache(
        *(fused[:, 3], fused[:, 4], int32(REQUESTS).to(index), int32(POSITIONS).to(index)),
        given if stacked else given.unbind(1),
        *page_table,
        kv_layout=layout,
    )
    assert returned is None
    assert by_token.equal(expected)


def test_growing_tables_and_other_caches_share_one_key(flashinfer):
    new, places = normal(4, 2, 2, 64), (int32(REQUESTS), int32(POSITIONS))
    site = next(each for each in active.sites if each.adapter.name.startswith("append"))
    with expecting(hits=6):
        for step in range(6):
            cache, (page_table, pages) = normal(10 + step % 2, 2, 4, 2, 64), table(4, spare=step)
            expected = appended(cache, new, pages)
            flashinfer.append_paged_kv_cache(*new.unbind(1), *places, cache, *page_table)
            assert cache.equal(expected)
        (route,) = site.routes.values()
        assert len(route.variants) == 2  # one for each cache, and none for a table


def append(flashinfer, **changed):
    names = ("kv_indices", "kv_indptr", "kv_last_page_len")
    arguments = {
        **{"append_key": normal(4, 2, 64), "append_value": normal(4, 2, 64)},
        **{"batch_indices": int32(REQUESTS), "positions": int32(POSITIONS)},
        "paged_kv_cache": normal(10, 2, 4, 2, 64),
        **dict(zip(names, table(4)[0], strict=True)),
    } | {name: make() for name, make in changed.items()}
    flashinfer.append_paged_kv_cache(**arguments)
    return arguments["paged_kv_cache"]


BAD_TABLES = {
    "kv_indices has an unexpected dtype": {"kv_indices": lambda: table(4)[0][0].long()},
    "kv_indptr has an unexpected shape": {"kv_last_page_len": lambda: int32([1, 2])},
    "the last dimension of kv_indices is not contiguous": {
        "kv_indices": lambda: table(4)[0][0].repeat_interleave(2)[::2]
    },
}
DECLINED = {
    **BAD_TABLES,
    "the layout is unknown": {"kv_layout": lambda: "DHN"},
    "the cache has an unexpected shape": {"paged_kv_cache": lambda: normal(10, 2, 4, 3, 64)},
    "the cache has an unexpected dtype": {"paged_kv_cache": lambda: normal(10, 2, 4, 2, 64).half()},
    "keys and values differ in strides": {
        "paged_kv_cache": lambda: (normal(10, 4, 2, 64), normal(10, 2, 4, 2, 64)[:, 1])
    },
    "the arguments are not understood": {"paged_kv_cache": lambda: [*normal(2, 10, 4, 2, 64)]},
    "append_value has an unexpected shape": {"append_value": lambda: normal(4, 1, 64)},
    "positions has an unexpected shape": {"positions": lambda: int32([0])},
}


@pytest.mark.parametrize("reason", DECLINED)
def test_declined(flashinfer, reason):
    assert_declined(lambda: append(flashinfer, **DECLINED[reason]), reason)


@pytest.mark.parametrize("reason", BAD_TABLES)
def test_a_bad_table_is_noticed_after_good_ones(flashinfer, reason):
    with expecting(hits=2, declined={reason: 1}):
        append(flashinfer)
        with contextlib.suppress(Exception):  # flashinfer's own
            append(flashinfer, **BAD_TABLES[reason])
        append(flashinfer)
