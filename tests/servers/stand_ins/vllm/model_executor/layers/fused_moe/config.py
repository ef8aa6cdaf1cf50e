FUSED_MOE_UNQUANTIZED_CONFIG = dict.fromkeys(("w1_scale", "w2_scale", "block_shape", "quant_dtype"))


def fp8_w8a8_moe_quant_config(w1_scale, w2_scale, block_shape=None):
    values = w1_scale, w2_scale, block_shape, "fp8"
    return dict(zip(FUSED_MOE_UNQUANTIZED_CONFIG, values, strict=True))
