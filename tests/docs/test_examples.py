"""Runs the documentation's examples, taken from the Markdown. CI runs the README's installs."""

import importlib.metadata
import json
import re
import shlex
import shutil

import pytest
import yaml

import fib_apply
from fib_apply.cli import main
from fib_apply.data import TraceSet
from fib_apply.kernels.launch.catalog import kernels
from tests.conftest import CHECKOUT
from tests.docs.pages import Shell, blocks, example
from tests.evidence.measured import Dataset
from tests.report.reader import CHROMIUM
from tests.tracing.calls import on_the_cpu_back_end

slow = pytest.mark.slow
# It imports nothing of ours. Interpreted kernels lose, so the tests take them however slow.
APPLICATION = """
import sys, flashinfer, torch
x = torch.ones(2, 128, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else "cpu")
flashinfer.rmsnorm(x, x[0].clone())
print("hits", sys.modules["fib_apply"].stats()["hits"])
"""
HOWEVER_SLOW = {"FIB_MIN_SPEEDUP": "0"}
EDITED = """
import torch, fib_apply.cpu_backend
if not torch.cuda.is_available():
    fib_apply.cpu_backend.install()
"""


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


def hits(output):
    return [int(count) for count in re.findall(r"^hits (\d+)", output, re.MULTILINE)]


@slow
@pytest.mark.parametrize(("page", "edit"), [("README.md", ""), ("docs/usage.md", EDITED)])
def test_the_loop(shell, page, edit):
    shell.write("app.py", edit + APPLICATION)
    assert hits(shell.run(example(page, "FIB_ENABLE_TRACING=1"), **HOWEVER_SLOW)) == [0, 1]


@pytest.mark.exhaustive
@on_the_cpu_back_end
def test_finding_a_suspect(shell, dataset_path, flashinfer):
    Dataset(dataset_path).measure("my_norm", 2)
    shell.write("app.py", EDITED + APPLICATION)
    output = shell.run(example("docs/troubleshooting.md", "FIB_INCLUDE="))
    assert hits(output) == [1, 1] and "not my_norm: matches FIB_EXCLUDE" in output


@pytest.mark.exhaustive
def test_tuning_a_server_and_the_line_that_switches_it_on(shell):
    shell.write("my_server.py", APPLICATION)
    output = shell.run(example("docs/servers.md", "my_server"), **HOWEVER_SLOW)
    assert hits(output) == [0] and "Expected saving" in output
    assert hits(shell.run(output.splitlines()[-1])) == [1]
    shell.run(example("docs/benchmark.md", "--output report.html"))
    assert '<table id="time">' in (shell.folder / "report.html").read_text(encoding="utf-8")


@on_the_cpu_back_end
@pytest.mark.parametrize(
    "tuned", [pytest.param(False, marks=slow), pytest.param(True, marks=pytest.mark.exhaustive)]
)
def test_deploying(shell, flashinfer, capsys, monkeypatch, tuned):
    def here(block):  # which saves each command the import of torch
        for line in block.splitlines():
            assert main(shlex.split(line, comments=True)[1:]) == 0

    shell.write("my_server.py", APPLICATION)
    monkeypatch.chdir(shell.folder)
    monkeypatch.setenv("FIB_MIN_SPEEDUP", "0")
    steps = [block.text for block in blocks("docs/deploying.md") if block.language == "sh"]
    tune, freeze, roll_out, watch, roll_back = steps
    if tuned:
        assert re.search(r"^rmsnorm_h128 +fib_apply.rmsnorm ", shell.run(tune), re.MULTILINE)
    else:
        (config,) = kernels()["fib_apply.rmsnorm"].space("cpu")
        Dataset(shell.folder / "tuned").measure("fib_apply.rmsnorm", 2, config=config)
    here(freeze)
    output = shell.run(roll_out + watch, TMPDIR=str(shell.folder))
    assert hits(output) == [1, 1] and output.startswith("Ready: ")
    here(roll_back)
    (counts,) = shell.folder.glob("*/counter_*.db")
    assert b"fib_apply_hits_total" in counts.read_bytes()
    assert main(["doctor", "--check", "--local", str(shell.folder / "frozen-2")]) == 1
    assert capsys.readouterr().out.endswith('the main reason is "is banned".\n')


@pytest.mark.exhaustive
def test_tuning_from_a_configuration(shell, dataset_path):
    config = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512}
    config |= {"num_attention_heads": 4, "max_position_embeddings": 64}
    shell.write("Llama-3.1-8B/config.json", json.dumps(config))
    shell.run(example("docs/servers.md", "tune --model"))
    traces = TraceSet.from_path(dataset_path).traces
    assert {"gqa_paged_decode_h2_kv2_d64_ps16", "silu_and_mul_i256", "rmsnorm_h256"} < set(traces)
    assert all(trace.is_successful() for group in traces.values() for trace in group)


@slow
@on_the_cpu_back_end
def test_a_server_that_loads_its_plugins(shell, dataset_path, flashinfer):
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name="fib_apply"):
        pytest.skip("fib_apply is not installed")
    Dataset(dataset_path).measure("fast", 2)
    loader = """
import importlib.metadata, sys
for plugin in importlib.metadata.entry_points(group="vllm.general_plugins"):
    plugin.load()()
assert "fib_apply" in sys.modules
"""
    shell.write("server.py", loader + EDITED + APPLICATION)
    shell.program("vllm", "exec python server.py")
    assert hits(shell.run(example("docs/servers.md", "vllm serve"))) == [1]


def test_both_ways_of_configuring_ray_are_valid_and_alike(monkeypatch):
    """tests/patching/test_ray_env.py starts real workers with such an environment."""
    ray, given = pytest.importorskip("ray"), []
    configured = yaml.safe_load(example("docs/servers.md", "ray_kwargs"))["ray_kwargs"]["ray_init"]
    monkeypatch.delenv("FIB_CACHE_PATH")
    for name, value in configured["runtime_env"]["env_vars"].items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(ray, "init", lambda runtime_env: given.append(runtime_env))
    exec(example("docs/servers.md", "ray.init"), {})
    environment = ray.runtime_env.RuntimeEnv(**given[0])
    assert environment["env_vars"].pop("NCCL_DEBUG") == "WARN"
    assert configured["runtime_env"]["env_vars"].items() <= environment["env_vars"].items()
    hook = "worker_process_setup_hook"
    assert environment[hook] == configured["runtime_env"][hook] == fib_apply.ray_runtime_env()[hook]


@slow
def test_writing_a_solution(shell):
    shell.write("edited.py", example("docs/solutions.md", "@triton.jit"))
    output = shell.run(example("docs/solutions.md", "$EDITOR"), EDITOR="cp edited.py")
    assert "Added rmsnorm_h4096_kernel: triton" in output
    assert re.search(r"rmsnorm_h4096_kernel\s+.* current +(\d+)/\1 ", output)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("page", "measured"),
    [("new-op", "seq_lens_ps16 .* fib_apply.seq_lens"), ("new-host", "(?s)Against acme.*rmsnorm")],
)
def test_adding_an_op_or_a_host(shell, page, measured):
    for name in ("fib_apply", "adapters", "kernels", "dataset"):
        shutil.copytree(CHECKOUT / name, shell.folder / name, symlinks=True)
    *files, commands, printed = blocks(f"docs/{page}.md")
    for block in files:
        if block.language in ("python", "json"):
            shell.write(block.heading.split("`")[1], block.text)
    output = shell.run(commands.text)
    assert output.endswith(printed.text)
    assert re.search(rf"{measured} +[\d.e-]+x", output)


@pytest.mark.exhaustive
@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")
def test_the_screenshot_can_be_made_again(shell):
    (shell.folder / "dataset").symlink_to(CHECKOUT / "dataset")
    (shell.folder / "docs").mkdir()
    shell.run(example("docs/architecture.md", "screenshot"))
    assert (shell.folder / "docs" / "report.png").read_bytes().startswith(b"\x89PNG")
