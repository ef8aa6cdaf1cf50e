"""A program that makes a model's calls on blank tensors as a server would, for the tracer."""

import contextlib
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fib_apply import hardware, settings
from fib_apply.adapters.base import Form, adapters, require
from fib_apply.adapters.batches import TABLE
from fib_apply.adapters.layouts import layout_of
from fib_apply.bench.harness.through_adapter import load_host, site_of
from fib_apply.dispatch.site import Site
from fib_apply.errors import Declined
from fib_apply.log import summarise
from fib_apply.ops import fp8
from fib_apply.ops.base import Op
from fib_apply.ops.fused_experts import FusedExperts
from fib_apply.ops.gemm import Gemm
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.merge import MergeState
from fib_apply.ops.mla import MlaDecode, MlaPrefill
from fib_apply.ops.mla_fp8 import with_cache
from fib_apply.ops.prefill import PagedPrefill, RaggedPrefill
from fib_apply.ops.scaled_gemm import BLOCK, SCALINGS, ScaledGemm
from fib_apply.ops.sinks import WITH_SINKS
from fib_apply.ops.sizes import MOST_TOKENS, Case
from fib_apply.tuning.model import Model
from fib_apply.tuning.servers import SERVERS, Way

# Requests and their length. The benchmark's ladder fills in between and around them.
BATCHES, CPU_BATCHES = ((1, 8192), (16, 2048), (256, 512)), ((2, 16),)
PROMPTS, CPU_PROMPTS = ((1, 2048), (16, 256)), ((1, 8),)
ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu"}
ACTIVATIONS |= dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), "gelu_tanh")
UNREACHED = "this server makes no adapted call for that"


def site_for(adapter: str) -> Site:
    require(adapter, UNREACHED)
    if problem := load_host(adapters()[adapter].host.name):
        raise Declined(problem)
    return site_of(Form(adapter, (), ""))


def call(adapter: str, /, *arguments: Any, **keywords: Any) -> Any:
    """Raises if the adapter declines, since the call is then not traced."""
    site = site_for(adapter)
    *_, before = site.counts()
    result = site.wrapper(*arguments, **keywords)
    if reasons := site.counts()[2] - before:
        raise Declined(next(iter(reasons)))
    return result


class ModelCalls:
    def __init__(self, model: Model, server: str, page_size: int) -> None:
        self.model, usual = model, SERVERS[server]
        with_window = usual.with_window if any(model.windows) else {}
        self.server = usual._replace(**(usual.with_sinks if model.sinks else with_window))
        self.page_size = self.server.any_page_size * page_size or self.server.page_size
        self.device = hardware.torch_device(hardware.default_index())
        self.dtype = "float16" if model.dtype == "float16" else "bfloat16"
        self.heads = model.num_attention_heads, model.num_key_value_heads
        self.left_out = dict.fromkeys(model.left_out, "only a trace of the server shows that")
        self.any_made = False
        self.arch = hardware.identify(hardware.default_index()).arch
        self.fp8 = fp8.E4M3FNUZ if self.arch == "gfx942" else fp8.E4M3FN

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator[None]:
        """If its calls fail or are declined, it is left out and the others go on."""
        try:
            yield
        except Exception as error:
            reason = str(error) if isinstance(error, Declined) else summarise(error)
            self.left_out.setdefault(name, reason)
        else:
            self.any_made = True

    def blank(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=getattr(torch, self.dtype), device=self.device)

    def count(self, stop: int) -> Tensor:
        return torch.arange(stop, dtype=torch.int32, device=self.device)

    def rebuilt(self, op: Op, way: Way, case: Case, room: int = 0) -> None:
        """As the benchmark makes the call. `room` is the pages that a flat page table can hold."""
        adapter, inputs = site_for(way.adapter).adapter, op.inputs(case, self.device)
        if room and getattr(adapter, "addressing", "") != TABLE:
            pages = inputs["kv_indices"]
            inputs["kv_indices"] = torch.cat([pages, pages.new_zeros(max(room - len(pages), 0))])
        form = Form(way.adapter, way.flags, way.backend)
        arguments, keywords = adapter.setup(op, form, case, inputs, lambda _: 1).calls[0]
        call(way.adapter, *arguments, **keywords)

    def step(self, requests: int, length: int, decoding: bool) -> None:
        """In a layer's order, and each on the result of the one before, so that pairs are seen."""
        model, tokens = self.model, requests * (1 if decoding else length)
        residual, case = self.blank(tokens, model.hidden_size), Case(requests, (length,) * requests)
        x = self.norm(self.norm(residual), residual)  # the first layer's, and a later one's
        attend = self.latent_attention if model.kv_lora_rank else self.attention
        width = attend(x, case if decoding else replace(case, queries=case.lengths))
        x = self.product(self.blank(tokens, width), model.hidden_size, model.quantisation.attention)
        self.feed_forward(x, residual)
        if decoding and model.vocab_size:
            self.product(self.norm(x, residual), model.vocab_share)
            self.sample(requests)

    def norm(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        host, eps, weight = self.server.norms, self.model.rms_norm_eps, self.blank(x.shape[-1])
        prefix = "gemma_" * self.model.gemma_norm
        with self.part("the norms") if eps else contextlib.suppress(Declined):
            require(host and eps and (not prefix or host == "flashinfer"), UNREACHED)
            if host == "aiter" and residual is not None:
                out, total = torch.empty_like(x), torch.empty_like(x)
                call("aiter_rmsnorm2d_with_add", out, x, residual, total, weight, eps)
            elif residual is not None:
                call(f"{prefix}fused_add_rmsnorm", x, residual, weight, eps)
            else:
                adapter = "aiter_rmsnorm2d" if host == "aiter" else f"{prefix}rmsnorm"
                x = call(adapter, x, weight, eps)
        return x

    def product(self, x: Tensor, n: int, scaling: str = "", bias: bool = False) -> Tensor:
        rows, k = x.shape
        with self.part("the quantised products" if scaling else "the products"):
            self.require_fp8(scaling)
            name = next(name for name, taken in self.server.products.items() if rows in taken)
            if scaling:
                names = self.server.fp8_products
                name = names.get(f"{scaling} on {self.arch}", names.get(scaling, ""))
            if name in ("linear", "scaled_mm") and not settings.toggle(settings.PATCH_TORCH):
                raise Declined(f"torch's products are adapted only with {settings.PATCH_TORCH}=1")
            if name == "linear":
                weights = self.blank(n, k), self.blank(n) if bias else None
                return torch.nn.functional.linear(x, *weights)
            op = Gemm(self.dtype, n, k, bias)
            if scaling:  # where the call takes no bias, the server adds it
                host: Any = site_for(name).adapter
                bias &= host.takes_bias
                op = ScaledGemm(self.dtype, n, k, bias, scaling, host.shuffled, self.fp8)
            self.rebuilt(op, Way(name), Case(rows))
        return self.blank(rows, n)

    def require_fp8(self, scaling: str) -> None:
        require(not scaling or scaling in SCALINGS, f"no kernel reads weights in {scaling}")

    def experts(self, rows: int) -> None:
        model, scaling = self.model, self.model.quantisation.weights
        self.require_fp8(scaling)
        require(scaling in ("", BLOCK), "no kernel reads their fp8 unless it is scaled in blocks")
        if model.swiglu_limit or model.weighs_input or model.hidden_act not in ACTIVATIONS:
            raise Declined("no kernel has their activation, or weighs their input")
        host: Any = site_for(self.server.experts).adapter
        sizes = model.hidden_size, model.moe_intermediate_size
        op = FusedExperts(
            *(self.dtype, model.num_experts, model.num_experts_per_tok, *sizes),
            *(ACTIVATIONS[model.hidden_act], host.layout),
            fp8_dtype=self.fp8 if scaling else "",
            quantised=bool(scaling) and host.quantised,
            factor=model.routed_scaling_factor if host.takes_factor else 1.0,
        )
        self.rebuilt(op, Way(host.name, host.usual_flags), Case(rows))

    def layer(self, name: str, adapter: str, *arguments: Any, **keywords: Any) -> Any:
        with self.part(name):
            require(name in self.server.layers, UNREACHED)
            return call(adapter, *arguments, **keywords)

    def rope(self, q: Tensor, k: Tensor, head_dim: int, rotary_dim: int) -> None:
        operands = (self.count(len(q)), q, k, head_dim, self.blank(len(q), rotary_dim).float())
        adapter = "apply_rope_with_cos_sin_cache_inplace"
        self.layer("RoPE", adapter, *operands, is_neox=not self.model.rope_interleave)

    def attention(self, x: Tensor, case: Case) -> int:
        """Returns the width of its result. q, k and v are views of one projection."""
        model, dim, (heads, kv_heads) = self.model, self.model.head_dim, self.heads
        widths = [heads * dim, kv_heads * dim, kv_heads * dim]
        qkv = self.product(x, sum(widths), model.quantisation.attention, model.qkv_bias)
        flat = torch.split(qkv, widths, 1)
        q, k, v = (each.view(len(x), -1, dim) for each in flat)
        for each in (q, k) if model.use_qk_norm and model.rms_norm_eps else ():
            adapter, weight = "gemma_" * model.gemma_norm + "rmsnorm", self.blank(dim)
            rows = each if self.server.norms_in_place else each.reshape(-1, dim)
            out = {"out": rows} if self.server.norms_in_place else {}
            self.layer("the norms of q and k", adapter, rows, weight, model.rms_norm_eps, **out)
        self.rope(flat[0], flat[1], dim, model.rotary_dim)
        self.append(k, v)

        layout = layout_of(q=q, k=k, v=v)
        if self.server.joint_cache:
            layout |= layout_of(k_cache=self.blank(2, self.page_size, kv_heads, 2 * dim)[..., :dim])
        variant: dict[str, Any] = {"soft_cap": float(model.attn_logit_softcapping)}
        if model.quantisation.fp8_cache:
            variant["kv_dtype"] = self.fp8
        ways = self.server.prefill if case.queries else self.server.decode
        for window in model.windows:
            variant["window_left"], shape = window - 1, (self.dtype, heads, kv_heads, dim)
            with self.part("prefill attention" if case.queries else "decode attention"):
                require(ways, UNREACHED)
                for way in ways:
                    op: Op = GqaDecode(*shape, self.page_size, **variant)
                    if "ragged" in way.adapter:
                        op = replace(RaggedPrefill(*shape, causal=True, **variant), kv_dtype="")
                    elif case.queries:
                        op = PagedPrefill(*shape, self.page_size, causal=way.causal, **variant)
                    op = WITH_SINKS[type(op)](**vars(op)) if model.sinks else op
                    self.attend(op, way, replace(case, layout=layout))
                    if not way.causal:
                        merge = MergeState(self.dtype, heads, dim)
                        self.rebuilt(merge, Way("merge_state"), Case(len(x)))
        return widths[0]

    def attend(self, op: Op, way: Way, case: Case) -> None:
        """Servers size their page tables for the longest batch, and evidence must reach as far."""
        on_gpu, pages = self.device.type != "cpu", self.model.max_position_embeddings
        if way.adapter == "batch_decode":  # as servers choose
            heads, kv_heads = self.heads
            way = way._replace(backend="fa2" if heads >= 4 * kv_heads else "cuda-cores")
        if on_gpu:
            width = {"block_table": {"width": -(-pages // self.page_size)}}
            case = replace(case, layout={**case.layout, **width})
        unseen = "graph" in way.flags or (way.adapter.startswith("aiter") and not case.queries)
        self.rebuilt(op, way, case, MOST_TOKENS // self.page_size if unseen and on_gpu else 0)

    def append(self, k: Tensor, v: Tensor) -> None:
        """Each token to a request of its own."""
        rows, starts = self.count(len(k)), self.count(len(k) + 1)
        cache = tuple(self.blank(len(k), self.page_size, *k.shape[1:]) for _ in "kv")
        operands = (k, v, rows, torch.zeros_like(rows), cache, rows.clone(), starts, starts.diff())
        self.layer("the KV append", "append_paged_kv_cache", *operands)

    def latent_attention(self, x: Tensor, case: Case) -> int:
        model, heads, quantised = self.model, self.heads[0], self.model.quantisation.attention
        latent, rope, tokens = model.kv_lora_rank, model.qk_rope_head_dim, len(x)
        key_dim = model.qk_nope_head_dim + rope
        self.product(x, model.q_lora_rank + latent + rope, quantised)
        queries = self.norm(self.blank(tokens, model.q_lora_rank)) if model.q_lora_rank else x
        self.product(queries, heads * key_dim, quantised)
        keys = self.norm(self.blank(tokens, latent))
        if case.queries:
            self.product(keys, heads * (model.qk_nope_head_dim + model.v_head_dim), quantised)
        self.left_out["MLA's products for each head"] = UNREACHED
        self.rope(self.blank(tokens, heads * rope), self.blank(tokens, rope), rope, rope)
        with self.part("MLA prefill" if case.queries else "MLA decode"):
            ways = self.server.latent_prefill if case.queries else self.server.latent_decode
            if not (taken := [way for way in ways if heads in (way.heads or [heads])]):
                raise Declined(UNREACHED)
            for way in taken:
                page_size = 1 if way.adapter.startswith("aiter") else self.page_size
                kind = MlaPrefill if case.queries else MlaDecode
                cache = self.fp8 if model.quantisation.fp8_cache else ""
                op: Op = with_cache(kind(self.dtype, heads, page_size, latent, rope), cache)
                if "ragged" in way.adapter:
                    op = RaggedPrefill(self.dtype, heads, heads, key_dim, causal=True)
                self.attend(op, way, case)
        return heads * model.v_head_dim

    def feed_forward(self, x: Tensor, residual: Tensor) -> None:
        """Servers fuse the gate with the MLP's other half."""
        model, quantised = self.model, self.model.quantisation.weights
        for inner in filter(None, (model.intermediate_size, model.shared_expert_intermediate_size)):
            both = self.product(self.norm(x, residual), 2 * inner, quantised)
            gated = None
            if name := ACTIVATIONS.get(model.hidden_act):
                gated = self.layer("the activation", f"{name}_and_mul", both)
            else:
                self.left_out["the activation"] = f"no kernel computes {model.hidden_act!r}"
            gated = self.blank(len(x), inner) if gated is None else gated
            x = self.product(gated, model.hidden_size, quantised)
            self.norm(x, residual)
        if model.num_experts:
            self.product(self.norm(x, residual), model.num_experts)
            with self.part("the routed experts"):
                self.experts(len(x))

    def sample(self, rows: int) -> None:
        """Servers give each request its own thresholds."""
        logits = torch.randn(rows, self.model.vocab_size, device=self.device)
        p = torch.full((rows,), 0.9, device=self.device)
        for name in self.server.samplers:
            with self.part("sampling"):
                if name != "softmax" and not settings.toggle(settings.SAMPLING):
                    raise Declined(f"draws are substituted only with {settings.SAMPLING}=1")
                thresholds = [(p * 50).int()] * ("top_k" in name)
                thresholds += [p] * ("top_p" in name or name == "softmax")
                joint = name == "top_k_top_p_sampling_from_probs"
                options = {"filter_apply_order": "joint"} if joint else {}
                source = logits.softmax(-1) if "probs" in name else logits
                call(name, source, *thresholds, **options)


def main(model_json: str, server: str, page_size: str) -> int:
    model, on_gpu = Model.model_validate_json(model_json), torch.cuda.is_available()
    if torch.version.hip and f"{server}-rocm" in SERVERS:
        server += "-rocm"
    calls, longest = ModelCalls(model, server, int(page_size)), model.max_position_embeddings
    for requests, length in BATCHES if on_gpu else CPU_BATCHES:
        calls.step(requests, min(length, longest), decoding=True)
    for requests, length in PROMPTS if on_gpu else CPU_PROMPTS:
        calls.step(requests, min(length, longest), decoding=False)
    for reason in dict.fromkeys(calls.left_out.values()):
        parts = "; ".join(name for name, own in calls.left_out.items() if own == reason)
        print(textwrap.fill(f"Left out: {parts} ({reason}).", 100, subsequent_indent="  "))
    return 0 if calls.any_made else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
