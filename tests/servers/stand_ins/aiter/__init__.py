"""A stand-in."""

from aiter.ops.attention import (  # noqa: F401
    get_mla_metadata_info_v1,
    get_mla_metadata_v1,
    get_ps_metadata_info_v1,
    get_ps_metadata_v1,
    mla_prefill_ps_asm_fwd,
    mla_reduce_v1,
    paged_attention_ragged,
)
from aiter.ops.gemm_op_a8w8 import *  # noqa: F403
from aiter.ops.mha import (  # noqa: F401
    flash_attn_varlen_fp8_pertensor_func,
    flash_attn_varlen_func,
    mha_batch_prefill_func,
)
from aiter.ops.rmsnorm import rms_norm, rmsnorm2d_fwd, rmsnorm2d_fwd_with_add  # noqa: F401
