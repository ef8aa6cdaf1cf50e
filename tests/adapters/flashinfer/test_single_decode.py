"""`single_decode_with_kv_cache`. Its options are drawn in test_decode_draws.py."""

import pytest
import torch

import fib_apply
from fib_apply.adapters.flashinfer.single_decode import OneDecode
from fib_apply.candidates.candidate import Candidate
from fib_apply.data import TraceSet
from fib_apply.dispatch.binding import binder
from fib_apply.ops.single_decode import SingleDecode
from fib_apply.ops.sizes import Case
from tests.adapters.shared import expecting, from_source
from tests.attention import assert_output, attend
from tests.substitution import DEVICE, assert_declined, normal, substituting


def request(length=40, heads=4):
    return normal(heads, 128), *normal(2, length, 2, 128)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_a_growing_cache_is_bound_once_for_each_bucket(flashinfer, monkeypatch, layout):
    (q, k, v), bound, prepare = request(363), [], Candidate.prepare
    monkeypatch.setattr(Candidate, "prepare", lambda *args: bound.append(args) or prepare(*args))
    with substituting() as tally:
        for length in (91, 128, 129, 181, 182, 362):  # 128 serves 91 to 181
            cache = k[:length], v[:length]
            given = cache if layout == "NHD" else (x.transpose(0, 1).contiguous() for x in cache)
            output = flashinfer.single_decode_with_kv_cache(q, *given, layout)
            assert_output(output, attend(q, *cache)[0])
    assert (tally.hits, len(bound)) == (6, 2)


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("keys and values are not contiguous and alike", lambda q, k, v: (q, k, v[1:])),
        ("the cache has an unexpected dtype", lambda q, k, v: (q, k, v.half())),
        ("q is not contiguous", lambda q, k, v: (q.repeat(1, 2)[:, :128], k, v)),
        ("q has an unexpected shape", lambda q, k, v: (q[None], k, v)),
        ("query heads do not divide among KV heads", lambda q, k, v: (q[:3], k, v)),
        ("the layout is unknown", lambda q, k, v: (q, k, v, "DHN")),
        (
            "flashinfer has no CUDA-core kernel for this group size",
            lambda q, k, v: (normal(14, 128), k, v),
        ),
    ],
)
def test_what_flashinfer_refuses_stays_refused(flashinfer, reason, change):
    assert_declined(lambda: flashinfer.single_decode_with_kv_cache(*change(*request())), reason)


@pytest.mark.skipif(DEVICE == "cuda", reason="flashinfer would compile a module for each")
@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("positions are encoded inside attention", {"pos_encoding_mode": "ROPE_LLAMA"}),
        ("ALiBi is combined with a soft cap", {"pos_encoding_mode": "ALIBI", "logits_soft_cap": 9}),
        ("the window or cap is negative", {"window_left": -2}),
    ],
)
def test_an_option_that_is_not_implemented(flashinfer, reason, options):
    assert_declined(lambda: flashinfer.single_decode_with_kv_cache(*request(), **options), reason)


@pytest.mark.skipif(DEVICE == "cuda", reason="NVIDIA GPUs have no e4m3fnuz")
def test_a_traced_definitions_reference_serves_an_e4m3fnuz_cache(flashinfer, dataset_path):
    q, *cache = request()
    k, v = (half.to(torch.float8_e4m3fnuz) for half in cache)
    options = {"pos_encoding_mode": "ALIBI", "k_scale": 0.5, "v_scale": 2.0, "return_lse": True}
    with fib_apply.enable_tracing(dataset_path):
        flashinfer.single_decode_with_kv_cache(q, k, v, **options)
    dataset = TraceSet.from_path(dataset_path)
    name = "gqa_single_decode_h4_kv2_d128_alibi_e4m3fnuz"
    definition, (trace,) = dataset.definitions[name], dataset.workloads[name]
    assert (definition.inputs["k"].dtype, trace.workload.axes) == ("int8", {"kv_len": 40})

    with expecting(hits=1, choose=from_source(definition.reference, name)):
        output, lse = flashinfer.single_decode_with_kv_cache(q, k, v, **options)
    exact, exact_lse = attend(q, k, v, 0.5 * 128**-0.5, alibi=True, v_scale=2)
    assert_output(output, exact)
    torch.testing.assert_close(lse.double(), exact_lse, rtol=1e-5, atol=1e-5)


@pytest.mark.skipif(DEVICE == "cpu", reason="graphs need a GPU")
def test_a_length_first_seen_under_capture_is_served(flashinfer):
    (q, k, v), graph = request(5000), torch.cuda.CUDAGraph()
    with expecting(hits=2):
        flashinfer.single_decode_with_kv_cache(q, k[:4000], v[:4000])
        with torch.cuda.graph(graph):
            output = flashinfer.single_decode_with_kv_cache(q, k, v)
    q.normal_()
    graph.replay()
    assert_output(output, attend(q, k, v)[0])


def test_the_key_puts_each_length_in_the_bucket_of_its_evidence(flashinfer):
    read = binder(flashinfer.single_decode_with_kv_cache, OneDecode.read, ())
    op, (q, k, v) = SingleDecode("bfloat16", 4, 2, 128), request(800)
    for length in range(1, 800):
        call = OneDecode().describe(read(q, k[:length], v[:length])[0])
        assert (call.op, call.size) == (op, op.size(Case(1, (length,))))
