"""SGLang's own aiter back end, from its wheel, down to the patched functions.

`.ci/servers` installs it. Only the model runner is made up here, and aiter is the stand-in.
"""

import importlib
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from tests.adapters.shared import expecting
from tests.attention import assert_output
from tests.servers.conftest import needs
from tests.servers.stand_ins.server_maths import attend
from tests.substitution import DEVICE, normal

pytestmark = needs("sglang")

# Each request is its queries and its keys, of which those before the queries are cached.
DECODE, EXTEND = ((1, 150), (1, 1), (1, 9)), ((20, 70), (1, 9), (5, 5))
PROMPTS = ((20, 20), (5, 5))
SLOTS, MOST_REQUESTS, CONTEXT, SCALE = 512, 8, 256, 0.1
DTYPE, FP8 = torch.bfloat16, torch.float8_e4m3fn


@pytest.fixture(scope="module")
def aiter_backend():
    """SGLang imports torchvision for its vision models, and PyPI's does not fit a CPU's torch."""
    from transformers.utils import is_torchvision_available

    with pytest.MonkeyPatch.context() as changes:
        if not is_torchvision_available():  # transformers keeps this answer
            for name in ("", ".transforms", ".transforms.functional"):
                changes.setitem(sys.modules, f"torchvision{name}", MagicMock())
        yield importlib.import_module("sglang.srt.layers.attention.aiter_backend")


@pytest.fixture
def start(aiter_backend, monkeypatch, request, tmp_path):
    """`start(hf_config, page, cache_dtype)` gives the back end of a server with that model."""
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.runtime_context import get_context

    # The constructor changes these for the whole process.
    for name in ("_use_mla_ps_kernel", "fast_mode", "intra_batch_mode"):
        monkeypatch.setattr(aiter_backend, name, getattr(aiter_backend, name))

    def start(hf_config, page=1, cache_dtype=DTYPE):
        torch.manual_seed(0)
        arguments = get_context().override_server_args(page_size=page, attention_backend="aiter")
        arguments.install()
        request.addfinalizer(arguments.restore)
        hf_config.save_pretrained(tmp_path)
        model = ModelConfig(str(tmp_path), trust_remote_code=False, dtype="bfloat16")
        return aiter_backend.AiterAttnBackend(runner(model, page, cache_dtype))

    return start


def llama():
    from transformers import LlamaConfig

    sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaConfig(architectures=["LlamaForCausalLM"], **sizes)


def deepseek(heads):
    from transformers import DeepseekV3Config

    sizes = {"num_attention_heads": heads, "num_key_value_heads": heads}
    return DeepseekV3Config(architectures=["DeepseekV3ForCausalLM"], **sizes)


def runner(model, page, dtype):
    from sglang.srt.configs.model_config import AttentionArch
    from sglang.srt.mem_cache import memory_pool
    from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
    from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator
    from sglang.srt.mem_cache.kv.alloc.runner_ids import RunnerIds

    if model.attention_arch == AttentionArch.MLA:
        kind, sizes = memory_pool.MLATokenToKVPool, (model.kv_lora_rank, model.qk_rope_head_dim)
    else:
        kind, sizes = memory_pool.MHATokenToKVPool, (model.get_num_kv_heads(1), model.head_dim)
    pool = kind(SLOTS, page, dtype, *sizes, 1, DEVICE, False)
    if page == 1:
        allocator = TokenToKVPoolAllocator(SLOTS, dtype, DEVICE, pool, False)
    else:
        allocator = PagedTokenToKVPoolAllocator(SLOTS, page, dtype, DEVICE, pool, False)
    table = memory_pool.ReqToTokenPool(MOST_REQUESTS, CONTEXT, DEVICE, False)
    shared = {"token_to_kv_pool": pool, "token_to_kv_pool_allocator": allocator, "device": DEVICE}
    return SimpleNamespace(
        model_config=model,
        kv_cache_dtype=dtype,
        req_to_token_pool=table,
        runner_ids=RunnerIds(req_to_token=table.req_to_token, page_size=page, **shared),
        is_draft_worker=False,
        decode_attention_backend_str="aiter",
        **shared,
    )


def attention(heads, dim, kv_heads, **options):
    from sglang.srt.layers.radix_attention import RadixAttention

    return RadixAttention(heads, dim, SCALE, kv_heads, layer_id=0, **options)


def schedule(backend, requests):
    """A batch with the scheduler's dtypes, and each request's slots, in scattered pages."""
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

    (queries, lengths), page = zip(*requests, strict=True), backend.page_size
    counts, rows = [-(-n // page) for n in lengths], [5, 2, 7][: len(requests)]
    pages = (torch.randperm(SLOTS // page)[: sum(counts)] + 1).split(counts)
    slots = []
    for row, own, length in zip(rows, pages, lengths, strict=True):
        slots.append((own[:, None] * page + torch.arange(page)).flatten()[:length].to(DEVICE))
        backend.req_to_token[row, :length] = slots[-1]
    batch = ForwardBatch(
        forward_mode=ForwardMode.DECODE if max(queries) == 1 else ForwardMode.EXTEND,
        batch_size=len(requests),
        input_ids=torch.zeros(sum(queries), dtype=torch.int64, device=DEVICE),
        req_pool_indices=torch.tensor(rows, device=DEVICE),
        seq_lens=torch.tensor(lengths, device=DEVICE),
        seq_lens_cpu=torch.tensor(lengths),
        seq_lens_sum=sum(lengths),
        out_cache_loc=newest(slots, requests),
    )
    if max(queries) > 1:
        cached = [length - count for count, length in requests]
        batch.extend_seq_lens_cpu, batch.extend_prefix_lens_cpu = [*queries], cached
        both = torch.tensor([queries, cached], dtype=torch.int32, device=DEVICE)
        batch.extend_seq_lens, batch.extend_prefix_lens = both
    return batch, slots


def newest(tensors, requests):
    return torch.cat([x[-count:] for x, (count, _) in zip(tensors, requests, strict=True)])


def fill(caches, contents, slots, unwritten):
    """With NaN in the slots of no request, and in those that SGLang must write itself."""
    for cache, values in zip(caches, contents, strict=True):
        whole = torch.full_like(cache, torch.nan, dtype=DTYPE)
        whole[torch.cat(slots)] = values
        whole[unwritten] = torch.nan
        cache.copy_(whole)


def assert_served(backend, layer, requests, graph=False, save_kv_cache=True):
    """Three steps on other slots and values, so that some come after the live check.

    With `graph`, the metadata lies in the buffers of SGLang's graphs, but nothing is captured.
    """
    queries, lengths = zip(*requests, strict=True)
    caches = backend.kv_layers.read(0).kv()
    forward = backend.forward_decode if max(queries) == 1 else backend.forward_extend
    if graph:
        backend.init_cuda_graph_state(MOST_REQUESTS, MOST_REQUESTS)
    with expecting(hits=3, checked=True):
        for step in range(3):
            batch, slots = schedule(backend, requests)
            q = normal(sum(queries), layer.tp_q_head_num, layer.qk_head_dim)
            k, v = (
                normal(sum(lengths), layer.tp_k_head_num, dim).to(caches[0].dtype).to(DTYPE)
                for dim in (layer.qk_head_dim, layer.v_head_dim)
            )
            if backend.use_mla and layer.tp_k_head_num == 1:  # values are part of the latent
                v = k[..., : layer.v_head_dim]
            if save_kv_cache:
                fill(caches, (k, v), slots, batch.out_cache_loc)
            if graph:
                backend.init_forward_metadata_out_graph(batch, in_capture=step == 0)
            else:
                backend.init_forward_metadata(batch)
            k, v = k.split(lengths), v.split(lengths)
            out = forward(q, newest(k, requests), newest(v, requests), layer, batch, save_kv_cache)
            parts = zip(q.split(queries), k, v, strict=True)
            expected = torch.cat([attend(*x, SCALE, cap=layer.logit_cap) for x in parts])
            assert_output(out.view(expected.shape), expected)


@pytest.mark.parametrize(("page", "cap"), [(1, 0.0), (1, 2.0), (16, 0.0)])
@pytest.mark.parametrize("requests", [DECODE, EXTEND], ids=["decode", "extend"])
def test_its_default_attention_is_served(start, requests, page, cap):
    assert_served(start(llama(), page), attention(4, 64, 2, logit_cap=cap), requests)


@pytest.mark.parametrize("requests", [DECODE, EXTEND], ids=["decode", "extend"])
def test_its_unified_attention_is_served(start, monkeypatch, requests):
    monkeypatch.setenv("SGLANG_USE_AITER_UNIFIED_ATTN", "1")
    assert_served(start(llama(), 16), attention(4, 64, 2), requests)


def test_decode_on_a_graphs_buffers_is_served(start):
    assert_served(start(llama()), attention(4, 64, 2), DECODE, graph=True)


def test_decode_on_an_fp8_cache_is_served(start):
    assert_served(start(llama(), cache_dtype=FP8), attention(4, 64, 2), DECODE)


@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize(("heads", "scheduled"), [(16, False), (32, True)])
def test_latent_decode_is_served(start, monkeypatch, heads, scheduled, graph):
    def empty(*sizes, real=torch.empty, **options):  # SGLang asks for a schedule on "cuda"
        return real(*sizes, **options | ({"device": DEVICE} if "device" in options else {}))

    backend = start(deepseek(heads))
    monkeypatch.setattr(torch, "empty", empty)
    assert_served(backend, attention(heads, 576, 1, v_head_dim=512), DECODE, graph)
    assert (backend.forward_metadata.work_metadata is not None) == scheduled


def test_latent_prefill_is_served(start):
    assert_served(start(deepseek(16)), attention(16, 576, 1, v_head_dim=512), EXTEND)


def test_a_latent_models_first_prefill_is_served(start):
    """The model stores the latent itself, and passes expanded keys and values."""
    layer = attention(16, 192, 16, v_head_dim=128)
    assert_served(start(deepseek(16)), layer, PROMPTS, save_kv_cache=False)
