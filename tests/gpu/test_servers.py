"""Every configuration on the servers' layouts, eagerly and in a graph whose lengths change."""

import pytest
import torch

from fib_apply import hardware
from fib_apply.kernels.launch.catalog import kernels
from tests.attention import assert_output
from tests.servers import calls
from tests.servers.calls import Step, function
from tests.servers.test_attention import CASES
from tests.substitution import shipped, substituting

pytestmark = pytest.mark.usefixtures("flashinfer")
ARCH = hardware.identify(hardware.default_index()).arch


@pytest.mark.parametrize("number", range(len(kernels()["fib_apply.unplanned_decode"].space(ARCH))))
@pytest.mark.parametrize(("name", "problem", "options"), CASES)
def test_a_configuration(name, problem, options, number):
    step = Step(**problem)
    with substituting(shipped(number)) as tally:
        got = getattr(calls, name)(step, **options)
    assert (tally.hits, tally.declined) == (1, {})
    assert_output(got, step.expected())


@pytest.mark.parametrize("queries", [1, 5])
def test_a_replay_follows_the_lengths(queries):
    step = Step(((queries, 3000), (queries, 9), (queries, 700)))
    arguments = step.unified() | {"k_descale": None, "v_descale": None}
    lengths, graph = arguments["seqused_k"].clone(), torch.cuda.CUDAGraph()
    arguments["seqused_k"].fill_(queries)
    attend = function("vllm_unified_attention")
    with substituting() as tally:
        attend(**arguments)
        with torch.cuda.graph(graph):
            attend(**arguments)
    arguments["seqused_k"].copy_(lengths)
    graph.replay()
    assert (tally.hits, tally.declined) == (2, {})
    assert_output(step.out, step.expected())
