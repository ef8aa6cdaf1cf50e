"""`fib-apply demo`."""

import re

import pytest
import torch

from tests.cli.commands import refusal
from tests.demo.checkpoints import CHAT, WORDS, reference_model, save_tiny
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = on_the_cpu_back_end
OPS = (
    *("rmsnorm", "fused_add_rmsnorm", "rope", "append_paged_kv_cache", "gqa_paged_decode"),
    *("silu_and_mul", "gemm_n384_k256_bf16", "top_k_top_p_sampling_from_probs_v1024_joint"),
)


@pytest.mark.exhaustive
def test_the_three_steps_without_and_with_torchs_linear(python, tmp_path, dataset_path):
    scratch = tmp_path / "tmp"
    scratch.mkdir()
    finished = python("-m", "fib_apply", "demo", TMPDIR=scratch, FIB_PATCH_TORCH=1)
    notice, traced, measured, applied = re.split(r"^\d\. ", finished.stdout, flags=re.MULTILINE)
    assert "no GPU" in notice
    for op in OPS:
        assert re.search(rf"^ *{op}\S* +[1-9]\d* +[1-9]", traced, re.MULTILINE)
        assert re.search(rf"^ *{op}.* fib_apply\.\w+\s+[\d.e-]+x", measured, re.MULTILINE)
    assert max(len(line) for line in finished.stdout.splitlines() if line[:1] == " ") <= 100
    assert re.search(r"wrong_eps.*INCORRECT_NUMERICAL", measured)
    assert "Tokens/s before" in applied and "logits agree" in applied
    pattern = r"With FIB_PATCH_TORCH=\d:.*?(\d+) calls were substituted; 0 had no winner"
    without_linear, with_linear = map(int, re.findall(pattern, applied, re.DOTALL))
    steps, layers = 4, 2
    assert without_linear > 0 and with_linear - without_linear == steps * (4 * layers + 1)
    assert "fib_apply:" not in finished.stderr
    assert not dataset_path.exists() and not list(scratch.glob("fib-apply-*"))


def test_a_large_model_is_refused_without_a_gpu():
    assert "the 8b model needs a GPU; the tiny one does not" in refusal("demo", "--size", "8b")


@pytest.mark.exhaustive
def test_a_checkpoint_generates_text_before_and_after(python, tmp_path):
    folder = save_tiny(tmp_path / "model", shard="100KB", chat=CHAT, rms_norm_eps=1e-6)
    options = ("--model", folder, "--prompt", "w7 w30", "--max-tokens", 3)
    printed = python("-m", "fib_apply", "demo", *options).stdout
    prompt = torch.tensor(
        [[WORDS.index(word) for word in ("<s>", "user:", "w7", "w30", "answer:")]]
    )
    tokens = reference_model(folder).generate(prompt, max_new_tokens=3)[0, prompt.shape[1] :]
    text = " ".join(WORDS[token] for token in tokens)
    assert f"Prompt: w7 w30\nBefore: {text}\nAfter:  {text}\n" in printed
    assert re.search(r"wrong_eps.*INCORRECT_NUMERICAL", printed)
    assert re.search(r"[1-9]\d* calls were substituted; 0 had no winner", printed)
    assert "logits agree" in printed
