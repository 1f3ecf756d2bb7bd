"""What a rank keeps for backward, against the degrees. docs/parallelism.md has the table.

Run it as: scripts/dry_gpu.sh python scripts/saved_activations.py [--section.key=value ...]

It runs two layers and the loss at their real widths on rank 0, and reads the allocator after
forward. Two rows less one leaves out the weights.
"""

import sys
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.first_rank import first_rank
from titanlite import load_config
from titanlite.data.loader import Batch, to_microbatch
from titanlite.nn.context import Tally
from titanlite.train.step import inputs
from titanlite.train.trainee import Trainee

MODELS = (("llama3", "8B"), ("gpt_oss", "20b"), ("deepseek_v3", "16B"))
DEGREES = ((1, 1), (2, 1), (8, 1), (1, 2), (1, 8), (2, 4))


def kept_bytes(trainee: Trainee, rows: int, seq_len: int) -> int:
    part = to_microbatch(np.zeros((rows, seq_len + 1), np.int64), None)
    arguments = inputs(trainee, part, Batch([part], rows, rows * seq_len), Tally(), False)
    before = torch.cuda.memory_allocated()
    loss = trainee.model(*arguments)
    kept = torch.cuda.memory_allocated() - before
    loss.backward()
    return kept


def bytes_per_row(words: list[str], tensor: int, context: int) -> int:
    degrees = [
        f"--parallelism.tensor_parallel_degree={tensor}",
        f"--parallelism.context_parallel_degree={context}",
    ]
    config = load_config(None, [*words, *degrees])
    with first_rank(config, tensor * context) as (trainee, _):
        # The first pass also makes cuBLAS's workspaces.
        _, one, two = (kept_bytes(trainee, rows, config.training.seq_len) for rows in (1, 1, 2))
    return two - one


def main() -> None:
    print("| Tensor | Context |", " | ".join(" ".join(model) for model in MODELS), "|")
    print("|--:" * (2 + len(MODELS)) + "|")
    sizes = ["--model.args.n_layers=2", "--training.seq_len=8192", *sys.argv[1:]]
    jobs = [[f"--model.name={name}", f"--model.flavor={flavor}", *sizes] for name, flavor in MODELS]
    whole: list[int] = []
    for tensor, context in DEGREES:
        kept = [bytes_per_row(job, tensor, context) for job in jobs]
        whole = whole or kept
        cells = [f"{n / 2**20:,.0f} (1/{w / n:.2f})" for n, w in zip(kept, whole, strict=True)]
        print(f"| {tensor} | {context} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
