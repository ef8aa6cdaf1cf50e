"""Say what serves each definition, with its gain, and why the other calls run unchanged.

It asks the code that apply asks, under the same FIB_ variables. Nothing in a dataset is executed.
"""

import argparse

from fib_apply import settings
from fib_apply.cli import _datasets
from fib_apply.errors import UserError
from fib_apply.log import printable

EXAMPLE = "fib-apply explain rmsnorm_h4096"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("definition", metavar="DEFINITION", nargs="?", help="list its sizes and candidates")
    add("--details", action="store_true", help="list the sizes and candidates of every definition")
    _datasets.add_local(parser)
    _datasets.add_gpu(parser)
    add(
        "--capacity",
        metavar="TOKENS",
        type=int,
        help="the tokens that a graph's page table can hold (default: any number)",
    )


def main(options: argparse.Namespace) -> int:
    if options.capacity is not None and options.capacity < 1:
        raise UserError("--capacity must be positive.")
    root = _datasets.existing_root(options.local) if options.local else settings.dataset_path()
    from fib_apply.ops.sizes import MOST_TOKENS, power_above
    from fib_apply.report import explanation_text
    from fib_apply.report.explanation import Explainer
    from fib_apply.report.survey import Survey

    survey = Survey(root)
    names = sorted({*survey.by_definition, *survey.dataset.workloads})
    if options.definition:
        if options.definition not in names:
            _datasets.find_definition(root, options.definition)
        names = [options.definition]
    explainer = Explainer(survey, power_above(options.capacity or MOST_TOKENS), options.gpu)
    if options.definition or options.details:
        lines = explanation_text.details(explainer, names)
    else:
        lines = explanation_text.summary(explainer)
    for line in lines:
        print(printable(line))
    return 0
