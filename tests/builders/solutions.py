"""Solutions as a user writes them."""

import textwrap

from fib_apply.data import Solution

NORM = """
import torch

def run(hidden_states, weight):
    x = hidden_states.float()
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + {eps}) * weight).bfloat16()
"""
TRITON_NORM = """
import triton
import triton.language as tl

@triton.jit
def kernel(x, weight, out, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    at = tl.program_id(0) * WIDTH + columns
    row = tl.load(x + at).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / WIDTH + {eps})
    tl.store(out + at, row * scale * tl.load(weight + columns).to(tl.float32))

def run(hidden_states, weight, output):
    kernel[(len(hidden_states),)](hidden_states, weight, output, len(weight))
"""
TRITON_ADD_NORM = """
import triton
import triton.language as tl

@triton.jit
def kernel(x, residual, weight, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    at = tl.program_id(0) * WIDTH + columns
    row = tl.load(x + at).to(tl.float32) + tl.load(residual + at).to(tl.float32)
    tl.store(residual + at, row)
    scale = tl.rsqrt(tl.sum(row * row) / WIDTH + 1e-6)
    tl.store(x + at, row * scale * tl.load(weight + columns).to(tl.float32))

def run(hidden_states, residual, weight):
    kernel[(len(hidden_states),)](hidden_states, residual, weight, len(weight))
    return hidden_states
"""


def solution(name, source, definition="rmsnorm_h128", files=None, **spec):
    """`source` is main.py, whose `run` is the entry point."""
    usual = {"language": "python", "target_hardware": ["any"], "entry_point": "main.py::run"}
    texts = {"main.py": source, **(files or {})}
    sources = [{"path": path, "content": textwrap.dedent(text)} for path, text in texts.items()]
    return Solution(
        name=name, definition=definition, author="tests", spec=usual | spec, sources=sources
    )


def returning(name, expression, definition="rmsnorm_h128"):
    source = f"import os, time, torch\ndef run(x, weight):\n    return {expression}\n"
    return solution(name, source, definition)
