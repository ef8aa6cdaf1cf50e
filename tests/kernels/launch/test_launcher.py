"""The direct launcher, through Triton's real AMD driver and a stand-in HIP library."""

import functools

import pytest

from fib_apply.kernels.aot import trials
from fib_apply.kernels.launch import catalog, precompile
from tests.kernels.launch import launcher_scenarios as scenarios

ONE_KIND_A_KERNEL = [
    [op.kind for op in kernel.module.OPS if "sinks" not in op.kind][-1]
    for kernel in catalog.kernels().values()
    if kernel.stem not in ("fused_experts", "scaled_gemm")  # which are slow to build
]
KINDS = [
    pytest.param(op.kind, marks=[] if op.kind in ONE_KIND_A_KERNEL else [pytest.mark.slow])
    for kernel in catalog.kernels().values()
    for op in kernel.module.OPS
    if not op.kind.endswith(("_sinks", "causal_fp8", "fused_experts"))  # with others' launches
]
TWO_LAUNCHES = "gqa_paged_decode"


@pytest.fixture(scope="module")
def observe(tmp_path_factory):
    pools = []

    @functools.cache
    def process(arch):
        pools.append(precompile.pool(1))
        pools[-1].submit(scenarios.start, arch, tmp_path_factory.mktemp(arch)).result()
        return pools[-1]

    def run(scenario, *arguments, arch="gfx942"):
        return process(arch).submit(scenario, *arguments).result()

    yield run
    for pool in pools:
        pool.shutdown()


def assert_as_ordinary(*outcomes):
    for outcome in outcomes:
        assert outcome.bound
        assert outcome.bound == outcome.ordinary


@pytest.mark.parametrize("arch", ["gfx942", pytest.param("gfx950", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_hip_gets_directly_what_kernel_grid_would_give_it(observe, kind, arch):
    outcomes = observe(scenarios.other_tensors, kind, [False, True, False, True], arch=arch)
    assert_as_ordinary(*outcomes)
    assert len({outcome.bound[0].stream for outcome in outcomes}) == len(outcomes)
    for outcome in (outcomes[0], *outcomes[2:]):  # the first large storage needs another binary
        assert not (outcome.went_through_jit or outcome.went_through_python_half)
        assert outcome.modules_loaded == 0


def test_another_size_shares_the_code_and_keeps_its_own_grid_and_scalars(observe):
    outcomes, redone = observe(scenarios.other_sizes, TWO_LAUNCHES, (3, 4))
    for outcome in outcomes:
        assert_as_ordinary(outcome)
        assert not outcome.went_through_python_half
    assert [each.bound[1].grid for each in outcomes] == [(3, 2, 1), (4, 2, 1)]
    assert redone == 0


def test_a_sampler_that_is_bound_once_takes_any_rows(observe):
    outcomes = observe(scenarios.other_rows, "sampling", (2, 37, 2))
    assert_as_ordinary(*outcomes)
    assert [each.bound[-1].grid[1] for each in outcomes] == [2, 37, 2]


def test_an_integer_past_32_bits_gets_a_binary_of_its_own(observe):
    (outcome,), redone = observe(scenarios.other_sizes, "rmsnorm", (2**31,))
    assert_as_ordinary(outcome)
    assert redone


@pytest.mark.parametrize("kind", ONE_KIND_A_KERNEL)
def test_a_misaligned_tensor_is_declined_unless_the_kernel_exempts_it(observe, kind):
    specialised, outcomes = observe(scenarios.each_tensor_moved, kind, 1)
    for outcome in outcomes[:specialised]:
        assert outcome.declined == "a tensor is not aligned to 16 bytes"
        assert outcome.bound == []
    assert_as_ordinary(*outcomes[specialised:])


@pytest.mark.exhaustive  # a binary is built for each tensor
@pytest.mark.parametrize("kind", ONE_KIND_A_KERNEL)
def test_any_one_tensor_above_2_gib_gets_the_binary_that_triton_would_pick(observe, kind):
    _, outcomes = observe(scenarios.each_tensor_moved, kind, trials.FAR)
    assert_as_ordinary(*outcomes)


def test_varying_scalars_are_asked_for_only_when_the_launch_is_certain(observe):
    outcome, calls = observe(scenarios.supplied_scalars, "sampling", (50, 0.25, -(2**63), 2**40))
    assert_as_ordinary(outcome)
    assert not (calls or outcome.went_through_python_half)


def test_the_2_gib_test_turns_at_the_same_byte_as_tritons(observe):
    under, over = observe(scenarios.at_the_buffer_limit, "fused_add_rmsnorm")
    assert_as_ordinary(under, over)


def test_kernels_exempt_every_integer_and_every_tensor_that_is_not_checked(observe):
    roles = observe(scenarios.parameter_roles)
    assert roles["_rmsnorm.rows"] == {"exempt"}
    assert {name: seen for name, seen in roles.items() if len(seen) > 1} == {}


def test_no_binary_is_loaded_under_graph_capture(observe):
    bound, unseen = observe(scenarios.under_capture, TWO_LAUNCHES)
    assert_as_ordinary(bound)
    assert unseen.declined == "first seen under graph capture"
    assert (unseen.bound, unseen.modules_loaded) == ([], 0)


@pytest.mark.parametrize("interface", scenarios.OTHER_INTERFACES)
def test_an_unrecognised_interface_launches_the_ordinary_way(observe, interface):
    outcome = observe(scenarios.other_interface, TWO_LAUNCHES, interface)
    assert outcome.went_through_jit
    assert_as_ordinary(outcome)
    assert len(outcome.bound) == 2
    assert outcome.modules_loaded == 0  # or the second could fail after the first has written


def test_a_python_half_that_does_work_of_its_own_is_not_skipped(observe):
    outcome = observe(scenarios.with_another_python_half, "rmsnorm")
    assert outcome.went_through_python_half and not outcome.went_through_jit
    assert_as_ordinary(outcome)


def test_a_binary_that_cannot_be_loaded_fails_before_any_launch(observe):
    assert "Required: 131072, Hardware limit: 65536" in observe(scenarios.with_too_much_lds)


def test_a_launcher_keeps_no_tensor_alive(observe):
    assert observe(scenarios.tensors_kept_alive, TWO_LAUNCHES) == 0


def test_the_launcher_looks_for_one_binary_whichever_kernels_came_before(python):
    """Or one that another process built ahead is compiled again, inside the call."""
    source = """
        import os, sys
        os.environ.pop("TRITON_INTERPRET", None)
        import triton
        from fib_apply.kernels.launch import catalog, launcher

        catalog.kernels()
        if triton.__version__ >= "3.6":
            import fib_apply.kernels.attention.hopper.prefill
        functions = {{
            f"{{name}}.{{attribute}}": each
            for name, module in [*sys.modules.items()] if name.startswith("fib_apply.kernels")
            for attribute, each in vars(module).items() if isinstance(each, triton.JITFunction)
        }}
        for name in sorted(functions, reverse={backwards}):
            launcher.settle_cache_key(functions[name])
        for name in sorted(functions):
            print(name, functions[name].cache_key)
    """
    one, other = (python(source.format(backwards=each)).stdout.splitlines() for each in (0, 1))
    assert one == other and len(one) > 100
