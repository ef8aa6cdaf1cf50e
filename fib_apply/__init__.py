"""Trace flashinfer calls, measure faster kernels, and substitute the winners."""
