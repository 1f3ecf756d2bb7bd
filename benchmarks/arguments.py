"""Command-line options that several parts share."""

import argparse
from pathlib import Path

OVERRIDES = "Any --section.key=value changes the job, as it does for titanlite train."


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} should be a whole number above 0")
    return int(text)


def add_results_folder(parser: argparse.ArgumentParser) -> None:
    help = "the folder of results (default: %(default)s)"
    parser.add_argument("--out", type=Path, default=Path("outputs/bench"), help=help)
