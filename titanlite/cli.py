"""The `titanlite` command. It parses arguments and calls one function for each command.

Imports are inside the commands, so that `--help` and a typo answer without loading PyTorch.
"""

import argparse
import dataclasses
import errno
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn, get_args

from titanlite import __version__
from titanlite.config.load import load_config
from titanlite.config.render import help_text, to_toml
from titanlite.config.schema import InputFormat, Task, TokenDtype
from titanlite.errors import INTERRUPTED, UserError, refuse_address, refuse_unknown_home
from titanlite.hub import is_hub_name
from titanlite.output import (
    configure_logging,
    printable,
    printing_plain_text,
    report_error,
    say_once,
)
from titanlite.plan.cards import CARDS
from titanlite.plugins import import_plugins

CARD_FIGURES = {
    "memory_gib": "memory",
    "tflops": "bf16 rate",
    "node_gb_s": "GB/s within a node",
    "network_gb_s": "GB/s to other nodes",
    "gpus_per_node": "8 to a node",
}
BAD_PATH = (errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG)
"""Even asking whether a path exists can raise these."""
Command = Callable[[argparse.Namespace], int | None]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _train(args: argparse.Namespace) -> None:
    config = load_config(None, args.overrides)
    from titanlite.tools.train import launch

    launch(config)


def _config(args: argparse.Namespace) -> None:
    from titanlite.models import resolve

    config = load_config(None, args.overrides)
    resolve(config)
    print(to_toml(config), end="")


def _compare(args: argparse.Namespace) -> int:
    from titanlite.tools.compare import compare

    return compare(args.run_a, args.run_b, args.rtol, args.plot)


def _prepare(args: argparse.Namespace) -> None:
    from titanlite.data.formats import ReadOptions
    from titanlite.tools.prepare import prepare_command

    options = ReadOptions(args.text_field, args.skip_bad_lines, args.input_format)
    prepare_command(
        args.inputs, args.out, args.tokenizer, options, args.workers, args.part, args.shard_tokens
    )


def _export(args: argparse.Namespace) -> None:
    from titanlite.tools.export import export_command

    export_command(args.model, args.out, args.dtype, args.adapter, args.base, not args.no_mtp)


def _average(args: argparse.Namespace) -> None:
    from titanlite.tools.average import average_command

    average_command(args.models, args.out)


def _eval(args: argparse.Namespace) -> None:
    from titanlite.data.formats import ReadOptions
    from titanlite.tools.evaluate import evaluate

    fields = tuple(args.example_fields.split(",")) if args.example_fields else ()
    if len(fields) > 2:
        raise UserError("--example-fields takes one field, or two with a comma between them.")
    options = ReadOptions(
        args.text_field, args.skip_bad_lines, args.input_format, args.token_dtype, fields
    )
    tasks = _tasks(args)
    evaluate(
        args.model, args.inputs, options, args.seq_len, args.dtype, args.json, args.base, tasks
    )


def _tasks(args: argparse.Namespace) -> list[Task]:
    choices = args.choice_fields and args.choice_fields.split(",")
    prompt = args.prompt and args.prompt.replace("\\n", "\n")
    form = {"prompt": prompt, "choice_fields": choices or None, "answer_field": args.answer_field}
    if not (args.inputs or args.task) or "" in args.task:
        raise UserError("name an INPUT with text, or a --task.")
    if not args.task and (any(form.values()) or args.limit):
        raise UserError("--prompt, --choice-fields, --answer-field and --limit need a --task.")
    tasks = []
    for name in args.task:
        key = "dataset" if is_hub_name(name.partition(":")[0]) else "dataset_path"
        tasks.append(Task(name=name, limit=args.limit, **{key: name}, **form))
    return tasks


def _rows(args: argparse.Namespace) -> None:
    from titanlite.tools.rows import rows_command

    rows_command(args.folder, args.step, args.row, args.json, args.overrides)


def _replay(args: argparse.Namespace) -> int:
    from titanlite.tools.replay import replay_command

    return replay_command(args.folder, args.steps, args.out, args.rtol, args.overrides)


def _report(args: argparse.Namespace) -> None:
    from titanlite.report.command import report_command

    report_command(args.runs, args.baseline, args.json, args.html)


def _generate(args: argparse.Namespace) -> None:
    if not (0 <= args.temperature < float("inf") and 0 < args.top_p <= 1):
        raise UserError("--temperature should be 0 or more, and --top-p above 0 and at most 1.")
    from titanlite.tools.generate import Sampling, generate

    sampling = Sampling(args.temperature, args.top_k, args.top_p, args.seed)
    generate(
        args.model,
        args.prompt,
        args.max_new_tokens,
        sampling,
        args.dtype,
        args.compile,
        args.cuda_graphs,
        args.base,
    )


def _plan(args: argparse.Namespace) -> None:
    config = load_config(None, args.overrides)
    figures = {
        field: value for field in CARD_FIGURES if (value := getattr(args, field)) is not None
    }
    if not all(0 < figure < float("inf") for figure in figures.values()):
        raise UserError("the card's figures should be positive.")
    card = dataclasses.replace(CARDS[args.gpu], **figures)
    from titanlite.plan.command import plan_command

    plan_command(config, args.gpus, card, args.search, args.json)


def _doctor(args: argparse.Namespace) -> int:
    from titanlite.tools.doctor import doctor

    return doctor()


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} should be a positive whole number")
    return int(text)


def _steps(text: str) -> range:
    first, _, last = text.partition("-")
    steps = range(_positive(first), _positive(last or first) + 1)
    if not steps:
        raise argparse.ArgumentTypeError(f"{text} should have the lower step first")
    return steps


def _path(text: str) -> Path:
    refuse_address("an argument", text)
    return Path(text)


def _name_or_path(text: str) -> str:
    refuse_unknown_home("an argument", text)
    return text


def _add_text_arguments(command: argparse.ArgumentParser, inputs: str = "+") -> None:
    command.add_argument("inputs", nargs=inputs, metavar="INPUT", help="files, folders or globs")
    command.add_argument("--text-field", default="text", help="the field or column with the text")
    command.add_argument("--skip-bad-lines", action="store_true", help="count them and go on")
    command.add_argument(
        "--input-format", choices=get_args(InputFormat), help="default: by each file's content"
    )


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="titanlite", description="Pretrain dense and mixture-of-experts language models."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(
        name: str, run: Command, summary: str, takes_config: bool = False
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=run, takes_config=takes_config)
        command.add_argument(
            "--plugin",
            action="append",
            default=[],
            metavar="NAME",
            help="a module or .py file to import first; may be repeated",
        )
        if takes_config:
            command.usage = "%(prog)s [CONFIG] [options] [--section.key=value ...]"
            command.formatter_class = argparse.RawDescriptionHelpFormatter
            command.epilog = (
                f"With no CONFIG, a small built-in job.\n\nkeys (and defaults):\n{help_text()}"
            )
        return command

    add(
        "train",
        _train,
        "Train as one process: alone, or under torchrun or srun.",
        takes_config=True,
    )
    add("config", _config, "Print the resolved config as TOML.", takes_config=True)

    compare = add(
        "compare",
        _compare,
        "Compare two runs. Exits 0 if same, 1 if different, 2 if not comparable.",
    )
    compare.add_argument("run_a", type=_path, metavar="RUN_A", help="a run folder")
    compare.add_argument("run_b", type=_path, metavar="RUN_B", help="another")
    compare.add_argument(
        "--rtol", type=float, help="allow this relative gap (default: bit for bit)"
    )
    compare.add_argument(
        "--plot", type=_path, metavar="FILE", help="draw both losses and their difference"
    )

    report = add("report", _report, "Set many runs side by side, and list their spikes.")
    report.add_argument("runs", nargs="+", type=_path, metavar="RUN", help="or a folder of runs")
    report.add_argument("--baseline", type=_path, metavar="RUN", help="default: the first")
    report.add_argument("--json", action="store_true", help="print one JSON object")
    report.add_argument("--html", type=_path, metavar="FILE", help="also write a page with curves")

    rows = add("rows", _rows, "Show what a step trained on.")
    replay = add("replay", _replay, "Take some steps again. Exits 0 if it meets their losses.")
    for command in (rows, replay):
        command.add_argument("folder", type=_path, metavar="RUN", help="a run folder")
        command.set_defaults(takes_config=True)
        command.epilog = "Flags such as --training.dataset_path=PATH change the run's config."
    rows.add_argument("--step", type=_positive, required=True, metavar="N")
    rows.add_argument(
        "--row", type=int, action="append", default=[], help="only this; may be repeated"
    )
    rows.add_argument("--json", action="store_true", help="print a line of JSON for each row")
    replay.add_argument("--steps", type=_steps, required=True, metavar="FIRST[-LAST]")
    replay.add_argument("--out", type=_path, metavar="DIR", help="default: a temporary folder")
    replay.add_argument("--rtol", type=float, default=1e-3, help="the gap allowed (default: 0.001)")

    prepare = add("prepare", _prepare, "Turn text into token shards.")
    _add_text_arguments(prepare)
    prepare.add_argument("--out", type=_path, required=True, metavar="DIR", help="an empty folder")
    prepare.add_argument(
        "--tokenizer",
        type=_name_or_path,
        default="bytes",
        metavar="PATH",
        help="as model.hf_assets_path (default: bytes)",
    )
    prepare.add_argument("--workers", type=_positive, help="tokenizer threads (default: all cores)")
    prepare.add_argument("--part", metavar="I/N", help="prepare only part I of N, counted from 0")
    prepare.add_argument("--shard-tokens", type=_positive, help="tokens a shard (default: 2^27)")

    export = add("export", _export, "Write a model as a Hugging Face folder.")
    evaluate = add("eval", _eval, "Measure the loss on some text, or score multiple-choice tasks.")
    generate = add("generate", _generate, "Print the continuation of a prompt.")
    for command in (export, evaluate, generate):
        command.add_argument(
            "model",
            metavar="MODEL",
            help="a run folder, a checkpoint, a Hugging Face folder or a Hub name",
        )
        command.add_argument(
            "--base", type=_name_or_path, help="the weights under LoRA adapters, if they have moved"
        )
    for command in (evaluate, generate):
        command.add_argument(
            "--dtype",
            choices=("float32", "bfloat16"),
            help="default: bfloat16 on a GPU, else float32",
        )
    export.add_argument("out", type=_path, metavar="OUT_DIR", help="a new or empty folder")
    export.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="default: float32",
    )
    export.add_argument(
        "--adapter",
        action="store_true",
        help="of a LoRA run, write a PEFT adapter, not the merged model",
    )
    export.add_argument(
        "--no-mtp", action="store_true", help="leave out the layers of multi-token prediction"
    )
    _add_text_arguments(evaluate, inputs="*")
    evaluate.add_argument(
        "--task",
        action="append",
        default=[],
        type=_name_or_path,
        help="multiple-choice questions: files, or owner/name[:subset[:split]]; may be repeated",
    )
    evaluate.add_argument("--prompt", metavar="TEXT", help="as in 'Question: {question}\\nAnswer:'")
    evaluate.add_argument(
        "--choice-fields", metavar="A[,B...]", help="a list of choices, or one each"
    )
    evaluate.add_argument("--answer-field", metavar="FIELD", help="the one with the right answer")
    evaluate.add_argument("--limit", type=_positive, metavar="N", help="take a task's first N")
    evaluate.add_argument(
        "--token-dtype", choices=get_args(TokenDtype), help="of token files that do not record it"
    )
    evaluate.add_argument(
        "--example-fields",
        metavar="A[,B]",
        help="those with the messages, or a prompt and its answer",
    )
    evaluate.add_argument("--seq-len", type=_positive, help="default: as trained, or 2048")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    generate.add_argument("--prompt", required=True, metavar="TEXT")
    generate.add_argument(
        "--max-new-tokens", type=_positive, default=200, metavar="N", help="default: 200"
    )
    generate.add_argument(
        "--temperature", type=float, default=0.8, metavar="T", help="0 is greedy (default: 0.8)"
    )
    generate.add_argument(
        "--top-k", type=_positive, metavar="K", help="sample among the K likeliest tokens"
    )
    generate.add_argument(
        "--top-p", type=float, default=1.0, metavar="P", help="or among those that sum to P"
    )
    generate.add_argument("--seed", type=int, help="repeat a sample")
    generate.add_argument("--compile", action="store_true", help="compile the step for one token")
    generate.add_argument(
        "--cuda-graphs", action="store_true", help="and record it as a CUDA graph"
    )

    average = add("average", _average, "Write the mean of several checkpoints, as a MODEL.")
    average.add_argument("models", nargs="+", metavar="MODEL", help="as for export")
    average.add_argument(
        "--out", type=_path, required=True, metavar="DIR", help="a new or empty folder"
    )

    plan = add(
        "plan", _plan, "Say whether a job fits and what it costs, without a GPU.", takes_config=True
    )
    plan.add_argument("--gpus", type=_positive, required=True, metavar="N", help="in the whole job")
    plan.add_argument("--gpu", type=str.lower, choices=CARDS, default="h100", help="default: h100")
    plan.add_argument("--search", action="store_true", help="rank the settings that fit")
    plan.add_argument("--json", action="store_true", help="print one JSON object")
    for field, meaning in CARD_FIGURES.items():
        kind = _positive if field == "gpus_per_node" else float
        plan.add_argument(
            f"--{field.replace('_', '-')}",
            type=kind,
            metavar="X",
            help=f"in place of the card's {meaning}",
        )

    add("doctor", _doctor, "Check this machine's fast paths against their references.")
    return parser


def _plugin_flags(words: Sequence[str]) -> list[str]:
    parser = _Parser("titanlite", add_help=False, allow_abbrev=False)
    parser.add_argument("--plugin", action="append", default=[], metavar="NAME")
    return parser.parse_known_args(words)[0].plugin


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    try:
        configure_logging(info_to_stdout=words[:1] == ["train"])
        import_plugins(_plugin_flags(words))  # Their keys belong in the help.
        parser = _parser()
        args, rest = parser.parse_known_args(words)
        if args.run is _eval:  # argparse leaves out the inputs that follow an option.
            args.inputs += [word for word in rest if not word.startswith("-")]
            rest = [word for word in rest if word.startswith("-")]
        if rest and not args.takes_config:
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        args.overrides = [*rest, *(f"--plugin={name}" for name in args.plugin)]
        # Training draws a progress bar. A continuation that goes to a file or a pipe is exact.
        if args.run is _train or (args.run is _generate and not sys.stdout.isatty()):
            return args.run(args) or 0
        with printing_plain_text():
            return args.run(args) or 0
    except UserError as error:
        return report_error(error)
    except BrokenPipeError:  # A reader such as `head` has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        if error.errno not in BAD_PATH or error.filename is None:
            raise
        problem = f"cannot use {error.filename}: {error.strerror}. Check the path."
        return report_error(UserError(problem))
    except KeyboardInterrupt:
        say_once("Interrupted.")
        return INTERRUPTED
