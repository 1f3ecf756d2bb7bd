"""The `titanlite` command. It parses arguments and calls one function for each command.

Imports are inside the commands, so that `--help` and a typo answer without loading PyTorch.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from titanlite import __version__
from titanlite.config.load import load_config
from titanlite.config.render import help_text, to_toml
from titanlite.errors import UserError
from titanlite.output import configure_logging, report_error

Command = Callable[[argparse.Namespace], int | None]


def _train(args: argparse.Namespace) -> None:
    config = load_config(None, args.overrides)
    from titanlite.tools.launch import launch

    launch(config)


def _config(args: argparse.Namespace) -> None:
    from titanlite.models import resolve

    config = load_config(None, args.overrides)
    resolve(config.model)
    print(to_toml(config), end="")


def _compare(args: argparse.Namespace) -> int:
    from titanlite.tools.compare import compare

    return compare(args.run_a, args.run_b, args.rtol, args.plot)


def _prepare(args: argparse.Namespace) -> None:
    from titanlite.data.readers import TextOptions
    from titanlite.tools.prepare import prepare_command

    options = TextOptions(args.text_field, args.skip_bad_lines)
    prepare_command(
        args.inputs, args.out, args.tokenizer, options, args.workers, args.part, args.shard_tokens
    )


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} should be a positive whole number")
    return int(text)


def _add_text_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders or globs")
    command.add_argument("--text-field", default="text", help="the field or column with the text")
    command.add_argument("--skip-bad-lines", action="store_true", help="count them and go on")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="titanlite", description="Pretrain dense and mixture-of-experts language models."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(
        name: str, run: Command, summary: str, takes_config: bool = False
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=run, takes_config=takes_config)
        if takes_config:
            command.usage = "%(prog)s [CONFIG] [options] [--section.key=value ...]"
            command.formatter_class = argparse.RawDescriptionHelpFormatter
            command.epilog = (
                f"With no CONFIG, a small built-in job.\n\nkeys (and defaults):\n{help_text()}"
            )
        return command

    add("train", _train, "Train as one process: alone, or under torchrun or srun.", True)
    add("config", _config, "Print the resolved config as TOML.", True)

    compare = add(
        "compare",
        _compare,
        "Compare two runs. Exits 0 if same, 1 if different, 2 if not comparable.",
    )
    compare.add_argument("run_a", type=Path, metavar="RUN_A", help="a run folder")
    compare.add_argument("run_b", type=Path, metavar="RUN_B", help="another")
    compare.add_argument(
        "--rtol", type=float, help="allow this relative gap (default: bit for bit)"
    )
    compare.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw both losses and their difference"
    )

    prepare = add("prepare", _prepare, "Turn text into token shards.")
    _add_text_arguments(prepare)
    prepare.add_argument("--out", type=Path, required=True, metavar="DIR", help="an empty folder")
    prepare.add_argument(
        "--tokenizer",
        default="bytes",
        metavar="PATH",
        help="as model.hf_assets_path (default: bytes)",
    )
    prepare.add_argument("--workers", type=_positive, help="tokenizer threads (default: all cores)")
    prepare.add_argument("--part", metavar="I/N", help="prepare only part I of N, counted from 0")
    prepare.add_argument("--shard-tokens", type=_positive, help="tokens a shard (default: 2^27)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    if rest and not args.takes_config:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.overrides = rest
    try:
        configure_logging(info_to_stdout=args.run is _train)
        return args.run(args) or 0
    except UserError as error:
        return report_error(error)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
