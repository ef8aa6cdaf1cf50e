"""Reads a Llama checkpoint as transformers saves it, and refuses what the loop cannot run."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from fib_apply.data import files, limits
from fib_apply.demo.weights import LayerWeights, LlamaModel, ModelShape, RopeSettings
from fib_apply.errors import UserError

HEAD_SIZES = (64, 128, 256)  # those of flashinfer's attention
STATIC_ROPES = ("default", "linear", "llama3", "yarn")  # the others change as a request grows
EMBEDDING, HEAD, LAST_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


class Checkpoint:
    """Checks the configuration and the files' headers. No weight is read before `load`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = config = read_config(folder)
        self.shape = ModelShape(
            config.num_hidden_layers,
            config.hidden_size,
            config.intermediate_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
            config.vocab_size,
        )
        with explained(f"cannot use the rope settings in {folder / 'config.json'}"):
            self.rope = _rope(config)
        self.end_tokens = _end_tokens(folder, config)
        self._stored = self._find_tensors()

    def load(self, device: torch.device) -> LlamaModel:
        dtype = torch.float16 if self.config.dtype == torch.float16 else torch.bfloat16

        def read(*names: str) -> Tensor:
            parts = []
            for path, stored_name in map(self._stored.__getitem__, names):
                with safetensors.safe_open(path, "pt") as file:
                    parts.append(file.get_tensor(stored_name).to(device, dtype))
            return torch.cat(parts)

        def part(number: int, *names: str) -> Tensor:
            return read(*(_in_layer(number, name) for name in names))

        norms = [part(number, "input_layernorm") for number in range(self.shape.layers)]
        first_norm, *next_norms = *norms, read(LAST_NORM)
        layers = [
            LayerWeights(
                part(number, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                part(number, "self_attn.o_proj"),
                part(number, "post_attention_layernorm"),
                part(number, "mlp.gate_proj", "mlp.up_proj"),
                part(number, "mlp.down_proj"),
                next_norm,
            )
            for number, next_norm in enumerate(next_norms)
        ]
        embedding = read(EMBEDDING)
        head = embedding if self._stored[HEAD] == self._stored[EMBEDDING] else read(HEAD)
        eps = self.config.rms_norm_eps
        return LlamaModel(self.shape, eps, self.rope, embedding, first_norm, layers, head)

    def _find_tensors(self) -> dict[str, tuple[Path, str]]:
        """The file that holds each weight, and its name there."""
        expected, stored = _tensor_shapes(self.shape), {}
        for path in _weight_files(self.folder):
            for name, (dtype, shape) in _header(path).items():
                if name.endswith("rotary_emb.inv_freq"):  # old releases saved this constant
                    continue
                if name not in expected:
                    raise UserError(f"{path} holds {name}, which is no part of this Llama")
                if dtype not in ("BF16", "F16", "F32"):
                    raise UserError(f"{path} holds {name} as {dtype}, which the demo cannot run")
                if shape != expected[name]:
                    raise UserError(
                        f"{path} holds {name} as {shape}, but config.json implies {expected[name]}"
                    )
                stored[name] = path, name
        if self.config.tie_word_embeddings and (tied := stored.get(EMBEDDING, stored.get(HEAD))):
            stored = {EMBEDDING: tied, HEAD: tied} | stored
        if missing := [name for name in expected if name not in stored]:
            raise UserError(f"the weights in {self.folder} lack {missing[0]}")
        return stored


def read_config(folder: Path) -> Any:
    path = folder / "config.json"
    fields = _read_json(path)
    if (kind := fields.get("model_type")) != "llama":
        raise UserError(f"the model's type is {kind!r}, and the demo runs only 'llama' models")
    with explained(f"cannot use {path}"):
        config = transformers.LlamaConfig.from_dict(fields)
        rope = config.rope_parameters
        obstacles = {
            "quantised weights": fields.get("quantization_config"),
            "biases": config.attention_bias or config.mlp_bias,
            f"the activation {config.hidden_act!r}": config.hidden_act not in ("silu", "swish"),
            f"heads of size {config.head_dim}": config.head_dim not in HEAD_SIZES,
            "query heads that do not divide among its KV heads": (
                config.num_attention_heads % config.num_key_value_heads
            ),
            f"{rope['rope_type']!r} rope scaling": rope["rope_type"] not in STATIC_ROPES,
            "a partial rope": rope.get("partial_rotary_factor", 1) != 1,
            "an interleaved rope": fields.get("rope_interleaved"),
        }
    if found := [name for name, present in obstacles.items() if present]:
        raise UserError(f"the model has {' and '.join(found)}, which the demo cannot run")
    return config


@contextlib.contextmanager
def explained(consequence: str) -> Iterator[None]:
    """For library calls on the user's files, which fail with errors of many kinds and lines."""
    try:
        yield
    except Exception as error:
        raise UserError(f"{consequence}: {' '.join(str(error).split())}") from error


def _read_json(path: Path) -> dict[str, Any]:
    _require_file(path)
    with explained(f"cannot read {path}"):
        return {**json.loads(files.read_document(path, limits.FILE_BYTES))}


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"{path} is missing")


def _rope(config: Any) -> RopeSettings:
    settings = config.rope_parameters
    if settings["rope_type"] == "default":
        return RopeSettings.plain(settings["rope_theta"], config.head_dim)
    return RopeSettings(*ROPE_INIT_FUNCTIONS[settings["rope_type"]](config))


def _end_tokens(folder: Path, config: Any) -> list[int]:
    # Chat models often name the end of a turn only here.
    path = folder / "generation_config.json"
    tokens = (_read_json(path) if path.exists() else {}).get("eos_token_id", config.eos_token_id)
    return tokens if isinstance(tokens, list) else [] if tokens is None else [tokens]


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists() or not index.exists():
        return [single]
    fields = _read_json(index)
    with explained(f"cannot use {index}"):
        return sorted({folder / name for name in fields["weight_map"].values()})


def _header(path: Path) -> dict[str, tuple[str, list[int]]]:
    _require_file(path)
    with explained(f"cannot read {path}"), safetensors.safe_open(path, "pt") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return {name: (each.get_dtype(), each.get_shape()) for name, each in slices.items()}


def _in_layer(number: int, name: str) -> str:
    return f"model.layers.{number}.{name}.weight"


def _tensor_shapes(shape: ModelShape) -> dict[str, list[int]]:
    hidden, (q, k, v) = shape.hidden, shape.qkv_widths
    layer = {
        "input_layernorm": [hidden],
        "self_attn.q_proj": [q, hidden],
        "self_attn.k_proj": [k, hidden],
        "self_attn.v_proj": [v, hidden],
        "self_attn.o_proj": [hidden, q],
        "post_attention_layernorm": [hidden],
        "mlp.gate_proj": [shape.mlp, hidden],
        "mlp.up_proj": [shape.mlp, hidden],
        "mlp.down_proj": [hidden, shape.mlp],
    }
    table = [shape.vocabulary, hidden]
    layers = {_in_layer(n, name): size for n in range(shape.layers) for name, size in layer.items()}
    return {EMBEDDING: table, **layers, LAST_NORM: [hidden], HEAD: table}
