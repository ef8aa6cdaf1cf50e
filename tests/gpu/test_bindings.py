"""A CUDA solution of each binding builds, and computes on the caller's stream."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fib_apply import apply, builders, enable_apply
from tests.bindings import FFI_CUDA, FFI_HIP, TORCH_CUDA
from tests.records import measured, store

SOLUTIONS = [FFI_HIP if torch.version.hip else FFI_CUDA, TORCH_CUDA]


@pytest.fixture(scope="module", autouse=True)
def _built_side_by_side(_gpu, tmp_path_factory):
    """A failure is kept, and raised again in the test that it concerns."""
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setenv("FIB_CACHE_PATH", str(tmp_path_factory.mktemp("cache")))
        for future in [pool.submit(builders.load, each) for each in SOLUTIONS]:
            future.exception()


@pytest.mark.parametrize("solution", SOLUTIONS, ids=lambda each: each.name)
def test_apply_serves_it_eagerly_and_in_a_graph(solution, dataset_path):
    builders.load(solution)
    store(dataset_path, [solution], [measured(solution, 1000)])
    x, graph = torch.randn(1000, 4, device="cuda"), torch.cuda.CUDAGraph()
    filled = torch.empty_like(x)
    with enable_apply():  # without a fallback, so a miss would raise
        assert torch.equal(apply("scale_w4", args=(x, 3.0)), x * 3)
        apply("scale_w4", args=(x, 2.0, filled))
        assert torch.equal(filled, x * 2)
        with torch.cuda.graph(graph):
            replayed = apply("scale_w4", args=(x, 5.0))
    x.normal_()
    graph.replay()
    assert torch.equal(replayed, x * 5)
