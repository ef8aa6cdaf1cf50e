"""The way in which mini-sglang, a direct caller of flashinfer, plans, captures and replays.

A wrapper for each batch size shares the workspaces and one oversized index buffer. Each is warmed
up and captured with one-token requests, largest first. From then on the server calls only `plan`.
"""

import itertools

import pytest
import torch

import fib_apply
from fib_apply.data import TraceSet
from tests.attention import assert_output, attend, int32, workspace
from tests.dispatch.counting import counted
from tests.substitution import DEVICE, normal, substituting

LAYERS, HEADS, KV_HEADS, DIM, SLOTS = 2, 4, 1, 128, 1024
BATCHES = (4, 1)
STEPS = [(300, 1, 17, 64), (200,), (5, 5, 290, 2), (1, 1, 1, 1), (31,)]


class Server:
    def __init__(self):
        from flashinfer import CUDAGraphBatchDecodeWithPagedKVCacheWrapper, rmsnorm

        self.rmsnorm, self.weight = rmsnorm, normal(HEADS * DIM)  # stored as layers are built
        self.pool = normal(2, LAYERS, SLOTS, 1, KV_HEADS, DIM)
        self.x = normal(max(BATCHES), HEADS * DIM)
        floats, most = workspace(), max(BATCHES)
        indptr, indices, ones = int32(range(most + 1)), int32([0] * most * SLOTS), int32([1] * most)
        self.wrappers = {}
        for size in BATCHES:
            wrapper = CUDAGraphBatchDecodeWithPagedKVCacheWrapper(
                floats, indptr[: size + 1], indices, ones[:size], use_tensor_cores=True
            )
            wrapper._backend = "fa2"
            self.wrappers[size] = wrapper
            wrapper._int_workspace_buffer = self.wrappers[most]._int_workspace_buffer
        self.graph_pool = torch.cuda.graph_pool_handle() if DEVICE == "cuda" else None
        self.replays = {size: self.capture(size) for size in BATCHES}

    def plan(self, tables):
        def on_host(values):
            return int32(values, "cpu").pin_memory() if DEVICE == "cuda" else int32(values, "cpu")

        lengths = [len(table) for table in tables]
        self.wrappers[len(tables)].plan(
            indptr=on_host([0, *itertools.accumulate(lengths)]),
            indices=torch.cat(tables).int(),
            last_page_len=on_host([1] * len(tables)),
            num_qo_heads=HEADS,
            num_kv_heads=KV_HEADS,
            head_dim=DIM,
            page_size=1,
            pos_encoding_mode="NONE",
            seq_lens=on_host(lengths),
            **dict.fromkeys(("data_type", "q_data_type", "kv_data_type"), torch.bfloat16),
            non_blocking=True,
        )

    def forward(self, size):
        x = self.x[:size].clone()
        self.rmsnorm(x, self.weight, 1e-5, out=x)
        q, run = x.view(size, HEADS, DIM), self.wrappers[size].run
        return q, [run(q=q, paged_kv_cache=tuple(self.pool[:, n])) for n in range(LAYERS)]

    def capture(self, size):
        self.plan([int32([SLOTS - 1])] * size)
        self.forward(size)
        if DEVICE == "cpu":  # there are no graphs, so a replay makes the calls again
            self.forward(size)
            return lambda: self.forward(size)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self.graph_pool):
            results = self.forward(size)
        return lambda: graph.replay() or results

    def step(self, lengths):
        tables = torch.randperm(SLOTS, device=DEVICE)[: sum(lengths)].split(lengths)
        self.x.normal_()
        self.plan(tables)
        q, outputs = self.replays[len(lengths)]()
        for (keys, values), output in zip(self.pool[:, :, :, 0].unbind(1), outputs, strict=True):
            exact = [attend(each, keys[t], values[t])[0] for each, t in zip(q, tables, strict=True)]
            assert_output(output, torch.stack(exact))


@pytest.mark.usefixtures("flashinfer")
def test_decode_hits_and_follows_the_lengths():
    with substituting() as tally, torch.inference_mode():
        with counted("batch_decode") as captured:
            server = Server()
        for lengths in STEPS:
            server.step(lengths)
    assert captured["hits"] == len(BATCHES) * 2 * LAYERS
    assert (tally.misses, tally.declined) == (0, {})


@pytest.mark.usefixtures("flashinfer")
def test_tracing_sees_the_lengths_that_only_plan_hears(dataset_path):
    with fib_apply.enable_tracing(), torch.inference_mode():
        server = Server()
        for lengths in STEPS:
            server.step(lengths)
    dataset = TraceSet.from_path(dataset_path)
    traced = set()
    for trace in dataset.workloads["gqa_paged_decode_h4_kv1_d128_ps1"]:
        blob = dataset.get_workload_blob_tensor(trace.workload.inputs["kv_indptr"].path)
        traced.add(tuple(blob["kv_indptr"].diff().tolist()))
    assert traced == {(1,), *STEPS}
