"""The two programs that the tour can take through the three steps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fib_apply.demo.weights import RANDOM_EPS
from fib_apply.errors import UserError

# Rounding differs in the last bit of bf16, and that adds up over the layers.
MOST_RANDOM_ERROR = 0.03
# Trained weights amplify it. With stock flashinfer alone, one token's logits in SmolLM2-135M were
# up to 7.6% from those of fp32, and two runs may err in opposite directions.
MOST_TRAINED_ERROR = 0.15


class DemoModel(NamedTuple):
    description: str
    module: str  # its `measure` takes these arguments, which go through JSON
    traced_arguments: list[Any]
    timed_arguments: list[Any]
    eps: float
    most_logit_error: float
    # If it generates text, its logits have a row for each new token.
    prompt: str = ""
    decode: Callable[[Sequence[int]], str] | None = None


def synthetic(size: str | None) -> DemoModel:
    on_gpu = torch.cuda.is_available()
    size = size or ("1b" if on_gpu else "tiny")
    if size != "tiny" and not on_gpu:
        raise UserError(f"the {size} model needs a GPU; the tiny one does not")
    batches = [(1, 512), (16, 1024), (64, 1024)] if on_gpu else [(2, 20)]
    return DemoModel(
        f"a Llama-shaped model ({size}, random weights)",
        "fib_apply.demo.synthetic",
        [size, 4, batches],
        [size, 48 if on_gpu else 4, batches],
        RANDOM_EPS,
        MOST_RANDOM_ERROR,
    )


def pretrained(model: str, prompt: str | None, most_tokens: int | None) -> DemoModel:
    try:
        from fib_apply.demo.checkpoint import Checkpoint
        from fib_apply.demo.hub import folder_of
        from fib_apply.demo.text import Tokenizer
    except ImportError as error:
        raise UserError(f"--model needs the `model` extra of fib-apply: {error}") from error
    # Interpreted kernels take seconds for each token.
    most_tokens = most_tokens or (128 if torch.cuda.is_available() else 12)
    checkpoint = Checkpoint(folder_of(model))
    tokenizer = Tokenizer(checkpoint)
    prompt = tokenizer.default_prompt if prompt is None else prompt
    tokens = tokenizer.encode(prompt, most_tokens)
    arguments = [str(checkpoint.folder.absolute()), most_tokens, tokens]
    return DemoModel(
        model,
        "fib_apply.demo.generate",
        arguments,
        arguments,
        checkpoint.config.rms_norm_eps,
        MOST_TRAINED_ERROR,
        prompt,
        tokenizer.decode,
    )
