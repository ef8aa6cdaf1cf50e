"""`fib-apply exec`, and the report of a program that made no adapted call."""

import os
import shlex
import signal
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import pytest
import torch
import wrapt

from tests.conftest import CHECKOUT
from tests.tracing.written import counts, workloads

PYTHON = sys.executable
EXEC = [PYTHON, "-m", "fib_apply", "exec"]
IS_LOADED = "import sys; print('fib_apply' in sys.modules)"
WATCH = "from fib_apply import usage; usage.watch()"
CALL = f"{WATCH}; usage.note_call(); usage.note_call()"
WATCHING_WORKER = f"multiprocessing.get_context('spawn').Process(target=exec, args=[{WATCH!r}])"
COMPLAINT = "without one adapted call"


@pytest.fixture
def environment(tmp_path):
    (tmp_path / "tmp").mkdir()
    path = os.pathsep.join(filter(None, [str(CHECKOUT), os.getenv("PYTHONPATH")]))
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("_FIB")}
    return inherited | {"PYTHONPATH": path, "TMPDIR": str(tmp_path / "tmp")}


@pytest.fixture
def run(tmp_path, environment):
    def run(*command, cwd=tmp_path, input="", **variables):
        return subprocess.run(
            command,
            cwd=cwd,
            env=environment | variables,
            input=input,
            capture_output=True,
            text=True,
            timeout=300,
        )

    return run


@pytest.fixture
def complaints(run, tmp_path):
    """Runs a command with a toggle on, and counts the reports."""

    def count(*command):
        result = run(*command, FIB_ENABLE_TRACING="1")
        lines = result.stderr.splitlines()
        assert result.returncode == 0, result.stderr
        assert all(COMPLAINT in line and "FIB_ENABLE_TRACING" in line for line in lines), lines
        assert not list((tmp_path / "tmp").iterdir())
        assert not (tmp_path / "dataset").exists()
        return len(lines)

    return count


@pytest.fixture
def bare_python(tmp_path):
    """A Python with no packages at all."""
    venv.create(tmp_path / "bare", symlinks=True)
    return tmp_path / "bare/bin/python"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def shell(*programs):
    """A script that runs Python programs in turn, and is not replaced by the last."""
    lines = [shlex.join([PYTHON, "-c", program]) for program in programs]
    return ["sh", "-c", "\n".join(["exec 3>&1 4>&1", *lines, "exit 0"])]


def test_reaches_spawned_workers_and_subprocesses(run, tmp_path):
    write(tmp_path / "app/worker.py", f"def work(): {IS_LOADED}")
    write(
        tmp_path / "app/__main__.py",
        f"""
        import multiprocessing, subprocess, sys
        from app.worker import work

        work()
        worker = multiprocessing.get_context("spawn").Process(target=work)
        worker.start()
        worker.join()
        subprocess.run([sys.executable, "-c", {IS_LOADED!r}])
        print("torch" in sys.modules, "fib_apply.cpu_backend" in sys.modules, flush=True)
        """,
    )
    result = run(*EXEC, "--", PYTHON, "-m", "app")
    assert (result.stdout.split(), result.stderr) == (["True"] * 3 + ["False"] * 2, "")


def test_keeps_arguments_streams_and_status(run):
    program = "import sys; print(input(), sys.argv[1:]); print('e', file=sys.stderr); sys.exit(7)"
    result = run(*EXEC, "--", PYTHON, "-c", program, "--cpu", "--", "a b", input="in")
    assert (result.stdout, result.stderr) == ("in ['--cpu', '--', 'a b']\n", "e\n")
    assert result.returncode == 7


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_signals_reach_the_command(environment, number):
    command = [*EXEC, "sh", "-c", "echo $$; read line"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(number)
        assert process.wait(30) == -number


@pytest.mark.parametrize(("command", "status"), [(["./absent"], 127), (["./tmp"], 126), ([], 1)])
def test_a_bad_command_gets_one_line(run, tmp_path, command, status):
    result = run(*EXEC, "--", *command, FIB_ENABLE_APPLY="1")
    (line,) = result.stderr.splitlines()
    assert line.startswith("fib-apply: ")
    assert result.returncode == status
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize("theirs", ["value = 5", "raise ValueError('theirs')"])
def test_an_existing_sitecustomize_behaves_as_without_exec(run, tmp_path, environment, theirs):
    folder = write(tmp_path / "site/sitecustomize.py", f"print('ran'); {theirs}").parent
    path = os.pathsep.join([str(folder), environment["PYTHONPATH"]])
    program = "import sys; print(sys.modules.get('sitecustomize'), sys.path)"
    plain = run(PYTHON, "-c", program, PYTHONPATH=path)
    result = run(*EXEC, "--", PYTHON, "-c", f"{program}; {IS_LOADED}", PYTHONPATH=path)
    # Each shows once more, from the start of `fib-apply` itself.
    assert result.stdout == f"ran\n{plain.stdout}True\n"
    assert result.stderr == plain.stderr * 2


def test_a_python_that_cannot_import_the_package_still_runs(run, tmp_path, bare_python):
    broken = write(tmp_path / "site/fib_apply.py", "import a_missing_dependency").parent
    script = f'PYTHONPATH="$PYTHONPATH:{broken}" "$0" -c "$1"'
    command = ["sh", "-c", script, bare_python, IS_LOADED]
    result = run(*EXEC, "--cpu", "--", *command, cwd=CHECKOUT, PYTHONPATH="")
    (line,) = result.stderr.splitlines()
    assert "could not start" in line and "a_missing_dependency" in line
    assert (result.stdout, result.returncode) == ("False\n", 0)


def test_works_from_an_uninstalled_checkout(run, tmp_path, bare_python):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/wrapt").symlink_to(Path(wrapt.__file__).parent)
    program = f"{IS_LOADED}; import importlib.util; print(importlib.util.find_spec('kernels'))"
    command = [bare_python, write(tmp_path / "app.py", program)]
    result = run(*EXEC, "--", *command, cwd=CHECKOUT, PYTHONPATH=str(tmp_path / "site"))
    assert (result.stdout, result.stderr) == ("True\nNone\n", "")


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (f"{WATCH}; usage.watch()", 1),
        (CALL, 0),
        (f"{WATCH}; usage.ignore()", 0),
        (f"{WATCH}; import os, sys; os.execv(sys.executable, ['python', '-c', {WATCH!r}])", 1),
        (f"{WATCH}; import os; os.wait() if os.fork() else (usage.note_call(), os._exit(0))", 0),
        (f"import multiprocessing; {WATCHING_WORKER}.start()", 0),
    ],
    ids=["idle", "calls", "ignored", "restarts_itself", "forked_child_calls", "unwatched_parent"],
)
def test_report_of_a_program(complaints, program, expected):
    assert complaints(PYTHON, "-c", program) == expected


@pytest.mark.parametrize("calls", [False, True])
def test_report_of_a_tree(complaints, tmp_path, calls):
    """Idle children of each kind end first; the last worker is left for the exit to wait for."""
    program = f"""
        import multiprocessing.util, os, subprocess, sys, time
        {WATCH}

        def work():
            time.sleep(0.2)
            if {calls}:
                usage.note_call()

        if __name__ == "__main__":
            if not os.fork():
                sys.exit()
            os.wait()
            subprocess.run([sys.executable, "-c", "{WATCH}; usage.ignore()"])
            multiprocessing.get_context("spawn").Process(target=work).start()
        """
    assert complaints(PYTHON, write(tmp_path / "app.py", program)) == (0 if calls else 1)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ([PYTHON, "-c", WATCH], 1),
        ([PYTHON, "-c", CALL], 0),
        (shell(WATCH, WATCH), 1),
        (shell(WATCH, CALL), 0),
        (shell(), 1),
    ],
    ids=["idle", "calls", "idle_script", "script_calls_last", "script_without_python"],
)
def test_report_under_exec(complaints, command, expected):
    assert complaints(*EXEC, "--", *command) == expected


def test_the_command_has_no_child_it_did_not_start(run):
    result = run(*EXEC, "--", PYTHON, "-c", "import os; os.wait()", FIB_ENABLE_APPLY="1")
    assert "ChildProcessError" in result.stderr


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the CPU back end is for other machines")
def test_cpu_reaches_a_spawned_worker_of_an_unedited_program(run, tmp_path):
    program = """
        import multiprocessing

        def work():
            import torch
            from flashinfer.norm import fused_add_rmsnorm

            x, residual = torch.ones(2, 3, 128, dtype=torch.bfloat16)
            fused_add_rmsnorm(x, residual, torch.full([128], 3, dtype=torch.bfloat16))
            print(x.unique().item(), residual.unique().item())

        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=work).start()
        """
    app = write(tmp_path / "app.py", program)
    result = run(*EXEC, "--cpu", "--", PYTHON, app, FIB_ENABLE_TRACING="1")
    assert result.stdout == "3.0 2.0\n", result.stderr
    assert "fib_apply:" not in result.stderr and "Traceback" not in result.stderr
    ((workload,),) = workloads(tmp_path / "dataset").values()
    assert workload["axes"] == {"batch_size": 3}
    assert counts(tmp_path / "dataset", "fused_add_rmsnorm_h128") == [{"calls": 1}]
