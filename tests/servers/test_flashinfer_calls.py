"""The keywords with which vLLM 0.36.0 and SGLang 1.0.1 call flashinfer's wrappers."""

import inspect

import pytest
import torch

from tests.adapters.shared import expecting
from tests.attention import assert_output, int32, workspace
from tests.prefill import starts
from tests.servers.calls import Step

HEADS = {"num_qo_heads": 4, "num_kv_heads": 2}
DTYPES = dict.fromkeys(("q_data_type", "kv_data_type"), torch.bfloat16)
VLLM_PLAN = {
    **{**HEADS, **DTYPES, "page_size": 16, "sm_scale": 0.1, "window_left": -1},
    **{"logits_soft_cap": None, "fixed_split_size": -1, "disable_split_kv": False},
}
VLLM_RUN = {"q_scale": 1.0, "k_scale": 1.0, "v_scale": 1.0}
SGLANG_RUN = {"sm_scale": 0.1, "logits_soft_cap": 0.0, "k_scale": None, "v_scale": None}
NEWER = {"o_data_type": torch.bfloat16, "q_len_per_req": 1, "kv_cache_sf": None}


def newer(function):
    """The servers need a later flashinfer than the oldest that is tested."""
    function = getattr(getattr(function, "__self__", None), "_plan_impl", function)
    known = inspect.signature(function).parameters
    return {name: value for name, value in NEWER.items() if name in known}


def table_of(step):
    indptr, indices, last = step.page_table()
    return indptr, indices, last[: len(step.requests)]


def test_vllms_decode(flashinfer):
    step = Step(((1, 40), (1, 3)))
    table = dict(zip(("indptr", "indices", "last_page_len"), table_of(step), strict=True))
    table |= {name: table[name].cpu() for name in ("indptr", "last_page_len")}
    buffers = {f"paged_kv_{n}_buffer": x for n, x in zip(table, table_of(step), strict=True)}
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace(), "NHD", True, use_tensor_cores=True, backend="fa2", **buffers
    )
    plan = table | VLLM_PLAN | {"head_dim": 64, "pos_encoding_mode": "NONE", "data_type": None}
    plan |= {"rope_scale": None, "rope_theta": None, "non_blocking": True}

    with expecting(hits=2):
        full = {"block_tables": None, "seq_lens": int32(step.lengths).cpu(), **newer(wrapper.plan)}
        wrapper.plan(**plan, **full)
        wrapper.run(step.q, (step.k, step.v), **VLLM_RUN, out=step.out, sinks=None)
        fast = flashinfer.decode.fast_decode_plan
        fast(wrapper, **plan, **newer(fast))
        out = wrapper.run(step.q, (step.k, step.v), **VLLM_RUN, out=step.out, sinks=None)
    assert_output(out, step.expected())


def test_vllms_prefill(flashinfer):
    step = Step(((1, 40), (7, 7)))
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(), "NHD", backend="fa2")
    options = {"seq_lens": int32(step.lengths).cpu(), "head_dim_qk": 64, "causal": True}
    known = inspect.signature(wrapper.plan).parameters
    options |= {"o_data_type": step.dtype} if "o_data_type" in known else {}

    with expecting(hits=1):
        wrapper.plan(starts(step.queries).cpu(), *table_of(step), **VLLM_PLAN, **options)
        out = wrapper.run(step.q, (step.k, step.v), **VLLM_RUN, out=step.out)
    assert_output(out, step.expected())


@pytest.mark.parametrize("tensor_cores", [False, True])
def test_sglangs_decode(flashinfer, tensor_cores):
    step = Step(((1, 40), (1, 3)), page=1)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace(), "NHD", backend="fa2", use_tensor_cores=tensor_cores
    )
    options = dict.fromkeys(("data_type", "q_data_type"), step.dtype)
    options |= {"non_blocking": True, "fixed_split_size": None, "disable_split_kv": False}

    with expecting(hits=1):
        wrapper.begin_forward(*table_of(step), 4, 2, 64, 1, **options)
        out = wrapper.forward(step.q.contiguous(), (step.k[:, 0], step.v[:, 0]), **SGLANG_RUN)
    assert_output(out, step.expected())


def test_sglangs_prefill(flashinfer):
    step = Step(((1, 40), (7, 7)), page=1)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(), "NHD", backend="fa2")
    unset = ("custom_mask", "fixed_split_size", "prefix_len_ptr", "token_pos_in_items_ptr")
    options = dict.fromkeys((*unset, "max_item_len_ptr")) | DTYPES
    options |= {"non_blocking": True, "token_pos_in_items_len": 0}

    with expecting(hits=1):
        wrapper.begin_forward(starts(step.queries), *table_of(step), 4, 2, 64, 1, **options)
        cache = step.k[:, 0], step.v[:, 0]
        out = wrapper.forward(step.q, cache, causal=True, window_left=-1, **SGLANG_RUN)
    assert_output(out, step.expected())
