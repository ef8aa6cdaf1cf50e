import pytest

LATE = """
import flashinfer, torch, triton, triton.language as tl
from fib_apply import cpu_backend

@triton.jit
def spread(x):
    values = tl.load(x + tl.arange(0, 4))
    tl.store(x, tl.max(values, 0) - values.min(0) + tl.sum(values + tl.zeros([4], tl.float32)))

def public():
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper
    return flashinfer.norm.rmsnorm, dict(vars(wrapper)), torch.empty, torch.cuda.device

before = public()
assert not cpu_backend.installed()
cpu_backend.install()
getter = flashinfer.norm.get_norm_module
cpu_backend.install()
assert flashinfer.norm.get_norm_module is getter
assert public() == before
print(flashinfer.rmsnorm(torch.full([1, 8], 4.0).half(), torch.ones(8).half()).sum().item())
x = torch.tensor([1.0, 2.0, 3.0, 4.0])
spread[(1,)](x)
print(x[0].item())
"""

EARLY = """
import sys
from fib_apply import cpu_backend

cpu_backend.install()
print(cpu_backend.installed(), sys.modules.keys() & {"torch", "triton", "flashinfer"})
"""


@pytest.fixture
def run(python, tmp_path):
    def run(program):  # from a file, since Triton reads a kernel's source
        (tmp_path / "program.py").write_text(program)
        return python("-u", tmp_path / "program.py", TRITON_INTERPRET=0)

    return run


def test_an_early_install_imports_nothing_heavy(run):
    assert run(EARLY).stdout == "True set()\n"


@pytest.mark.slow
def test_a_late_install_leaves_public_functions_alone_and_interprets_earlier_kernels(run):
    assert run(LATE).stdout == "8.0\n13.0\n"


def test_a_package_that_does_not_fit_still_imports(run, tmp_path):
    (tmp_path / "triton.py").touch()
    (tmp_path / "torch.py").touch()
    (line,) = run(EARLY + "import triton").stderr.splitlines()
    assert "does not fit this triton" in line
