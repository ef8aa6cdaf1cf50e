"""What the emulator cannot see: every wave waits for its stores before its program is counted."""

import re

import pytest

from fib_apply.kernels.aot import trials

EVENT = re.compile(
    r"^\s+(?:(?P<store>(?:global|buffer)_store)|(?P<wait>s_waitcnt.*vmcnt\(0\))"
    r"|(?P<barrier>s_barrier)|(?P<release>buffer_wbl2))",
    re.M,
)
# The kernels that let the last program finish the work, and a configuration in which they do.
COUNTING = {"gqa_decode": {"launches": 1}, "mla": {"launches": 1}, "gemm": {"launches": 1}}
COUNTING |= {"token_draw": {}, "row_filter": {}, "scaled_gemm": {}}


def before_each_release(assembly):
    """The waits and barriers since the last store, in the order of the text."""
    events = " ".join(each.lastgroup for each in EVENT.finditer(assembly))
    return [each.rpartition("store")[2] for each in events.split("release")[:-1]]


def counting_binary(device, stem):
    for trial in trials.trials(device.arch, everything=True):
        if trial.kernel.stem == stem and COUNTING[stem].items() <= trial.config.items():
            for launch in trial.launches(device.gpu, trial.inputs())[0]:
                if before_each_release((binary := device.build(launch)).assembly):
                    return binary
    pytest.fail("no binary counts its programs")


def tiered(stem):
    return pytest.param(stem, marks=pytest.mark.slow if stem == "gemm" else pytest.mark.exhaustive)


@pytest.mark.parametrize("stem", [*map(tiered, COUNTING)])
def test_stores_are_awaited_before_the_barrier(device, stem):
    for events in before_each_release(counting_binary(device, stem).assembly):
        assert re.search("wait.*barrier", events), events
