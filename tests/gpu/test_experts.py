"""The grouped product and the expert layer, in every configuration of this GPU."""

import pytest
import torch

from fib_apply import hardware
from fib_apply.kernels.launch.catalog import kernels
from fib_apply.kernels.launch.launcher import bind
from fib_apply.ops.expert_layer import ExpertLayer
from fib_apply.ops.fp8 import E4M3FN
from fib_apply.ops.fused_experts import FusedExperts
from fib_apply.ops.grouped_gemm import GroupedGemm, spread
from fib_apply.ops.sizes import Case

CUDA = torch.device("cuda")
GROUPED, LAYER, FUSED = (
    kernels()[f"fib_apply.{stem}"] for stem in ("grouped_gemm", "expert_layer", "fused_experts")
)
GPU = hardware.identify(hardware.default_index())


def captured_chain(kernel, op, config, inputs, first):
    """Three calls in a graph. Each reads the one before, which an early start would miss."""
    chain = []
    for _ in range(3):
        steps, (out,) = kernel.module.from_inputs(op, config, GPU, inputs)
        chain.append((bind(steps), steps[0].tensors, inputs, out))
        inputs = inputs | {first: out}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for launch, tensors, *_ in chain:
            launch(*tensors)
    return graph, chain


def assert_replays(op, graph, chain, cases):
    for case in cases:
        for name, values in op.index_tensors(case).items():
            chain[0][2][name].copy_(values)
        results = []
        for _ in range(2):
            for *_, out in chain:
                out.fill_(torch.nan)
            graph.replay()
            results.append(chain[-1][-1].clone())
        assert results[0].equal(results[1])
        for *_, inputs, out in chain:
            assert not op.mismatches("output", out, op.reference(inputs)[0]).any(), case


@pytest.mark.parametrize("config", GROUPED.space(GPU.arch))
@pytest.mark.parametrize(
    "op", [GroupedGemm("bfloat16", 512, 512), GroupedGemm("float16", 328, 328, False, True)]
)
def test_a_captured_product_is_right_for_other_segments(op, config):
    cases = [spread(900, 40, busy) for busy in (1, 40, 7)]
    cases += [op.between(cases[0]), spread(0, 40, 1)]
    graph, chain = captured_chain(GROUPED, op, config, op.inputs(cases[0], CUDA), "x")
    assert_replays(op, graph, chain, cases)


@pytest.mark.parametrize("config", LAYER.space(GPU.arch))
@pytest.mark.parametrize("tokens", [1, 10, 700])
def test_a_captured_layer_is_right_for_other_routings(tokens, config):
    op = ExpertLayer("bfloat16", 24, 6, 1024, 392)
    partial = torch.randint(-2, 26, (tokens, 6))
    cases = [Case(tokens), Case(tokens, (6,) * tokens), Case(tokens, pages=partial)]
    graph, chain = captured_chain(LAYER, op, config, op.inputs(cases[0], CUDA), "hidden_states")
    assert_replays(op, graph, chain, cases)


@pytest.mark.parametrize("config", FUSED.space(GPU.arch))
@pytest.mark.parametrize("tokens", [1, 10, 40])
def test_a_captured_layer_in_fp8_with_odd_numbers_of_blocks(tokens, config):
    torch.manual_seed(0)
    op = FusedExperts("bfloat16", 24, 6, 640, 384, fp8_dtype=E4M3FN)
    if refusal := FUSED.module.refusal(op, GPU):
        pytest.skip(refusal)
    cases = [Case(tokens), Case(tokens, (6,) * tokens)]
    graph, chain = captured_chain(FUSED, op, config, op.inputs(cases[0], CUDA), "hidden_states")
    assert_replays(op, graph, chain, cases)
