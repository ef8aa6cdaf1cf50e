"""Turn a kernel's source files into a solution.

The language, the entry point and the calling style are read from the files, which are not run.
Of a folder, only the entry file and the sources that it uses are taken.
"""

import argparse
import getpass
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from fib_apply.cli import _datasets
from fib_apply.errors import UserError

if TYPE_CHECKING:
    from fib_apply.data import Definition, Solution
    from fib_apply.data.packing import Offer

EXAMPLE = "fib-apply add kernel.py --definition rmsnorm_h4096"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", metavar="FILE", nargs="+", type=Path, help="a source file, or a folder of them")
    add("--definition", metavar="NAME", required=True, help="what the kernel computes")
    _datasets.add_local(parser)
    add("--name", help="unique in the dataset (default: the definition's, then the entry file's)")
    add("--author", help="default: your user name")
    add("--description", metavar="TEXT", help="shown in reports")
    add("--license", "--licence", metavar="NAME", type=_text, help="such as Apache-2.0")
    add("--target-hardware", metavar="GPU", nargs="+", type=_text, help="such as H100 (any)")
    add("--entry-point", metavar="FILE::FUNCTION", help="default: `run`, or the only function")
    languages = ("python", "triton", "tilelang", "mojo", "cpp", "cuda", "hip")
    add("--language", type=str.lower, choices=languages, help="default: read from the files")
    add("--binding", type=str.lower, choices=("torch", "tvm-ffi"), help="of C++, CUDA or HIP")
    add("--dependencies", metavar="NAME", nargs="+", default=[], help="such as cublas")
    add("--in-place", action="store_true", help="it adds to the residual itself, without copies")
    add("--replace", action="store_true", help="replace another solution of that name")


def main(options: argparse.Namespace) -> int:
    from fib_apply.data import TraceSet
    from fib_apply.data.packing import Offer
    from fib_apply.data.reader import describe
    from fib_apply.evidence.records import is_shipped

    if is_shipped(options.name or ""):
        raise UserError("names that start with `fib_apply.` are those of the shipped kernels")
    root = _datasets.folder(options.local)
    definition = _datasets.find_definition(root, options.definition)
    if options.in_place and not (
        definition.op_type == "rmsnorm" and "residual" in definition.inputs
    ):
        raise UserError(f"--in-place is for add-and-norm, which {definition.name} is not")
    try:
        offer = Offer(options.files)
        solution = _pack(options, offer, definition)
        _refuse_restating(options, root, solution)
        root.mkdir(parents=True, exist_ok=True)
        dataset = TraceSet(root)
        dataset.add_definition(definition)
        dataset.add_solution(solution, replace=options.replace)
    except ValueError as error:
        advice = "give --name or --replace"
        raise UserError(describe(error).replace("rename or replace it", advice)) from None
    spec = solution.spec
    binding = f" with {spec.binding}" if spec.binding else ""
    style = "fills its outputs" if spec.destination_passing_style else "returns its outputs"
    print(f"Added {solution.name}: {spec.language}{binding}, {spec.entry_point}, which {style}.")
    print("Files:", ", ".join(source.path for source in solution.sources))
    if left_out := offer.left_out(solution.sources):
        print(left_out, "To add one, name it after its folder.")
    names = ["--definitions", definition.name, "--solutions", solution.name]
    print("Measure it:", shlex.join(["fib-apply", "run", "--local", str(root), *names]))
    return 0


def _pack(options: argparse.Namespace, offer: "Offer", definition: "Definition") -> "Solution":
    from fib_apply.data import BuildSpec, Solution, SupportedLanguages, packing

    entry_point = offer.entry_point(options.entry_point, options.language)
    sources, file = offer.sources(entry_point), entry_point.partition("::")[0]
    language = SupportedLanguages(options.language or packing.language_of(sources, entry_point))
    solution = Solution(
        name=options.name or f"{definition.name}_{Path(file).stem}",
        definition=definition.name,
        author=options.author or _user_name(),
        description=options.description,
        spec=BuildSpec(
            language=language,
            target_hardware=options.target_hardware or ["any"],
            entry_point=entry_point,
            dependencies=options.dependencies,
            binding=options.binding,
            fib_apply_in_place=options.in_place,
        ),
        sources=sources,
        **({"license": options.license} if options.license else {}),
    )
    # Stated truly, since flashinfer-bench believes both.
    solution.spec.destination_passing_style = packing.takes_outputs(solution, definition)
    solution.spec.binding = solution.get_binding() if language.compiled else None
    return solution


def _refuse_restating(options: argparse.Namespace, root: Path, solution: "Solution") -> None:
    """Adding the same code again writes nothing, so what the flags say of it would be lost."""
    from fib_apply.data import read_solutions

    flags = ("author", "description", "license", "target_hardware")
    given = {flag: value for flag in flags if (value := getattr(options, flag))}
    for stored in read_solutions(root) if given and not options.replace else ():
        for flag, value in given.items() if stored == solution else ():
            if value != {**dict(stored), **dict(stored.spec)}.get(flag):
                option = flag.replace("_", "-")
                raise ValueError(f"{stored.name} is there with another --{option}: give --replace")


def _text(given: str) -> str:
    if not given.strip():
        raise argparse.ArgumentTypeError("it is empty")
    return given.strip()


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have none
        return "unknown"
