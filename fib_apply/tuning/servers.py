"""How each server makes the calls that are adapted, as read from its source.

The releases are vLLM 0.36.0 and SGLang 1.0.1. On NVIDIA, all of these call flashinfer's attention
only when it is chosen as their back end. On ROCm, aiter is on for SGLang, as in its image, and off
for vLLM, as by default.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Way(NamedTuple):
    """An adapter and a form, in which its own `setup` can make the call."""

    adapter: str
    flags: tuple[str, ...] = ()
    backend: str = "auto"
    causal: bool = True
    heads: tuple[int, ...] = ()  # if it is only for ranks with so many


Ways = tuple[Way, ...]
ANY_ROWS = range(1 << 31)
LAYERS = ("the norms of q and k", "RoPE", "the activation", "the KV append")


class Server(NamedTuple):
    """What is empty, the server does with kernels that no adapter reaches."""

    decode: Ways
    prefill: Ways
    latent_decode: Ways = ()
    latent_prefill: Ways = ()
    page_size: int = 1
    any_page_size: bool = True  # otherwise its attention sees pages of one token, whatever is set
    joint_cache: bool = False  # whether a head's keys and values lie side by side
    norms: str = ""  # the host that it calls for them
    layers: tuple[str, ...] = ()  # those of LAYERS that it calls flashinfer for
    norms_in_place: bool = False  # those of q and k
    products: Mapping[str, range] = {"linear": ANY_ROWS}  # the first adapter that takes the rows
    fp8_products: Mapping[str, str] = {}  # an adapter for each way of scaling
    experts: str = ""
    samplers: tuple[str, ...] = ()
    # The fields that differ for a model with sinks, or with a window.
    with_sinks: Mapping[str, Any] = {"decode": (), "prefill": ()}
    with_window: Mapping[str, Any] = {}


_OUT, _LSE = ("out",), ("lse",)
_DECODE = (Way("batch_decode"), Way("batch_decode", ("graph",)))
_RAGGED = Way("ragged_prefill")


def _unified(*flags: str, **fields: Any) -> dict[str, Any]:
    return dict.fromkeys(("decode", "prefill"), (Way("aiter_unified_attention", flags),)) | fields


SERVERS = {
    "flashinfer": Server(
        _DECODE,
        (_RAGGED, Way("paged_prefill")),
        (Way("batch_mla"),),
        (_RAGGED, Way("batch_mla")),
        with_sinks={"prefill": (Way("paged_prefill", (), "fa2"),)},
        fp8_products={"tensor": "bmm_fp8", "row": "scaled_mm"},
        experts="cutlass_fused_moe",
        norms="flashinfer",
        layers=LAYERS,
    ),
    "mini-sglang": Server(
        _DECODE,
        (Way("paged_prefill", (), "fa2"),),
        any_page_size=False,
        norms="flashinfer",
        layers=LAYERS[:3],
        norms_in_place=True,
        experts="minisgl_fused_experts",
        samplers=("softmax", "sampling_from_probs", "top_p_sampling_from_probs"),
    ),
    "sglang": Server(
        _DECODE,
        # A prompt with a cached prefix is attended to in two parts, which are then merged.
        (_RAGGED, Way("ragged_prefill", _LSE), Way("paged_prefill", _LSE, "fa2", causal=False)),
        (Way("batch_mla", _OUT),),
        (_RAGGED, Way("batch_mla", _OUT)),
        any_page_size=False,
        norms="flashinfer",
        experts="sglang_fused_experts",
        samplers=("top_k_top_p_sampling_from_probs",),
    ),
    "sglang-rocm": Server(
        (Way("aiter_paged_decode", _OUT),),
        (Way("aiter_paged_prefill"),),
        (
            Way("aiter_mla_decode", heads=(16, 128)),
            Way("aiter_mla_decode", ("scheduled", "splits_32"), heads=(32, 64)),
        ),
        (Way("aiter_ragged_prefill"), Way("aiter_mla_prefill", heads=(16, 128))),
        any_page_size=False,
        norms="aiter",
        products={"aiter_gemm_a16w16": ANY_ROWS},
        with_sinks=_unified("long", "out", any_page_size=True),
        with_window=_unified("long", "out", any_page_size=True),
        fp8_products={
            "tensor": "scaled_mm",
            "row": "aiter_gemm_a8w8_bpreshuffle",
            "block": "aiter_triton_gemm_a8w8_blockscale",
            "block on gfx950": "aiter_gemm_a8w8_blockscale_bpreshuffle",
        },
        experts="aiter_fused_moe",
    ),
    "vllm": Server(
        (Way("xqa_decode", _OUT),),
        (Way("paged_prefill", _OUT),),
        page_size=16,
        joint_cache=True,
        with_sinks={"prefill": (Way("paged_prefill", _OUT, "fa2"),)},
        experts="vllm_triton_experts",
        samplers=("top_p_sampling_from_probs", "top_k_top_p_sampling_from_logits"),
    ),
    "vllm-rocm": Server(
        (Way("vllm_paged_decode", ("out", "packed")),),
        (Way("vllm_paged_decode", ("fresh", "out", "packed")),),
        (Way("aiter_mla_decode", ("scheduled",)),),
        (Way("aiter_ragged_prefill"),),
        page_size=16,
        products={"vllm_wvsplitk": range(6), "vllm_wvsplitkrc": range(10, 129), "linear": ANY_ROWS},
        with_sinks=_unified("out", "scaled", page_size=64, joint_cache=True),
        fp8_products={"tensor": "scaled_mm", "row": "scaled_mm", "block": "vllm_block_scaled_mm"},
        experts="vllm_triton_experts",
    ),
}
