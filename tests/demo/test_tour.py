"""`fib-apply demo`."""

import re

from fib_apply.cli import main
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = on_the_cpu_back_end


def test_the_three_steps_in_a_scratch_dataset(python, tmp_path, dataset_path):
    scratch = tmp_path / "tmp"
    scratch.mkdir()
    finished = python("-m", "fib_apply", "demo", TMPDIR=scratch)
    notice, traced, measured, applied = re.split(r"^\d\. ", finished.stdout, flags=re.MULTILINE)
    assert "no GPU" in notice
    for op in ("rmsnorm_h", "fused_add_rmsnorm_h", "gqa_paged_decode_h"):
        assert re.search(rf"^ *{op}\S+ +[1-9]\d* +[1-9]", traced, re.MULTILINE)
        assert re.search(rf"^ *{op}.* fib_apply\.\w+ +[\d.e-]+x", measured, re.MULTILINE)
    assert re.search(r"wrong_eps.*INCORRECT_NUMERICAL", measured)
    assert "Tokens/s before" in applied and "logits agree" in applied
    assert re.search(r"[1-9]\d* calls were substituted; 0 had no winner", applied)
    assert "fib_apply:" not in finished.stderr
    assert not dataset_path.exists() and not list(scratch.glob("fib-apply-*"))


def test_a_large_model_is_refused_without_a_gpu(capsys):
    assert main(["demo", "--size", "8b"]) == 1
    assert capsys.readouterr().err == "fib-apply: the 8b model needs a GPU; the tiny one does not\n"
