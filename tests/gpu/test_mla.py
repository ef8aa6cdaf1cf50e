"""Every MLA configuration of this GPU's search space, at sizes beyond the interpreter."""

import pytest
import torch

from fib_apply import hardware
from fib_apply.kernels.attention import mla
from fib_apply.kernels.launch.catalog import kernels
from tests.latent import Problem, drawn
from tests.substitution import shipped, substituting

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
GPU = hardware.identify(hardware.default_index())
SPACE = kernels()["fib_apply.mla"].space(GPU.arch)
LENGTHS = [(131072, 1, 0, 63, 64, 65), (3000,) * 6, (700, 64, 9000, 2, 513, 4096), (1,) * 6]


@pytest.mark.usefixtures("flashinfer", "trusted_plans")
@pytest.mark.parametrize("number", range(len(SPACE)))
def test_a_captured_chain_follows_the_lengths(number):
    problem, graph = Problem(LENGTHS[0]), torch.cuda.CUDAGraph()
    wrapper, (q_nope, *others) = problem.wrapper(graph=True), problem.operands

    def layers():
        # The second reads what the first has just written, which an early start would miss.
        first = wrapper.run(q_nope, *others)
        return first, *wrapper.run(first, *others, return_lse=True)

    with substituting(shipped(number)) as tally:
        problem.change(LENGTHS[-1])
        problem.planned(wrapper)
        layers()
        with torch.cuda.graph(graph):
            first, second, lse = layers()
    assert tally.hits == 4
    for lengths in LENGTHS:
        problem.change(lengths)
        problem.planned(wrapper)
        graph.replay()
        once = second.clone()
        for _ in range(20):
            graph.replay()
        assert second.equal(once)
        problem.query[..., :512] = q_nope
        problem.assert_solved(first)
        problem.query[..., :512] = first
        problem.assert_solved(second, lse)


@pytest.mark.parametrize("number", range(len(SPACE)))
def test_drawn_problems_in_fp16(number):
    problem = drawn(100 + number, 5000, [torch.float16])
    steps, outputs = mla.from_inputs(problem.op, SPACE[number], GPU, problem.inputs)
    for step in steps:
        step.run()
    problem.assert_solved(*outputs)


@pytest.mark.parametrize("rise", [-0.1, 0.03, 0.3])
@pytest.mark.parametrize("number", range(len(SPACE)))
def test_scores_that_climb_or_fall_along_the_keys(number, rise):
    """Hopper's own kernel rescales a row only once its scores have climbed far enough."""
    problem = Problem((1000,), (5,), dtype=torch.float16, packed=True)
    problem.query[..., -1] = 16
    problem.cache[problem.table[2], 0, -1] = torch.arange(1000).to(problem.cache) * rise
    config = {**SPACE[number], "max_splits": 1}
    steps, outputs = mla.from_inputs(problem.op, config, GPU, problem.inputs)
    for step in steps:
        step.run()
    problem.assert_solved(*outputs)


MANY_PIECES = {
    "prompts": ((700, 0, 64, 1, 300, 90), (700, 3, 64, 0, 5, 200)),
    "split decodes": ((40000, *[70, 0, 1, 200] * 40), ()),
    "the largest batch": ((5000, *[3, 0, 65] * 682), ()),
}


@pytest.mark.parametrize("name", MANY_PIECES)
@pytest.mark.parametrize("number", range(len(SPACE)))
def test_more_pieces_than_compute_units_leave_the_counters_at_zero(number, name):
    """Hopper's own programs draw piece after piece, some of them without keys."""
    problem = Problem(*MANY_PIECES[name], page_size=16)
    steps, outputs = mla.from_inputs(problem.op, SPACE[number], GPU, problem.inputs)
    results = []
    for _ in range(20):
        outputs[0].fill_(torch.nan)
        for step in steps:
            step.run()
        results.append(outputs[0].clone())
    assert all(each.equal(results[0]) for each in results)
    assert not steps[0].tensors[-1].any()
    problem.assert_solved(*outputs)
