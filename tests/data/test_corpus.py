"""Real public data, read from a folder beside the checkout."""

import json
from collections import Counter
from itertools import chain

import pytest

from fib_apply.data import Definition, Trace, TraceSet, load_json_file, load_jsonl_file
from fib_apply.data.files import dump
from tests.conftest import CORPUS
from tests.data.samples import write

ODD = CORPUS / "odd"
pytestmark = pytest.mark.skipif(not CORPUS.is_dir(), reason="the corpus is absent")


@pytest.fixture(scope="module")
def public():
    return TraceSet.from_path(CORPUS / "public")


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """All the odd files as one dataset."""
    root = tmp_path_factory.mktemp("odd")
    folders = {"fi": "definitions", "def": "definitions", "wl": "workloads", "trace": "traces"}
    for path in ODD.iterdir():
        write(root / folders[path.name.partition("_")[0]] / path.name, path.read_bytes())
    return TraceSet.from_path(root)


def everything(groups):
    return list(chain(*groups.values()))


def odd_definition(stem):
    return load_json_file(Definition, ODD / f"{stem}.json")


def test_public_loads_whole(public):
    assert len(public.definitions) == 156
    assert len(everything(public.workloads)) == 680
    assert public.problems == []
    assert Counter(trace.evaluation.status for trace in everything(public.traces)) == {
        "PASSED": 78,
        "INCORRECT_NUMERICAL": 15,
        "RUNTIME_ERROR": 94,
        "COMPILE_ERROR": 107,
    }
    assert sum(len(public.filter_traces(name)) for name in public.traces) == 78 - 47


def test_public_workloads_run_unless_their_blobs_are_absent(public):
    reasons = [
        public.why_not_runnable(trace.definition, trace.workload)
        for trace in everything(public.workloads)
    ]
    assert reasons.count(None) == 458
    assert sum(reason.endswith("is absent") for reason in reasons if reason) == 220


def test_no_odd_file_stops_the_others(odd):
    assert len(odd.definitions) == 12
    assert len(everything(odd.traces)) == 87  # Without the one in a .json file.
    skipped = {(each.file.name, each.cause) for each in odd.problems if not each.loaded}
    assert skipped == {("wl_bare_records.jsonl", "no definition is named")}
    reported = {problem.file.name for problem in odd.problems if problem.loaded}
    assert reported == {path.name for path in ODD.glob("fi_*")}


def test_reference_without_run():
    definition = odd_definition("fi_rmsnorm_h4096")
    assert definition.reference_entry == "_rmsnorm_reference"
    assert "init" in definition.model_dump()


def test_in_place_output():
    definition = odd_definition("fi_fused_add_rmsnorm_h5120")
    assert "residual" in definition.inputs
    assert definition.outputs["residual"].param == "residual"


def test_unknown_dtype():
    definition = odd_definition("fi_gqa_paged_decode_h32_kv8_d128_ps16")
    assert definition.inputs["kv_indptr"].dtype == "unknown"
    assert definition.inputs["kv_indptr"].optional is True


def test_const_axis_without_value():
    definition = odd_definition("fi_append_paged_kv_cache_kv8_d128")
    assert definition.axes["page_size"].value is None
    assert definition.const_axes == {"num_kv_heads": 8, "head_dim": 128}
    assert "page_size" not in definition.var_axes


def test_undeclared_axes(odd):
    assert any("undeclared axis 'block_size'" in problem.cause for problem in odd.problems)
    with pytest.raises(ValueError, match="K_div_block_size"):
        odd.definitions["gemm_fp8_N1536_K7168"].get_input_shapes({"M": 1})


def test_no_reference():
    definition = odd_definition("fi_mxfp8_grouped_quantize_k4096")
    assert definition.reference_entry is None
    assert definition.outputs["sf"].dtype == "uint8"


def test_definitions_that_are_odd_but_valid():
    assert odd_definition("def_optional_input").inputs["state"].optional is True
    assert list(odd_definition("def_argument_order").inputs)[-1] == "routing_bias"
    last_page_len = odd_definition("def_last_page_len_axis").inputs["kv_last_page_len"]
    assert last_page_len.shape == ["len_indptr"]
    top_k = odd_definition("def_axis_and_input_k")
    assert (top_k.const_axes["k"], top_k.inputs["k"].shape) == (4, None)
    assert odd_definition("def_old_type_key").op_type == "gemm"
    custom = odd_definition("def_custom_inputs")
    assert custom.reference_entry == "run"
    assert "custom_inputs_entrypoint" in json.loads(dump(custom))


def test_zero_pages(public):
    traces = load_jsonl_file(Trace, ODD / "wl_zero_pages.jsonl")
    reasons = [public.why_not_runnable(trace.definition, trace.workload) for trace in traces]
    assert len(reasons) == 33
    assert [line for line, why in enumerate(reasons, 1) if "num_pages is 0" in why] == [31, 32]


def test_a_derived_uuid_is_stable():
    (first,) = load_jsonl_file(Trace, ODD / "wl_empty_solution.jsonl")
    (again,) = load_jsonl_file(Trace, ODD / "wl_empty_solution.jsonl")
    (other,) = load_jsonl_file(Trace, ODD / "trace_old_fields.jsonl")
    assert first.is_workload_trace()
    assert first.workload.uuid == again.workload.uuid != other.workload.uuid


def test_random_indices(public):
    trace, *_ = load_jsonl_file(Trace, ODD / "wl_random_indices.jsonl")
    ragged = next(name for name in public.definitions if name.startswith("mla_ragged"))
    assert trace.is_workload_trace()
    assert "qo_indptr is random" in public.why_not_runnable(ragged, trace.workload)


def test_no_final_newline():
    assert len(load_jsonl_file(Trace, ODD / "wl_no_final_newline.jsonl")) == 1


def test_old_trace_fields():
    (trace,) = load_jsonl_file(Trace, ODD / "trace_old_fields.jsonl")
    assert (trace.evaluation.environment.hardware, trace.evaluation.log) == ("NVIDIA_H100", "")


def test_bare_infinity():
    evaluations = [t.evaluation for t in load_jsonl_file(Trace, ODD / "trace_bare_infinity.jsonl")]
    assert Counter((each.status, each.performance is None) for each in evaluations) == {
        ("PASSED", False): 72,
        ("INCORRECT_NUMERICAL", True): 14,
    }
    assert {each.environment.hardware for each in evaluations} == {"NVIDIA H200"}


def test_indented_trace():
    trace = load_json_file(Trace, ODD / "trace_matched_ratio.json")
    assert "matched_ratio" in trace.evaluation.correctness.extra


def test_flashinfer_bench_loads_the_corpus_as_rewritten(tmp_path, public):
    peer = pytest.importorskip("flashinfer_bench.data")
    copy = TraceSet(tmp_path)
    for definition in public.definitions.values():
        copy.add_definition(definition)
    copy.add_definition(odd_definition("def_old_type_key"))
    copy.add_workload_traces(everything(public.workloads))
    copy.add_traces(everything(public.traces))
    assert peer.TraceSet.from_path(tmp_path).summary() == pytest.approx(public.summary())

    copy.add_workload_traces(load_jsonl_file(Trace, ODD / "wl_empty_solution.jsonl"))
    old = load_jsonl_file(Trace, ODD / "trace_bare_infinity.jsonl")
    copy.add_traces(trace.model_copy(update={"definition": "gemm"}) for trace in old)
    loaded = peer.TraceSet.from_path(tmp_path)
    assert len(loaded.definitions) == 157
    assert (len(everything(loaded.workloads)), len(everything(loaded.traces))) == (681, 380)
