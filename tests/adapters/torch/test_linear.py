"""torch's linear under FIB_PATCH_TORCH=1: what is substituted, and what must stay as it was."""

import contextlib
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from tests.adapters.shared import from_source
from tests.ops.exact_gemm import assert_product
from tests.substitution import DEVICE, assert_declined, normal, substituting

N, K = 40, 64
NOT_PLAIN = "an argument is not a plain tensor"
MODES = [contextlib.nullcontext, torch.no_grad, torch.inference_mode]


@pytest.fixture(autouse=True)
def _allowed(flashinfer, monkeypatch):
    monkeypatch.setenv("FIB_PATCH_TORCH", "1")


def layer(dtype=torch.bfloat16):
    return nn.Linear(K, N, device=DEVICE, dtype=dtype)


def counts(tally):
    return tally.hits, tally.misses, tally.declined


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("biased", [False, True])
def test_the_function_is_substituted_in_every_mode(mode, dtype, biased):
    with mode(), substituting() as tally:
        x, weight = normal(3, K, dtype=dtype), normal(N, K, dtype=dtype)
        bias = normal(N, dtype=dtype) if biased else None
        results = [F.linear(x, weight, bias), F.linear(input=x, weight=weight, bias=bias)]
    assert counts(tally) == (2, 0, {})
    for result in results:
        assert_product(result, x, weight, bias)
        assert result.is_inference() == (mode is torch.inference_mode)


@pytest.mark.parametrize("mode", MODES[1:])
def test_a_module_is_substituted_where_no_gradient_is_recorded(mode):
    module, x = layer(), normal(5, K)
    with mode(), substituting() as tally:
        result = module(x)
    assert counts(tally) == (1, 0, {})
    assert not result.requires_grad
    assert_product(result, x, module.weight, module.bias)


@pytest.mark.parametrize(
    "make",
    [
        lambda: normal(K),
        lambda: normal(2, 3, K),
        lambda: normal(2, 5, K)[:, -1:],  # the last token of each request
        lambda: normal(3, 3 * K)[:, K : 2 * K],
    ],
)
def test_any_evenly_spaced_rows_give_torchs_shape_and_strides(make):
    x, weight = make(), normal(N, 2 * K)[:, K:]
    stock = F.linear(x, weight)
    with substituting() as tally:
        result = F.linear(x, weight)
    assert counts(tally) == (1, 0, {})
    assert (result.shape, result.is_contiguous()) == (stock.shape, stock.is_contiguous())
    assert_product(result, x, weight)


DECLINED = [
    ("the dtype is neither bfloat16 nor float16", lambda x, w: (x.float(), w.float())),
    ("B has an unexpected dtype", lambda x, w: (x, w.half())),
    ("the shapes do not make a product", lambda x, w: (x, w[0])),
    ("the shapes do not make a product", lambda x, w: (x, w[:, 8:])),
    ("an argument is empty", lambda x, w: (x[:0], w)),
    ("bias has an unexpected shape", lambda x, w: (x, w, w[0, :1])),
    ("the last dimension of B is not contiguous", lambda x, w: (x, w.T.contiguous().T)),
    ("the rows of A are oddly spaced", lambda x, w: (x[:1].expand(3, K), w)),
    ("a tensor is not aligned to 16 bytes", lambda x, w: (x[:, :8].repeat(1, 9)[:, 1:65], w)),
    (
        "the rows of the input are not evenly spaced",
        lambda x, w: (x.view(2, 2, K).transpose(0, 1), w),
    ),
    # Whole numbers, since a GPU's sparse product adds in any order.
    ("an argument is sparse", lambda x, w: (x.float().round(), w.float().round().to_sparse_csr())),
]


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize(("reason", "change"), DECLINED)
def test_any_other_call_gets_torchs_own_result_or_error(mode, reason, change):
    with mode():
        assert_declined(lambda: F.linear(*change(normal(4, K), normal(N, K))), reason)


@pytest.mark.filterwarnings("ignore:.*prototype")
@pytest.mark.parametrize("mode", MODES)
def test_nested_tensors_reach_their_own_kernel(mode):
    x, weight = normal(4, K), normal(N, K)
    nested = torch.nested.nested_tensor([x, x[:1]])
    with mode(), substituting():
        parts = F.linear(nested, weight).unbind()
    assert_product(torch.cat(parts), torch.cat([x, x[:1]]), weight)


def test_meta_tensors_reach_no_kernel():
    with torch.inference_mode(), substituting() as tally:
        result = F.linear(normal(4, K).to("meta"), normal(N, K).to("meta"))
    assert (result.is_meta, result.shape, tally.hits) == (True, (4, N), 0)


@pytest.mark.parametrize(("dtype", "autocast"), [(torch.bfloat16, False), (torch.float32, True)])
def test_gradients_are_torchs_own(dtype, autocast):
    def train():
        module, x = layer(dtype), normal(3, K, dtype=dtype).requires_grad_(not autocast)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            result = module(x)
        result.float().square().sum().backward()
        return result, x.grad, module.weight.grad, module.bias.grad

    assert_declined(train, "gradients are needed")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_forward_gradients_are_torchs_own():
    def push():
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(normal(3, K), normal(3, K))
            return forward_ad.unpack_dual(F.linear(dual, normal(N, K))).tangent + 0

    assert_declined(push, "gradients are needed")


def test_function_transforms_are_torchs_own():
    x, weight = normal(2, 3, K), normal(N, K)
    gradients = torch.vmap(torch.func.grad(lambda rows: F.linear(rows, weight).square().sum()))
    expected = gradients(x)
    with substituting() as tally:
        assert gradients(x).equal(expected)
    assert tally.hits == 0


def test_autocast_chooses_the_dtype_first():
    module, x = layer(torch.float32), normal(3, K, dtype=torch.float32)
    with torch.no_grad(), torch.autocast(DEVICE, torch.float16), substituting() as tally:
        results = [module(x), F.linear(x.bfloat16(), module.weight.bfloat16())]
    assert counts(tally) == (2, 0, {})
    assert_product(results[0], x.half(), module.weight.half(), module.bias.half())
    assert_product(results[1], x.bfloat16().half(), module.weight.bfloat16().half())


def compiled_operations(function, x, **options):
    """Of each graph that a back end such as Inductor is handed."""
    from torch._dynamo.backends.common import aot_autograd

    graphs = []

    def note(graph, _):
        graphs.append([str(node.target) for node in graph.graph.nodes if "call" in node.op])
        return graph.forward

    torch.compiler.reset()
    with warnings.catch_warnings(record=True):
        result = torch.compile(function, backend=aot_autograd(fw_compiler=note), **options)(x)
    return graphs, result


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_torch_compile_builds_the_same_graph(mode):
    module, x = layer(), normal(3, K)
    with mode():
        graphs, expected = compiled_operations(module, x, fullgraph=True, dynamic=True)
        with substituting() as tally:
            ours, result = compiled_operations(module, x, fullgraph=True, dynamic=True)
    assert ours == graphs
    assert "aten.addmm.default" in graphs[0]
    assert result.equal(expected)
    assert (tally.hits, tally.misses) == (0, 0)


def test_frames_that_torch_compile_leaves_to_python_add_no_graph():
    weight = normal(N, K)

    @torch.compiler.disable(recursive=False)
    def uncompiled(x):
        return F.linear(x, weight)

    def model(x):
        return uncompiled(x * 2)

    x = normal(3, K)
    graphs, _ = compiled_operations(model, x)
    with substituting() as tally:
        ours, result = compiled_operations(model, x)
    assert (ours, tally.hits) == (graphs, 1)
    assert_product(result, x * 2, weight)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_module_can_be_scripted_and_traced():
    module, x = layer(), normal(3, K)
    with torch.no_grad(), substituting():
        for converted in (torch.jit.script(module), torch.jit.trace(module, x)):
            assert "aten::linear" in str(converted.graph)
            assert_product(converted(x), x, module.weight, module.bias)


def test_a_subclass_still_recognises_the_function():
    table = {F.linear: "from a table made earlier"}

    class Quantised(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func is F.linear and table[func]

    weight = normal(N, K).as_subclass(Quantised)
    with substituting() as tally:
        assert F.linear(normal(3, K), weight) == "from a table made earlier"
    assert counts(tally) == (0, 0, {})


def test_a_subclass_that_passes_the_call_on_gets_torchs_own_result():
    class Tagged(torch.Tensor):
        pass

    def call():
        result = F.linear(normal(3, K), normal(N, K).as_subclass(Tagged))
        assert type(result) is Tagged
        return result.as_subclass(torch.Tensor)

    assert_declined(call, NOT_PLAIN)


def test_a_dispatch_mode_sees_the_product_even_after_a_hit():
    x, weight = normal(3, K), normal(N, K)
    with substituting() as tally:
        F.linear(x, weight)
        with FlopCounterMode(display=False) as counter:
            F.linear(x, weight)
        F.linear(x, weight)
    assert counter.get_total_flops() == 2 * 3 * N * K
    assert counts(tally) == (2, 0, {"a dispatch mode is watching": 1})


def test_a_solution_may_call_linear_itself():
    source = "import torch\ndef run(A, B):\n    return 2 * torch.nn.functional.linear(A, B)\n"
    x, weight = normal(2, 3, K), normal(N, K)
    expected = 2 * F.linear(x, weight)
    with substituting(from_source(source, f"gemm_n{N}_k{K}")) as tally:
        assert F.linear(x, weight).equal(expected)
    assert counts(tally) == (1, 0, {"called from inside a solution": 1})
