"""The decode loop on checkpoints, against transformers: stock, and with the shipped kernels."""

import pytest
import torch

from fib_apply.demo import generate as generation
from fib_apply.demo.checkpoint import Checkpoint
from fib_apply.demo.hub import folder_of
from fib_apply.demo.text import QUESTION, Tokenizer
from fib_apply.errors import UserError
from tests.demo.checkpoints import assert_within_rounding, edit_json, reference_model, save_tiny
from tests.substitution import DEVICE, substituting

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Here rounding mostly shifts a whole row of logits, so one answer is a small sample of it.
MORE_QUESTIONS = [
    "Who wrote Hamlet?",
    "Name three colours.",
    "What is 2+2?",
    "How tall is Everest?",
]
PROMPT = [1, 40, 7, 23, 7, 61, 12, 33, 50, 9, 18]
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}


@torch.no_grad()
def logits_of(folder, prompt, most_tokens, graph=False):
    checkpoint = Checkpoint(folder)
    model = checkpoint.load(torch.device(DEVICE))
    return generation.generate(model, prompt, most_tokens, checkpoint.end_tokens, graph)[1]


def substituted_logits_of(folder, prompt, most_tokens):
    with substituting() as tally:
        logits = logits_of(folder, prompt, most_tokens)
    # The prompt is one pass. After the first norm, each layer makes six calls.
    calls = (1 + len(logits)) * (1 + 6 * Checkpoint(folder).shape.layers)
    assert (tally.hits, tally.misses, tally.declined) == (calls, 0, {})
    return logits


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_parameters": {"rope_theta": 50.0, **LLAMA3}, "shard": "40KB"},
        {"rope_parameters": {"rope_theta": 50.0}, "tie_word_embeddings": True},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0}, "dtype": torch.float32},
        {"rope_parameters": YARN, "num_key_value_heads": 2, "head_dim": 128},
    ],
    ids=["llama3-sharded", "tied", "linear-fp32", "yarn-wide-heads"],
)
def test_stock_gives_the_logits_of_transformers(tmp_path, settings):
    folder = save_tiny(tmp_path, **settings)
    assert (folder / "model.safetensors").exists() != ("shard" in settings)
    assert_within_rounding(folder, [(PROMPT, logits_of(folder, PROMPT, 8))])


def test_an_old_fp16_checkpoint_is_run_in_fp16_with_its_rope_scaling(tmp_path):
    folder = save_tiny(tmp_path, torch.float16)
    old = {"torch_dtype": "float16", "rope_theta": 50.0, "rope_scaling": LLAMA3}
    edit_json(folder / "config.json", dtype=None, rope_parameters=None, **old)
    assert Checkpoint(folder).config.rope_parameters == {"rope_theta": 50.0, **LLAMA3}
    assert_within_rounding(folder, [(PROMPT, logits_of(folder, PROMPT, 8))], torch.float16)


@pytest.mark.parametrize("length", [1, generation.PROMPT_CHUNK + 4])
def test_prompts_of_one_token_and_of_several_chunks(tmp_path, length):
    folder, prompt = save_tiny(tmp_path), (PROMPT * 30)[:length]
    assert_within_rounding(folder, [(prompt, logits_of(folder, prompt, 4))])


def test_the_shipped_kernels_give_the_logits_of_transformers(tmp_path):
    folder = save_tiny(tmp_path, rope_parameters={"rope_theta": 50.0, **LLAMA3})
    assert_within_rounding(folder, [(PROMPT[:4], substituted_logits_of(folder, PROMPT[:4], 3))])


@pytest.mark.skipif(DEVICE == "cpu", reason="graphs need a GPU")
def test_a_replayed_graph_gives_the_logits_of_transformers(tmp_path):
    folder = save_tiny(tmp_path)
    assert_within_rounding(folder, [(PROMPT, logits_of(folder, PROMPT, 8, graph=True))])


def test_any_end_token_of_the_generation_config_ends_the_text(tmp_path):
    folder = save_tiny(tmp_path, eos_token_id=None)
    endless = logits_of(folder, PROMPT, 8).argmax(-1).tolist()
    assert len(endless) == 8
    unused = min(set(range(9)) - set(endless))
    edit_json(folder / "generation_config.json", eos_token_id=[unused, endless[3]])
    ended = logits_of(folder, PROMPT, 8).argmax(-1).tolist()
    assert ended == endless[: endless.index(endless[3]) + 1]


@pytest.fixture(scope="module")
def smol():
    try:
        return folder_of(SMOL)
    except UserError as error:
        assert "cannot get" in str(error)
        pytest.skip(str(error))


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(logits_of, id="stock", marks=pytest.mark.slow),
        pytest.param(substituted_logits_of, id="shipped", marks=pytest.mark.exhaustive),
    ],
)
def test_a_real_model_gives_the_logits_and_the_greedy_tokens_of_transformers(smol, run):
    tokenizer = Tokenizer(Checkpoint(smol))
    prompts = [tokenizer.encode(question, 8) for question in (QUESTION, *MORE_QUESTIONS)]
    if run is substituted_logits_of and DEVICE == "cpu":
        prompts = [prompts[0][-13:]]  # from the user's turn on: an interpreted token takes seconds
    answers = [(prompt, run(smol, prompt, 8)) for prompt in prompts]
    assert_within_rounding(smol, answers)
    prompt, logits = answers[0]
    expected = reference_model(smol).generate(
        torch.tensor([prompt]), max_new_tokens=8, do_sample=False
    )
    assert logits.argmax(-1).tolist() == expected[0, len(prompt) :].tolist()
    assert tokenizer.decode(logits.argmax(-1).tolist()).startswith(
        "The capital of France is Paris."
    )
