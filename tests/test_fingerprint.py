"""An edit voids a kernel's evidence if it can reach the binary or the launch, and only then."""

import shutil

import orjson
import pytest

from fib_apply import fingerprint, settings
from fib_apply.data import Definition, TraceSet
from fib_apply.evidence.currency import CURRENT, Classifier, Machine
from fib_apply.evidence.definitions import stated_op
from fib_apply.evidence.migration import fingerprint_of
from fib_apply.kernels.launch.catalog import FINGERPRINTS, kernels
from fib_apply.ops.rmsnorm import RMSNorm
from tests import shipping

SPLITTING = {"gqa_decode", "single_decode", "prefill", "mla"}
WATCHED = {*SPLITTING, "rmsnorm"}
# The SHA-256 of the norm's file, by which the first release knew it.
NORM_TEXT = "5ef0f28e67ed5c79d3373a528ad636e8c2a4ea369d4c45af1039671af190df9a"


@pytest.fixture
def package(tmp_path):
    for name in ("kernels", "ops"):
        shutil.copytree(fingerprint.FOLDER / name, tmp_path / name)
    for path in fingerprint.FOLDER.glob("*.py"):
        shutil.copy(path, tmp_path)
    return tmp_path


def edit(package, name, old, new):
    (path,) = package.glob(name)
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def voided(package):
    watched = (kernel for kernel in kernels().values() if kernel.stem in WATCHED)
    return {x.stem for x in watched if x.work_out_fingerprint(package).digest != x.digest}


def test_words_layout_and_code_that_no_launch_uses_void_nothing(package):
    splits = "kernels/**/attention_splits.py"
    edit(package, splits, "@triton.jit\n", "# A comment.\n\n\n@triton.jit\n")
    edit(package, splits, "Divides a paged batch", "Shares out a batch")
    edit(package, "kernels/**/gqa_decode.py", "the batch is too large", "too many requests")
    edit(package, "kernels/**/rmsnorm.py", "op: RMSNorm", "op: 'RMSNorm | None'")
    edit(package, "kernels/**/rmsnorm.py", "_rmsnorm", "_normalise")
    edit(package, "ops/gqa_decode.py", "LARGEST_SCORE = 64", "LARGEST_SCORE = 65")
    edit(package, "ops/base.py", "class Op(ABC):\n", "class Op(ABC):\n    unused = 1\n")
    assert voided(package) == set()


def test_moving_a_function_and_a_constant_voids_nothing(package):
    sizes = "ops/prefill_sizes.py"
    before, name, function = (package / sizes).read_text().partition("def worth_splitting(")
    (package / sizes).write_text(before.replace("FINER = 2", "from fib_apply.moved import FINER"))
    (package / "moved.py").write_text(
        "import operator\nfrom fib_apply.ops.prefill_sizes import LEAST_KEYS, TILE_ROWS\n"
        f"FINER = 2\n{name}{function}"
    )
    edit(package, "ops/prefill.py", "prefill_sizes.worth_splitting", "moved.worth_splitting")
    edit(package, "ops/prefill.py", "import torch\n", "import torch\nfrom fib_apply import moved\n")
    assert voided(package) == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("ops/prefill_sizes.py", "LEAST_KEYS = 256", "LEAST_KEYS = 128", {"prefill"}),
        ("ops/prefill_sizes.py", "FINER = 2", "FINER = 4", {"prefill"}),
        ("ops/prefill_sizes.py", "TILE_ROWS = 128", "TILE_ROWS = 64", {"prefill"}),
        ("ops/prefill_sizes.py", "    rows: int ", "    more: int\n    rows: int ", {"prefill"}),
        ("kernels/**/hopper/prefill.py", "program_id(0)", "program_id(1)", {"prefill"}),
        ("kernels/**/attention_splits.py", "tl.", "tl.math.", SPLITTING),
        ("kernels/**/launcher.py", '"enable_fp_fusion": True', '"enable_fp_fusion": 0', WATCHED),
        ("kernels/**/launcher.py", '"maxnreg"', '"num_ctas"', WATCHED),
        ("kernels/**/rmsnorm.py", ": tl.constexpr,", ",", {"rmsnorm"}),
        (
            "kernels/**/rmsnorm.py",
            "do_not_specialize",
            "do_not_specialize_on_alignment",
            {"rmsnorm"},
        ),
        ("kernels/**/rmsnorm.py", "import triton.language as", "import other as", {"rmsnorm"}),
    ],
)
def test_what_reaches_a_binary_or_a_launch_voids_its_kernels(package, name, old, new, expected):
    edit(package, name, old, new)
    assert voided(package) == expected


@pytest.mark.parametrize(
    "source",
    [
        "TABLE = {{}}\nTABLE['a'] = {}\ndef run(): return TABLE",
        "SIZE = 1\nSIZE += {}\ndef run(): return SIZE",
        "if True:\n    SIZE = {}\ndef run(): return SIZE",
        "SIZE = {}\ndef run(): return [SIZE for SIZE in ()], SIZE",
        "SIZE = {}\ndef run(SIZE=SIZE): return SIZE",
        "SIZE = {}\nclass Tile:\n    def rows(self): return SIZE\ndef run(): return Tile().rows()",
        "class Tile:\n    A = {}\n    B = A\ndef run(): return Tile.B",
    ],
)
def test_a_value_counts_however_it_arrives(tmp_path, source):
    for value in (1, 2):
        (tmp_path / f"m{value}.py").write_text(source.format(value))
    assert len({fingerprint.of([f"fib_apply.m{n}.run"], (), tmp_path).digest for n in (1, 2)}) == 2


def test_the_stored_fingerprints_are_current():
    """Otherwise each process works them out. `python -m tests.shipping` stores them."""
    assert orjson.loads(FINGERPRINTS.read_bytes()) == shipping.fingerprints()


def test_a_record_of_the_first_release_is_current_while_its_kernel_is_unchanged():
    shipped = TraceSet.from_path(settings.SHIPPED_DATASET)
    evaluation = (trace := shipped.traces["rmsnorm_h4096"][0]).evaluation
    classifier = Classifier(shipped, Machine("sm90-132cu-80gib", evaluation.environment.libs))
    for digest, state in [(NORM_TEXT, CURRENT), ("0" * 64, "stale: the solution has changed")]:
        old = evaluation.model_copy(update={"fib_apply": evaluation.fib_apply | {"digest": digest}})
        assert classifier.classify(trace.model_copy(update={"evaluation": old}))[0] == state


def test_an_old_record_is_not_carried_to_a_gpu_whose_binary_has_changed():
    decode_text, digests = "1edcec375c00af46" * 4, {x.stem: x.digest for x in kernels().values()}
    assert fingerprint_of(decode_text, "sm90-132cu-80gib") == digests["gqa_decode"]
    assert fingerprint_of(decode_text, "gfx942-304cu-192gib") == decode_text
    assert fingerprint_of(NORM_TEXT, "gfx942-304cu-192gib") == digests["rmsnorm"]


@pytest.mark.parametrize(
    ("old", "new", "bound"),
    [("def run(", "# A comment.\ndef run(", True), ("eps=1e-06", "eps=1e-05", False)],
)
def test_a_definition_is_its_ops_until_the_references_maths_changes(old, new, bound):
    fields = (op := RMSNorm("bfloat16", 128, 1e-6)).definition()
    assert old in fields["reference"]
    fields["reference"] = fields["reference"].replace(old, new)
    assert stated_op(Definition(**fields)) == (op if bound else None)
