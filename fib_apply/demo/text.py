"""Text to tokens and back, by a checkpoint's own tokenizer and chat template."""

from collections.abc import Sequence

import transformers

from fib_apply.demo.checkpoint import Checkpoint, explained
from fib_apply.errors import UserError

QUESTION, OPENING = "What is the capital of France?", "The capital of France is"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        folder, self._config = checkpoint.folder, checkpoint.config
        # Without one, transformers may make an empty tokenizer and say nothing.
        if not any((folder / name).is_file() for name in VOCABULARIES):
            raise UserError(f"{folder / VOCABULARIES[0]} is missing")
        with explained(f"cannot load the tokenizer in {folder}"):
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, config=self._config, trust_remote_code=False
            )
        self.default_prompt = QUESTION if self._tokenizer.chat_template else OPENING

    def encode(self, prompt: str, new_tokens: int) -> list[int]:
        """A chat model gets the prompt as a user's message, and any other as text to continue."""
        with explained("cannot tokenise the prompt"):
            if self._tokenizer.chat_template:
                encoded = self._tokenizer.apply_chat_template(
                    [{"role": "user", "content": prompt}], add_generation_prompt=True
                )
            else:
                encoded = self._tokenizer(prompt)
        tokens: list[int] = encoded["input_ids"]
        if not tokens:
            raise UserError("the prompt is empty")
        if max(tokens) >= self._config.vocab_size:
            raise UserError(f"the tokenizer gave token {max(tokens)}, which the model lacks")
        if len(tokens) + new_tokens > self._config.max_position_embeddings:
            raise UserError(
                f"the prompt's {len(tokens)} tokens and {new_tokens} new ones exceed the model's "
                f"context of {self._config.max_position_embeddings}"
            )
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))
