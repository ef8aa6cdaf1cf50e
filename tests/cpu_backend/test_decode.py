import math

import pytest
import torch

QO_HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE, PAGES = 4, 2, 64, 4, 16
SIZES = (QO_HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE)


class Batch:
    """Requests of the given lengths, on shuffled pages of an NHD cache."""

    def __init__(self, lengths, dtype=torch.float16):
        self.lengths = lengths
        self.q = torch.randn(len(lengths), 2 * QO_HEADS, HEAD_DIM).to(dtype)[:, :QO_HEADS]
        self.cache = torch.randn(PAGES, 2, PAGE_SIZE, KV_HEADS, HEAD_DIM).to(dtype)
        counts = [math.ceil(length / PAGE_SIZE) for length in lengths]
        self.indptr = torch.tensor([0, *counts]).cumsum(0).int()
        self.indices = torch.randperm(PAGES)[: sum(counts)].int()
        tails = torch.tensor([(length - 1) % PAGE_SIZE + 1 for length in lengths]).int()
        self.table = (self.indptr, self.indices, tails)

    def exact(self, sm_scale=HEAD_DIM**-0.5, window_left=PAGES * PAGE_SIZE, logits_soft_cap=None):
        out = torch.zeros(self.q.shape, dtype=torch.float64)
        total = torch.zeros(self.q.shape[:2], dtype=torch.float64)
        for request, length in enumerate(self.lengths):
            for token in range(max(0, length - window_left - 1), length):
                page = self.indices[self.indptr[request] + token // PAGE_SIZE]
                entry = self.cache[page, :, token % PAGE_SIZE].double()
                key, value = entry.repeat_interleave(QO_HEADS // KV_HEADS, dim=1)
                score = (self.q[request].double() * key).sum(-1) * sm_scale
                if logits_soft_cap:
                    score = logits_soft_cap * (score / logits_soft_cap).tanh()
                out[request] += score.exp()[:, None] * value
                total[request] += score.exp()
        return (out / total[..., None]).nan_to_num(), total.log2()


@pytest.fixture(params=[False, True], ids=["plain_cores", "tensor_cores"])
def tensor_cores(request):
    return request.param


@pytest.fixture
def make_wrapper(flashinfer, tensor_cores):
    def make(layout="NHD"):
        workspace = torch.empty(1024, dtype=torch.uint8)
        return flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, layout, use_tensor_cores=tensor_cores
        )

    return make


@pytest.mark.parametrize(("layout", "dtype"), [("NHD", torch.float16), ("HND", torch.bfloat16)])
@pytest.mark.parametrize(
    "options",
    [{}, {"sm_scale": 0.2}, {"window_left": 0}, {"window_left": 5, "logits_soft_cap": 0.5}],
    ids=str,
)
def test_output_and_lse(make_wrapper, assert_rounded_once, layout, dtype, options):
    batch = Batch([13, 0, 1, 8], dtype)
    cache = batch.cache if layout == "NHD" else batch.cache.transpose(2, 3).contiguous()
    wrapper = make_wrapper(layout)
    wrapper.plan(*batch.table, *SIZES, q_data_type=dtype, **options)
    out, lse = wrapper.run(batch.q, cache, return_lse=True)
    exact_out, exact_lse = batch.exact(**options)
    assert_rounded_once(out, exact_out)
    torch.testing.assert_close(lse, exact_lse.float())


def test_fp8_cache(make_wrapper, assert_rounded_once):
    batch = Batch([5, 9])
    batch.cache = batch.cache.to(torch.float8_e4m3fn)
    wrapper = make_wrapper()
    wrapper.plan(*batch.table, *SIZES, kv_data_type=torch.float8_e4m3fn)
    assert_rounded_once(wrapper.run(batch.q, batch.cache), batch.exact()[0])


def test_autocast_does_not_lower_the_precision(make_wrapper, assert_rounded_once):
    batch, wrapper = Batch([9]), make_wrapper()
    wrapper.plan(*batch.table, *SIZES)
    with torch.autocast("cpu"):
        out = wrapper.run(batch.q, batch.cache)
    assert_rounded_once(out, batch.exact()[0])


def test_window_and_cap_act_only_if_planned(make_wrapper, assert_rounded_once):
    batch, wrapper = Batch([13]), make_wrapper()
    wrapper.plan(*batch.table, *SIZES)
    out = wrapper.forward(batch.q, batch.cache, window_left=2, logits_soft_cap=0.5)
    assert_rounded_once(out, batch.exact()[0])


def test_graph_wrapper_follows_each_plan(flashinfer, tensor_cores, assert_rounded_once):
    buffers = [torch.zeros(size, dtype=torch.int32) for size in (3, PAGES, 2)]
    wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(
        torch.empty(1024, dtype=torch.uint8), *buffers, use_tensor_cores=tensor_cores
    )
    for lengths in ([1, 1], [17, 6], [2, 3]):
        batch = Batch(lengths)
        wrapper.plan(*batch.table, *SIZES)
        assert_rounded_once(wrapper.run(batch.q, batch.cache), batch.exact()[0])


def test_fast_plan_gives_a_new_plan(flashinfer, make_wrapper, assert_rounded_once):
    batch, wrapper = Batch([7, 10]), make_wrapper()
    wrapper.plan(*Batch([1, 1]).table, *SIZES)
    first_plan = wrapper._plan_info
    flashinfer.decode.fast_decode_plan(wrapper, *batch.table, *SIZES)
    assert wrapper._plan_info is not first_plan
    assert_rounded_once(wrapper.run(batch.q, batch.cache), batch.exact()[0])


def test_bad_tensors_are_rejected(make_wrapper):
    batch, wrapper = Batch([5, 2]), make_wrapper()
    wrapper.plan(*batch.table, *SIZES)
    keys, values = batch.cache.unbind(1)
    with pytest.raises(RuntimeError, match="strides"):
        wrapper.run(batch.q, (keys, values.contiguous()))
    with pytest.raises(RuntimeError, match="contiguous"):
        wrapper.run(batch.q.repeat(1, 1, 2)[..., ::2], batch.cache)
    with pytest.raises(RuntimeError, match="size 64"):
        wrapper.run(batch.q[..., :32], batch.cache[..., :32])


def test_bad_plans_are_rejected(make_wrapper):
    table, wrapper = Batch([5]).table, make_wrapper()
    with pytest.raises(RuntimeError, match="float32"):
        wrapper.plan(*table, *SIZES, q_data_type=torch.float32)
    with pytest.raises(RuntimeError, match="divisible"):
        wrapper.plan(*table, 5, 2, HEAD_DIM, PAGE_SIZE)
    with pytest.raises(NotImplementedError, match="positional"):
        wrapper.plan(*table, *SIZES, pos_encoding_mode="ROPE_LLAMA")


def test_only_tensor_cores_take_any_group_size(make_wrapper, tensor_cores):
    batch, wrapper = Batch([5]), make_wrapper()
    plan = (*batch.table, 7 * KV_HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE)
    if tensor_cores:
        wrapper.plan(*plan)
        q = torch.randn(1, 7 * KV_HEADS, HEAD_DIM).half()
        assert wrapper.run(q, batch.cache).shape == q.shape
    else:
        with pytest.raises(RuntimeError, match="Unsupported group_size: 7"):
            wrapper.plan(*plan)
