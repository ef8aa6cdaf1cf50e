"""The servers' own plugin loaders, each in a fresh process. `.ci/servers` installs them."""

import os

import pytest

from tests.conftest import STAND_INS
from tests.servers.conftest import needs

WORKER = """
    import pkgutil, sys
    loader, function, stand_ins = sys.argv[1:]
    sys.path.append(stand_ins)
    pkgutil.resolve_name(loader)()
    assert function.partition(":")[0] not in sys.modules
    function = pkgutil.resolve_name(function)
    board = sys.modules.get("fib_apply.dispatch.active")
    patched = bool(board) and any(function is site.wrapper for site in board.sites)
    print("fib_apply" in sys.modules, patched, bool(board and board.choosers))
    """
SERVERS = {
    "vllm": (
        "vllm.plugins:load_general_plugins",
        "vllm.v1.attention.ops.triton_unified_attention:unified_attention",
    ),
    "sglang": ("sglang.srt.plugins:load_plugins", "aiter:paged_attention_ragged"),
}


@pytest.mark.parametrize("server", [pytest.param(name, marks=needs(name)) for name in SERVERS])
@pytest.mark.parametrize(
    ("toggle", "listed", "loaded"),
    [
        (True, None, True),
        (True, "other,fib_apply", True),
        (True, "other", False),
        (False, None, False),
    ],
)
def test_it_takes_a_toggle_and_a_place_in_any_list(
    python, installed, monkeypatch, server, toggle, listed, loaded
):
    variable = f"{server.upper()}_PLUGINS"
    monkeypatch.delenv(variable, raising=False)
    variables = {"FIB_ENABLE_APPLY": 1} if toggle else {}
    variables |= {variable: listed} if listed else {}
    path = os.pathsep.join(filter(None, [str(installed), os.getenv("PYTHONPATH")]))
    result = python(WORKER, *SERVERS[server], STAND_INS, PYTHONPATH=path, **variables)
    assert result.stdout.splitlines()[-1].split() == [str(loaded)] * 3, result.stderr
