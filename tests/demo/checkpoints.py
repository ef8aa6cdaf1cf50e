"""Tiny random checkpoints that transformers itself saves, and its logits as the yardstick."""

import json

import tokenizers
import torch
import transformers

WORDS = ["<unk>", "<s>", "</s>", "user:", "answer:", *(f"w{n}" for n in range(59))]
CHAT = "{{ bos_token }} user: {{ messages[0].content }}{{ ' answer:' if add_generation_prompt }}"
# Each differs from its default enough to move the logits beyond rounding.
SETTINGS = {
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "rms_norm_eps": 1e-2,
    "initializer_range": 0.15,
    "max_position_embeddings": 512,
}


def save_tiny(folder, dtype=torch.bfloat16, shard="1GB", chat=None, **settings):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SETTINGS | settings))
    for weight in model.parameters():
        if weight.ndim == 1:  # or every norm would be the same
            weight.data.uniform_(0.5, 1.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="</s>", chat_template=chat
    ).save_pretrained(folder)
    return folder


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def reference_model(folder, dtype=torch.float32):
    return transformers.LlamaForCausalLM.from_pretrained(folder, dtype=dtype)


@torch.no_grad()
def assert_within_rounding(folder, answers, dtype=torch.bfloat16):
    """`answers` are pairs of a prompt and its logits, which are judged together.

    The truth is transformers in fp32. In `dtype` it rounds wherever our loop does, and more often,
    so its distance from the truth is what rounding costs. Twice that allows for another draw.
    """
    exact, rounded = (
        torch.cat([_logits_of(model, *answer) for answer in answers])
        for model in (reference_model(folder), reference_model(folder, dtype))
    )
    logits = torch.cat([rows for _, rows in answers])
    for order in (2, torch.inf):
        ours, theirs = (torch.linalg.vector_norm(x - exact, order) for x in (logits, rounded))
        assert ours <= 2 * theirs, f"norm {order}: {ours} against {theirs}"


def _logits_of(model, prompt, logits):
    tokens = torch.tensor([[*prompt, *logits.argmax(-1).tolist()[:-1]]])
    return model(tokens).logits[0, len(prompt) - 1 :].float()
