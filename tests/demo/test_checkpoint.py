"""What `fib-apply demo --model` makes of prompts, and how it refuses a model."""

import codecs
import http.server
import shutil
import socket
import sys
import threading

import huggingface_hub
import pytest
import safetensors.torch
import torch

from fib_apply.demo.checkpoint import Checkpoint
from fib_apply.demo.text import Tokenizer
from tests.cli.commands import refusal
from tests.demo.checkpoints import CHAT, WORDS, edit_json, save_tiny


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"), shard="100KB")


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


@pytest.fixture
def hub_at(monkeypatch, tmp_path):
    def point(port):
        settings = {"ENDPOINT": f"http://127.0.0.1:{port}", "HF_HUB_CACHE": str(tmp_path / "hub")}
        for name, value in {**settings, "HF_HUB_OFFLINE": False}.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)

    return point


@pytest.mark.parametrize(
    ("chat", "words"),
    [(None, "<s> w3 w4"), (CHAT, "<s> user: w3 w4 answer:")],
    ids=["base", "chat"],
)
def test_a_prompt_gets_the_chat_template_and_one_start_token(tmp_path, chat, words):
    tokenizer = Tokenizer(Checkpoint(save_tiny(tmp_path, chat=chat)))
    assert [WORDS[token] for token in tokenizer.encode("w3 w4", 1)] == words.split()
    assert tokenizer.decode([WORDS.index(word) for word in ("w3", "w4", "</s>")]) == "w3 w4"


def test_a_config_with_a_bom_and_crlf_is_the_same(folder, saved):
    for path in (folder / "config.json", folder / "model.safetensors.index.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    edited, clean = Checkpoint(folder), Checkpoint(saved)
    assert edited.config == clean.config
    assert Tokenizer(edited).encode("w3", 1) == Tokenizer(clean).encode("w3", 1)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "gpt2"}, "type is 'gpt2'"),
        ({"attention_bias": True}, "has biases"),
        ({"mlp_bias": True, "hidden_act": "gelu"}, "has biases and the activation 'gelu'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "has quantised weights"),
        ({"head_dim": 80}, "has heads of size 80"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic' rope scaling"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "factor"),
        ({"hidden_size": "wide"}, "wide"),
        ({"intermediate_size": 128}, "but config.json implies"),
        ({"num_hidden_layers": 3}, "lack model.layers.2.input_layernorm.weight"),
        ({"num_hidden_layers": 1}, "no part of this Llama"),
    ],
)
def test_a_config_that_cannot_be_run(folder, fields, cause):
    edit_json(folder / "config.json", **fields)
    assert cause in refusal("demo", "--model", folder)


@pytest.mark.parametrize("pattern", ["config.json", "model-00002-*", "tokenizer.json"])
def test_a_file_that_is_cut_short_or_missing(folder, pattern):
    (path,) = folder.glob(pattern)
    path.write_bytes(path.read_bytes()[:-20])
    cause = f"the tokenizer in {folder}" if pattern == "tokenizer.json" else f"cannot read {path}"
    assert cause in refusal("demo", "--model", folder)
    path.unlink()
    assert f"{path} is missing" in refusal("demo", "--model", folder)


def test_weights_that_are_absent_or_quantised(folder):
    (folder / "model.safetensors.index.json").unlink()
    assert "model.safetensors is missing" in refusal("demo", "--model", folder)
    weights = {"model.norm.weight": torch.ones(64, dtype=torch.int8)}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    assert "model.norm.weight as I8" in refusal("demo", "--model", folder)


def test_a_prompt_that_is_too_long(folder):
    too_long = refusal("demo", "--model", folder, "--prompt", "w1 " * 500, "--max-tokens", 12)
    assert "501 tokens and 12 new ones exceed the model's context of 512" in too_long


def test_without_the_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "fib_apply.demo.checkpoint")
    assert "needs the `model` extra" in refusal("demo", "--model", folder)


def test_no_network_and_a_mistyped_folder(hub_at, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hub_at(deaf.getsockname()[1])
        assert "the hub cannot be reached" in refusal("demo", "--model", "owner/model")
        assert "neither a folder nor a name" in refusal("demo", "--model", tmp_path / "absent")


@pytest.mark.parametrize(
    ("code", "cause"), [("RepoNotFound", "no model of that name"), ("GatedRepo", "it is gated")]
)
def test_a_model_that_the_hub_withholds(hub_at, code, cause):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(401)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        hub_at(server.server_port)
        message = refusal("demo", "--model", "owner/model")
        server.shutdown()
    assert cause in message
