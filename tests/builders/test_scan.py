"""What a solution's source says of how long it takes to load and to call."""

import ast

import pytest

from fib_apply.builders import python
from tests.builders.solutions import solution


@pytest.mark.parametrize(
    ("source", "built", "stalls"),
    [
        ("import math, torch as t\nfrom . import jax\nfrom .warp import x", True, ""),
        ('"""\nimport jax\n"""\nx = "torch.compile"  # import numba', True, ""),
        ("def f():\n    yield from warp\n    return my.torch.jit, torch.compiler", True, ""),
        ("import os; import absent.part as a", False, ""),
        ("from torch.utils import (\n    data,  # and\n    cpp_extension as c,\n)", False, ""),
        ("\ufeffimport math, \\\r\n  taichi.lang\r\n", False, "taichi"),
        ("if True: from helion import *", False, "helion"),
        ("x = importlib.import_module('cupy.cuda')", False, "cupy"),
        ("from torch import nn as n, compile as c", True, "torch.compile"),
        ("@(torch\n  .jit.script)\ndef f(): pass", True, "torch.jit"),
        ("import torch\nx = ('", True, ""),
    ],
)
def test_one_scan_without_ast_answers_both(source, built, stalls, monkeypatch):
    scanned = solution("scanned", source)
    with monkeypatch.context() as patch:
        patch.setattr(ast, "parse", None)
        found = python.is_built(scanned), python.why_it_stalls(scanned)
    assert (found[0], found[1].partition(",")[0]) == (built, stalls and f"it uses {stalls}")
