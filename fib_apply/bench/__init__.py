"""Checks and times solutions through the adapters, against stock flashinfer."""
