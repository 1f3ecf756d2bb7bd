"""Measures titanlite. Run it from the repository's root.

docs/performance.md has the method, and `python -m benchmarks PART --help` has a part's options.
"""

import argparse
import importlib
import sys
from typing import NamedTuple

from titanlite.errors import UserError

PROGRAM = "python -m benchmarks"


class Part(NamedTuple):
    module: str
    """It has `main(parser, words)`, which adds the part's options and returns the exit status."""
    summary: str


# Only the chosen part is imported. Some measure a process's memory, which PyTorch would swamp.
SECTIONS = {
    "the suite, which writes a JSON file for each case": {
        "step": Part("suite", "a whole step, beside torchtitan and transformers"),
        "layer": Part("suite", "one expert layer, beside the same peers"),
        "budget": Part("suite", "what training.workspace_mib bounds, and what that costs"),
        "saved": Part("suite", "what a MoE layer keeps for backward, at the real shapes"),
        "scaling": Part("suite", "a step's cost against its tokens, layers and experts"),
        "loop": Part("suite", "what the training loop adds to a bare step"),
        "lora": Part("suite", "a LoRA step, beside one that trains every weight"),
        "all": Part("suite", "the seven parts above"),
        "counts": Part("suite", "a step's launches, waits, bytes and FLOPs (dry GPU)"),
        "shipped": Part("suite", "those counts for the jobs on eight cards (dry GPU)"),
        "tables": Part("tables", "those files as Markdown, printed or written into a page"),
    },
    "parts that print their figures": {
        "data": Part("parts.data", "the speed of prepare, the loader and a late start"),
        "identity": Part("parts.identity", "what knowing a terabyte of tokens costs a run"),
        "checkpoint": Part("parts.checkpoint", "how long a save pauses training"),
        "export": Part("parts.export", "an export's peak memory against the model's size"),
        "dispatch": Part("parts.dispatch", "the bytes that expert parallelism sends for a token"),
        "routing": Part("parts.routing", "replays and padding under real routing, on four ranks"),
        "transfers": Part("parts.transfers", "the work that hides the tokens' transfers (dry GPU)"),
        "muon": Part("parts.muon", "the tokens that Muon needs to reach AdamW's loss"),
        "update": Part("parts.update", "what Muon and moments in bf16 cost and save (dry GPU)"),
        "statistics": Part(
            "parts.statistics", "what each layer's statistics add to a step (dry GPU)"
        ),
        "ranks": Part("parts.ranks", "start-up, a step and a save's plan at 2,048 fake ranks"),
        "activations": Part("parts.activations", "what a rank keeps under each layout (dry GPU)"),
        "invariance": Part("parts.invariance", "what debug.layout_invariant costs (dry GPU)"),
        "frozen": Part("parts.frozen", "an 8-bit layer's peak, trained and frozen (dry GPU)"),
        "bytes": Part("parts.eight_bits", "the bytes that each format moves (dry GPU)"),
        "tiles": Part("parts.tiles", "the Triton matmuls' best tile sizes, which it saves (GPU)"),
    },
    "checks, which exit with 1 if they fail": {
        "plan": Part("parts.plan", "planned memory and traffic, against real steps"),
        "formats": Part("parts.formats", "the validation loss in each 8-bit format, against bf16"),
        "report": Part("parts.report", "the time and size of a report of fifty long runs"),
        "kill": Part("parts.kill", "recovery from SIGKILL at seeded moments"),
        "accidents": Part("parts.accidents", "recovery from signals, full disks and the like"),
        "nodes": Part("parts.nodes", "recovery from a lost node and from a cut link"),
    },
}
PARTS = {name: part for section in SECTIONS.values() for name, part in section.items()}


def _listing() -> str:
    return "\n\n".join(
        f"{title}:" + "".join(f"\n  {name:<13}{part.summary}" for name, part in section.items())
        for title, section in SECTIONS.items()
    )


def main(words: list[str]) -> int:
    raw = argparse.RawDescriptionHelpFormatter
    chooser = argparse.ArgumentParser(
        PROGRAM, "%(prog)s PART [OPTION ...]", __doc__, _listing(), formatter_class=raw
    )
    chooser.add_argument("part", metavar="PART", choices=PARTS, help="one of those below")
    name = chooser.parse_args(words[:1]).part
    module = importlib.import_module(f"benchmarks.{PARTS[name].module}")
    parser = argparse.ArgumentParser(
        f"{PROGRAM} {name}", description=module.__doc__, formatter_class=raw, allow_abbrev=False
    )
    parser.set_defaults(part=name)
    try:
        return module.main(parser, words[1:])
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
