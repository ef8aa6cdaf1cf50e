"""Reading a `config.json`."""

import json

import pytest

from fib_apply.errors import UserError
from fib_apply.tuning.model import read_layer

LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}


@pytest.fixture
def read(tmp_path):
    def read(ranks=1, **changes):
        text = json.dumps(LLAMA | changes, indent=1).replace("\n", "\r\n")
        (tmp_path / "config.json").write_text(text, encoding="utf-8-sig")
        return read_layer(str(tmp_path / "config.json"), ranks)

    return read


@pytest.mark.parametrize(
    ("ranks", "share"), [(1, (32, 8, 14336)), (4, (8, 2, 3584)), (16, (2, 1, 896))]
)
def test_ranks_share_heads_and_the_mlp(read, ranks, share):
    layer = read(ranks)
    assert (layer.num_attention_heads, layer.num_key_value_heads, layer.intermediate_size) == share
    assert (layer.hidden_size, layer.head_dim) == (4096, 128)


def test_what_a_config_leaves_unsaid(read):
    assert read(num_key_value_heads=None).num_key_value_heads == 32
    assert read(torch_dtype="float16").dtype == "float16"
    assert read(model_type="mistral", sliding_window=64).sliding_window == 64
    assert not read(model_type="qwen2", sliding_window=64, use_sliding_window=False).sliding_window


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"ranks": 3}, "--tp 3 does not divide"),
        ({"model_type": "gemma2"}, "model_type: .*'llama'"),
        ({"hidden_size": None}, "hidden_size: Field required"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 5}, "among 5 KV heads"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(read, changes, complaint):
    with pytest.raises(UserError, match=complaint):
        read(**changes)


@pytest.mark.parametrize("text", [b"", b"[1]", b"\xff\x00\x01"])
def test_another_file_is_refused(tmp_path, text):
    (tmp_path / "config.json").write_bytes(text)
    with pytest.raises(UserError, match="not a model's configuration"):
        read_layer(str(tmp_path), 1)
