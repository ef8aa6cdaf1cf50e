"""The adapter of mini-sglang's own expert layer. Its other calls are flashinfer's and torch's."""

from fib_apply.adapters.hosts import Host

HOST = Host("minisgl", "minisgl", lazy=True, package="minisgl.moe")
