"""One run of sgl-project/mini-sglang, unedited, with random weights. `engine.py` starts it.

Usage: engine_run.py MODEL OUT.json LAUNCH_TIME [RIVALS]. The offline traffic is that of
mini-sglang's own benchmark, with shorter answers.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest import mock

COMMON = {"hidden_act": "silu", "num_key_value_heads": 8, "head_dim": 128}
COMMON |= {"max_position_embeddings": 8192}
MODELS = {
    "llama3-8b": {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    | {"num_attention_heads": 32, "vocab_size": 128256, "tie_word_embeddings": False}
    | {"rms_norm_eps": 1e-5, "rope_theta": 500000},
    "qwen3-0.6b": {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
    | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
    | {"num_attention_heads": 16, "vocab_size": 151936, "tie_word_embeddings": True}
    | {"rms_norm_eps": 1e-6, "rope_theta": 1000000},
    "qwen2.5-1.5b": {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
    | {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
    | {"num_attention_heads": 12, "num_key_value_heads": 2, "vocab_size": 151936}
    | {"tie_word_embeddings": True, "rms_norm_eps": 1e-6, "rope_theta": 1000000},
    # Qwen3-30B-A3B, with a quarter of its layers.
    "qwen3-moe": {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
    | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 12}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "vocab_size": 151936}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"norm_topk_prob": True, "tie_word_embeddings": False}
    | {"rms_norm_eps": 1e-6, "rope_theta": 1000000},
}
# Requests, and the ranges of their prompts' and their answers' lengths.
TRAFFIC = {
    "one user": (1, (512, 512), (256, 256)),
    "16 users": (16, (100, 1024), (256, 256)),
    "offline": (256, (100, 1024), (100, 300)),
}
AGAIN = ("one user", "offline")  # with the same lengths, when no size is new
PHASES = [*TRAFFIC, *(f"{name} again" for name in AGAIN)]
BATCHES = (1, 16, 256)  # whose usual decode step is reported


def weights(engine, config):
    """Scaled, unlike the engine's own dummy weights, so that attention and logits are ordinary."""
    import torch

    torch.manual_seed(0)
    return {
        name: torch.randn_like(w, device=engine.device) * w.shape[-1] ** -0.5
        if w.ndim > 1
        else torch.ones_like(w, device=engine.device)
        for name, w in engine.model.state_dict().items()
    }


def start(model, folder, calls, answered):
    from minisgl.engine.engine import Engine
    from minisgl.llm import LLM
    from minisgl.scheduler.scheduler import Scheduler
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    def timed(engine, batch, wishes, forward=Engine.forward_batch):
        began = time.time()
        result = forward(engine, batch, wishes)
        calls.append((began, time.time(), 0 if batch.is_prefill else batch.size))
        return result

    def noted(scheduler, step, answer=Scheduler._process_last_data):
        answer(scheduler, step)
        answered.extend([time.time()] if step else [])

    Path(folder, "config.json").write_text(json.dumps(COMMON | MODELS[model]))
    words = Tokenizer(models.WordLevel({"a": 0}, "a"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="a", chat_template="x")
    tokenizer.save_pretrained(folder)
    Engine._load_weight_state_dict, Engine.forward_batch = weights, timed
    Scheduler._process_last_data = noted
    limits = {"max_seq_len_override": 4096, "max_extend_tokens": 16384, "cuda_graph_max_bs": 256}
    return LLM(folder, attention_backend="fi", use_pynccl=True, **limits)


def serve(llm, count, prompt, answer, temperature=0.6, least_token=0):
    """Tokens a second."""
    import torch
    from minisgl.core import SamplingParams

    lengths = [random.randint(*prompt) for _ in range(count)]
    prompts = [[least_token + random.randint(0, 10000) for _ in range(n)] for n in lengths]
    wishes = [
        SamplingParams(temperature=temperature, ignore_eos=True, max_tokens=random.randint(*answer))
        for _ in prompts
    ]
    torch.cuda.synchronize()
    began = time.time()
    llm.generate(prompts, wishes)
    return sum(each.max_tokens for each in wishes) / (time.time() - began)


def logits(llm, count):
    """Some of each of a few steps'. Every run is fed the same tokens."""
    import torch
    from minisgl.engine.sample import Sampler

    def noting(sampler, values, wishes):
        seen.append(values[:, :1024].float().sum(0))  # the engine orders requests by their hashes
        return torch.full(values.shape[:1], 100 + len(seen), device=values.device)

    seen = []
    with mock.patch.object(Sampler, "sample", noting):
        serve(llm, count, (300, 300), (6, 6))
    return torch.cat(seen[:6]).tolist()


def share_a_core(rivals):
    """Stands in for a slow host: this thread takes turns with so many busy loops."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for _ in range(rivals):
        loop = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(9999))"
        subprocess.Popen([sys.executable, "-IS", "-c", loop])


def main(model, out, launched, rivals=0):
    calls, answered = [], []
    with tempfile.TemporaryDirectory() as folder:
        llm = start(model, folder, calls, answered)
    row = {"start": time.time() - float(launched)}
    random.seed(0)
    serve(llm, 8, (20, 600), (16, 16), temperature=0)
    serve(llm, 4, (100, 200), (8, 8))
    if int(rivals):
        share_a_core(int(rivals))
    states = {}
    for name, shape in TRAFFIC.items():
        states[name] = random.getstate()
        row[name] = serve(llm, *shape)
    for name in AGAIN:  # in other tokens, which the prefix cache lacks
        random.setstate(states[name])
        row[f"{name} again"] = serve(llm, *TRAFFIC[name], least_token=10001)
    row["served by"] = time.time() - float(launched)
    row["launching"] = [ended - began for began, ended, _ in calls]
    # A step is queued while the one before runs, so it lasts from that one's tokens to its own.
    ready = [max(began, last) for (began, *_), last in zip(calls, [0, *answered], strict=False)]
    row["steps"] = [end - start for start, end in zip(ready, answered, strict=True)]
    sized = [(size, seconds) for (*_, size), seconds in zip(calls, row["steps"], strict=True)]
    row["decoding"] = [median(x for size, x in sized if size == batch) for batch in BATCHES]
    row["logits"] = logits(llm, 1) + logits(llm, 16)
    if fib_apply := sys.modules.get("fib_apply"):
        fib_apply.wait_for_builds()
        row |= {"built by": time.time() - float(launched), "stats": fib_apply.stats()}
    Path(out).write_text(json.dumps(row))
    llm.engine.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
