"""Trace, measure and speed up a small Llama decode loop.

Works in a scratch dataset, and prints what was traced, what won, what was refused and why, and
tokens/s before and after. Without a GPU it uses the CPU back end.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--size",
        choices=["tiny", "1b", "8b"],
        help="the model's shape (default: 1b on a GPU, else tiny)",
    )


def main(options: argparse.Namespace) -> int:
    from fib_apply.demo.tour import tour

    return tour(options.size)
