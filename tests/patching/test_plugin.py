"""The entry points of a built wheel, loaded as vLLM and SGLang load them."""

import pytest

SERVER = """
    import sys
    from importlib.metadata import entry_points
    sys.modules.update(dict.fromkeys(sys.argv[2:]))
    for _ in range(2):
        entry_points(group=sys.argv[1])["fib_apply"].load()()
    board = sys.modules.get("fib_apply.dispatch.active")
    print(board and (len(board.choosers), len(board.recorders)))
    """
VLLM, SGLANG = "vllm.general_plugins", "sglang.srt.plugins"


@pytest.mark.parametrize("group", [VLLM, SGLANG])
@pytest.mark.parametrize(
    ("toggles", "state"),
    [
        ({}, "None"),
        ({"FIB_ENABLE_APPLY": "0", "FIB_ENABLE_TRACING": " Off"}, "None"),
        ({"FIB_ENABLE_APPLY": "1"}, "(1, 0)"),
        ({"FIB_ENABLE_TRACING": "TRUE"}, "(0, 1)"),
    ],
)
def test_only_a_toggle_loads_the_package(python, installed, group, toggles, state):
    assert python(SERVER, group, PYTHONPATH=installed, **toggles).stdout.strip() == state


def test_a_broken_installation_does_not_stop_the_server(python, installed):
    result = python(SERVER, VLLM, "wrapt", PYTHONPATH=installed, FIB_ENABLE_APPLY=1)
    assert "could not start" in result.stderr and "wrapt" in result.stderr
