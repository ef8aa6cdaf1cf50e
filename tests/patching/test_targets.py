"""Every alias is replaced and restored, and other people's patches survive."""

import functools
import inspect
import pickle
import sys
import types

import pytest
import torch

import fib_apply
from tests.dispatch.counting import counted
from tests.tracing.calls import Decoder, norm_inputs, norms, on_the_cpu_back_end

pytestmark = on_the_cpu_back_end


def attributes(flashinfer):
    owners = [module for name, module in sys.modules.items() if name.startswith("flashinfer.")]
    owners += [flashinfer, flashinfer.BatchDecodeWithPagedKVCacheWrapper]
    return {(owner, name): value for owner in owners for name, value in vars(owner).items()}


def changed(before, after):
    return {place for place, value in before.items() if after[place] is not value}


def application(changes, **names):
    module = types.ModuleType("an_application")
    vars(module).update(names)
    changes.setitem(sys.modules, module.__name__, module)
    return module


def test_no_alias_is_missed_and_all_are_restored(flashinfer, stock):
    before = attributes(flashinfer)
    fib_apply.install()
    patched = changed(before, attributes(flashinfer))
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper
    modules = (flashinfer, flashinfer.norm)
    assert patched >= {(m, name) for m in modules for name in ("rmsnorm", "fused_add_rmsnorm")}
    assert patched >= {(wrapper, "run"), (wrapper, "run_return_lse")}
    originals = {id(before[place]) for place in patched}
    assert patched == {place for place, value in before.items() if id(value) in originals}
    assert flashinfer.rmsnorm is flashinfer.norm.rmsnorm

    fib_apply.uninstall()
    assert not changed(before, attributes(flashinfer))


def test_a_name_that_the_application_imported_earlier(flashinfer, stock):
    original = flashinfer.rmsnorm
    module = application(stock, normalise=original)
    fib_apply.install()
    with fib_apply.enable_apply(), counted() as calls:
        module.normalise(*norm_inputs())
    assert calls == {"misses": 1}
    fib_apply.uninstall()
    assert module.normalise is original


@pytest.mark.parametrize("plan", ["plan", "begin_forward"])
@pytest.mark.parametrize("run", ["run", "run_return_lse", "forward", "forward_return_lse"])
def test_each_way_into_decode_is_adapted_once(flashinfer, plan, run):
    decoder = Decoder()
    with fib_apply.enable_apply(), counted() as calls:
        decoder.plan(5, 9, through=plan)
        result = decoder.run(through=run)
    assert calls == {"misses": 1}
    assert isinstance(result, tuple) == run.endswith("lse")


def test_installing_or_uninstalling_twice_is_harmless(flashinfer, stock):
    original = flashinfer.rmsnorm
    fib_apply.uninstall()
    fib_apply.install()
    once = attributes(flashinfer)
    fib_apply.install()
    assert not changed(once, attributes(flashinfer))
    assert flashinfer.rmsnorm.__wrapped__ is original


def test_a_wrapper_that_is_held_past_uninstall_passes_calls_on(flashinfer, stock, dataset_path):
    fib_apply.install()
    held, inputs = flashinfer.rmsnorm, norm_inputs()
    with fib_apply.enable_apply(), fib_apply.enable_tracing(), counted() as calls:
        fib_apply.uninstall()
        assert held(*inputs).equal(flashinfer.rmsnorm(*inputs))
    assert not calls and not dataset_path.exists()


def test_counters_and_switches_outlive_a_reinstall(flashinfer, stock):
    fib_apply.install()
    with fib_apply.enable_apply(), counted("rmsnorm") as calls:
        for change in (fib_apply.uninstall, fib_apply.install, fib_apply.uninstall):
            norms(2)
            change()
    assert calls == {"misses": 2}


def test_uninstall_spares_a_later_patch(flashinfer, stock):
    original = flashinfer.rmsnorm
    stock.setattr(flashinfer.norm, "rmsnorm", original)  # to be put back at the end
    fib_apply.install()
    ours = flashinfer.norm.rmsnorm
    theirs = flashinfer.norm.rmsnorm = lambda *arguments: -ours(*arguments)
    fib_apply.uninstall()
    assert (flashinfer.norm.rmsnorm, flashinfer.rmsnorm) == (theirs, original)
    inputs = norm_inputs()
    assert theirs(*inputs).equal(-original(*inputs))


def test_an_earlier_patch_is_what_uninstall_restores(flashinfer, stock):
    original = flashinfer.rmsnorm
    theirs = functools.wraps(original)(lambda *arguments: -original(*arguments))
    stock.setattr(flashinfer.norm, "rmsnorm", theirs)
    fib_apply.install()
    inputs = norm_inputs()
    assert flashinfer.norm.rmsnorm(*inputs).equal(-original(*inputs))
    fib_apply.uninstall()
    assert flashinfer.norm.rmsnorm is theirs


def test_what_trace_apply_has_patched_is_left_alone(flashinfer, stock, caplog):
    theirs, other = flashinfer.norm.rmsnorm, flashinfer.norm.fused_add_rmsnorm
    stock.setattr(theirs, "_trace_apply", True, raising=False)
    fib_apply.install()
    assert flashinfer.rmsnorm is flashinfer.norm.rmsnorm is theirs
    assert flashinfer.norm.fused_add_rmsnorm is not other
    (message,) = caplog.messages
    assert "trace_apply" in message and "flashinfer.norm:rmsnorm" in message


def test_a_wrapper_looks_like_its_function(flashinfer, stock):
    original = flashinfer.rmsnorm
    stock.setattr(original, "fi_trace", object(), raising=False)
    fib_apply.install()
    wrapper = flashinfer.rmsnorm
    assert wrapper is not original
    for name in ("fi_trace", "__name__", "__qualname__", "__module__", "__doc__"):
        assert getattr(wrapper, name) == getattr(original, name)
    assert inspect.signature(wrapper) == inspect.signature(original)
    assert pickle.loads(pickle.dumps(wrapper)) is wrapper


def test_a_new_parameter_is_declined_only_when_it_is_used(flashinfer, stock, caplog):
    original = flashinfer.rmsnorm

    def rmsnorm(input, weight, bias=0.0, eps=1e-6, out=None):
        return original(input, weight, eps, out) + bias

    stock.setattr(flashinfer.norm, "rmsnorm", rmsnorm)
    fib_apply.install()
    inputs = norm_inputs()
    with fib_apply.enable_apply(), counted() as calls:
        flashinfer.norm.rmsnorm(*inputs, eps=1e-5)
        flashinfer.norm.rmsnorm(*inputs, 0.0, 1e-5)
        assert flashinfer.norm.rmsnorm(*inputs, 2.0).equal(original(*inputs) + 2)
    assert calls == {"misses": 2, "bias was given": 1}


def test_a_function_that_no_longer_fits_costs_only_itself(flashinfer, stock, caplog):
    def rmsnorm(x, gamma):
        return x * gamma

    stock.setattr(flashinfer.norm, "rmsnorm", rmsnorm)
    other = flashinfer.norm.fused_add_rmsnorm
    fib_apply.install()
    assert flashinfer.norm.rmsnorm is rmsnorm
    assert flashinfer.norm.fused_add_rmsnorm is not other
    (message,) = caplog.messages
    assert "flashinfer.norm:rmsnorm" in message and "'input'" in message


def test_run_is_not_patched_if_plan_cannot_be(flashinfer, stock, caplog):
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper
    stock.setattr(wrapper, "_plan_impl", lambda self, metadata: None, raising=False)
    run = wrapper.run
    fib_apply.install()
    assert wrapper.run is run
    assert len(caplog.messages) == 1


def test_a_function_that_the_release_lacks_is_no_complaint(flashinfer, stock, caplog):
    original = flashinfer.rmsnorm
    stock.delattr(flashinfer.norm, "fused_add_rmsnorm")
    fib_apply.install()
    assert flashinfer.rmsnorm is not original
    assert not caplog.messages


def test_lazy_and_odd_modules_are_not_disturbed(flashinfer, stock, caplog):
    class Lazy(types.ModuleType):
        def __getattribute__(self, name):
            raise AssertionError(f"{name} was read")

    original = flashinfer.rmsnorm
    # Comparing with this one by equality would raise.
    application(stock, weights=torch.ones(3))
    stock.setitem(sys.modules, "a_blocked_module", None)
    with pytest.MonkeyPatch.context() as briefly:
        briefly.setitem(sys.modules, "a_lazy_module", Lazy("a_lazy_module"))
        fib_apply.install()
    assert flashinfer.rmsnorm is not original
    assert not caplog.messages
