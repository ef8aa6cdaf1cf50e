"""A stand-in."""

__version__ = "1.0.1+stand.in"
