"""A Llama decode loop, taken through tracing, measuring and substituting."""
