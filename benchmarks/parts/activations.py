"""Counts what a rank keeps for backward, under tensor and context parallelism.

It runs two layers and the loss at their real widths on rank 0, and reads the allocator after
forward. It takes the count for one row from that for two, which leaves out the weights.
docs/parallelism.md has the table. Run it as:

  scripts/dry_gpu.sh python -m benchmarks activations
"""

import argparse
from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.arguments import OVERRIDES
from benchmarks.markdown import Row, print_rows
from benchmarks.workloads import on_dry_gpu
from tests.support.first_rank import first_rank
from titanlite import load_config
from titanlite.data.loader import Batch, to_microbatch
from titanlite.train.passes import inputs
from titanlite.train.state import TrainState

MODELS = (("llama3", "8B"), ("gpt_oss", "20b"), ("deepseek_v3", "16B"))
DEGREES = ((1, 1), (2, 1), (8, 1), (1, 2), (1, 8), (2, 4))


def kept_bytes(state: TrainState, rows: int, seq_len: int) -> int:
    part = to_microbatch(np.zeros((rows, seq_len + 1), np.int64), None)
    arguments = inputs(state, part, Batch([part], rows, rows * seq_len))
    before = torch.cuda.memory_allocated()
    loss = state.model(*arguments)
    kept = torch.cuda.memory_allocated() - before
    loss.backward()
    state.runner.local_weights.release()
    return kept


def bytes_per_row(words: list[str], tensor: int, context: int) -> int:
    degrees = [
        f"--parallelism.tensor_parallel_degree={tensor}",
        f"--parallelism.context_parallel_degree={context}",
    ]
    config = load_config(None, [*words, *degrees])
    with first_rank(config, tensor * context) as (state, _):
        # The first pass also makes cuBLAS's workspaces.
        _, one, two = (kept_bytes(state, rows, config.training.seq_len) for rows in (1, 1, 2))
    return two - one


def _rows(overrides: list[str]) -> Iterator[Row]:
    sizes = ["--model.args.n_layers=2", "--training.seq_len=8192", *overrides]
    jobs = [[f"--model.name={name}", f"--model.flavor={flavor}", *sizes] for name, flavor in MODELS]
    whole: list[int] = []
    for tensor, context in DEGREES:
        kept = [bytes_per_row(job, tensor, context) for job in jobs]
        whole = whole or kept
        row = {"Tensor": str(tensor), "Context": str(context)}
        for model, size, undivided in zip(MODELS, kept, whole, strict=True):
            row[" ".join(model)] = f"{size / 2**20:,.0f} (1/{undivided / size:.2f})"
        yield row


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.epilog = OVERRIDES
    _, overrides = parser.parse_known_args(words)
    if not on_dry_gpu():
        parser.error(
            "activations needs the dry GPU. Run: scripts/dry_gpu.sh python -m benchmarks activations"
        )
    print_rows(_rows(overrides))
    return 0
