"""A stand-in."""

from aiter.ops.attention import (  # noqa: F401
    get_mla_metadata_info_v1,
    get_mla_metadata_v1,
    paged_attention_ragged,
)
from aiter.ops.mha import flash_attn_varlen_func, mha_batch_prefill_func  # noqa: F401
from aiter.ops.rmsnorm import rms_norm, rmsnorm2d_fwd, rmsnorm2d_fwd_with_add  # noqa: F401
