"""`fib-apply selftest`: whether the kernels and adapters are right on this machine."""
