"""`fib-apply tune`, from the command line."""

import json
import shlex
import sys

import pytest

from fib_apply.bench.scheduling.messages import Outcome
from tests.cli.commands import output
from tests.tracing import written
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = [pytest.mark.slow, on_the_cpu_back_end]
APPLICATION = """
import sys, torch, flashinfer
x = torch.ones(2, 128, dtype=torch.bfloat16)
for _ in range(7):
    flashinfer.rmsnorm(x, x[0].clone())
print("hits:", sys.modules["fib_apply"].stats()["hits"])
"""


def test_the_last_line_switches_on_what_was_promised(python, dataset_path):
    command = ["--cpu", "--", sys.executable, "-c", f"exec({APPLICATION!r})"]
    tuned = python("-m", "fib_apply", "tune", *command, FIB_MIN_SPEEDUP=0).stdout
    assert "hits: 0" in tuned and "the 7 substituted calls save" in tuned
    assert written.counts(dataset_path, "rmsnorm_h128") == [{"calls": 7}]

    words = shlex.split(tuned.splitlines()[-1])
    start = words.index("fib-apply")
    variables = dict(word.split("=", 1) for word in words[:start])
    assert python("-m", "fib_apply", *words[start + 1 :], **variables).stdout == "hits: 7\n"


def test_a_config_gives_one_ranks_workloads(tmp_path, dataset_path, monkeypatch):
    config = {"model_type": "qwen3", "hidden_size": 256, "intermediate_size": 1024, "head_dim": 64}
    config |= {"num_attention_heads": 16, "num_key_value_heads": 2, "max_position_embeddings": 99}
    (tmp_path / "config.json").write_text(json.dumps(config))
    results = [(None, Outcome(sizes=1))]
    monkeypatch.setattr("fib_apply.report.terminal.run_and_report", lambda *_, **__: results)
    monkeypatch.setenv("FIB_PATCH_TORCH", "1")
    printed = output("tune", "--cpu", "--model", tmp_path, "--tp", 4, "--page-size", 4)

    traced = written.workloads(dataset_path)
    ops = [workloads[0]["fib_apply"]["op"] for workloads in traced.values()]
    assert {"rmsnorm_h256", "rmsnorm_h64", "fused_add_rmsnorm_h256"} < set(traced)
    assert "gqa_ragged_prefill_causal_h4_kv1_d64" in traced
    assert "gqa_paged_prefill_causal_h4_kv1_d64_ps4" in traced
    products = {(op["n"], op["k"]) for op in ops if op["kind"] == "gemm"}
    assert products == {(6 * 64, 256), (256, 4 * 64), (512, 256)} and len(traced) == 9 + 3
    (decode,) = (op for op in ops if op["kind"] == "gqa_paged_decode")
    names = ("num_qo_heads", "num_kv_heads", "head_dim", "page_size", "window_left")
    assert [decode[name] for name in names] == [4, 1, 64, 4, -1]
    assert all(name in printed for name in traced) and "nothing to switch on" in printed
