"""The adapter of SGLang's own expert layer. Its other calls are flashinfer's and aiter's."""

from fib_apply.adapters.hosts import Host

HOST = Host("sglang", "sglang", lazy=True)
