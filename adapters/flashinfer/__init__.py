"""The adapters of flashinfer, and of its ROCm port."""

from fib_apply.adapters.hosts import Host

HOST = Host(
    "flashinfer", "flashinfer-python", backend="cuda", delegates={"aiter": "aiter", "auto": "aiter"}
)
# Of a function that the port gives a choice of back end, its own kernel is the default.
WITH_NATIVE = ("enable_pdl", "backend='native'")
