"""What a rank keeps for backward, against the degrees. docs/parallelism.md has the table.

Run it from the repository's root: python scripts/saved_activations.py [--section.key=value ...]

It runs two layers and the loss at their real widths, on fake tensors and a fake process group, and
counts the storage that is still alive after forward. Two rows less one leaves out the weights.
"""

import contextlib
import dataclasses
import gc
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from titanlite import load_config
from titanlite.config.schema import Config
from titanlite.data.loader import Batch, to_microbatch
from titanlite.models import resolve
from titanlite.nn.context import Tally
from titanlite.ops.kernels import choose_kernels
from titanlite.parallel.apply import Runner, apply
from titanlite.parallel.layout import plan_layout
from titanlite.parallel.world import World
from titanlite.train.step import inputs
from titanlite.train.trainee import Trainee, build_trainee

MODELS = (("llama3", "8B"), ("gpt_oss", "20b"), ("deepseek_v3", "16B"))
DEGREES = ((1, 1), (2, 1), (8, 1), (1, 2), (1, 8), (2, 4))


@contextlib.contextmanager
def fake_rank(config: Config, ranks: int) -> Iterator[Trainee]:
    """Rank 0 of a job, with a GPU's kernels and no data in any tensor."""
    with contextlib.ExitStack() as stack:
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        stack.callback(dist.destroy_process_group)
        with mock.patch.object(World, "new_patient_group"):
            world = World(plan_layout(config, resolve(config.model)[1], ranks), torch.device("cpu"))

        # Sharding reads the mesh's own tensor, so tensors turn fake only when it is done.
        def apply_then_fake(*args: Any) -> Runner:
            runner = apply(*args)
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            return runner

        with mock.patch("titanlite.train.trainee.apply", apply_then_fake):
            trainee = build_trainee(config, world, initialise=False)
        kernels = choose_kernels(torch.device("meta"), torch.bfloat16, None)
        yield dataclasses.replace(trainee, kernels=kernels)


class Alive(TorchDispatchMode):
    """Follows the storage of every result. One that FSDP resized to nothing counts as nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        self.storages.update(t.untyped_storage() for t in tree_leaves(out) if type(t) is FakeTensor)
        return out


def kept_bytes(trainee: Trainee, rows: int, seq_len: int) -> int:
    part = to_microbatch(np.zeros((rows, seq_len + 1), np.int64), None)
    arguments = inputs(trainee, part, Batch([part], rows, rows * seq_len), Tally(), False)
    with Alive() as alive:
        loss = trainee.model(*arguments)
    gc.collect()
    kept = sum(storage.nbytes() for storage in alive.storages)
    del loss
    trainee.runner.reshard()
    return kept


def bytes_per_row(words: list[str], tensor: int, context: int) -> int:
    degrees = [
        f"--parallelism.tensor_parallel_degree={tensor}",
        f"--parallelism.context_parallel_degree={context}",
    ]
    config = load_config(None, ["--training.mixed_precision_param=bfloat16", *words, *degrees])
    kept = []
    for rows in (1, 2):
        with fake_rank(config, tensor * context) as trainee:
            kept.append(kept_bytes(trainee, rows, config.training.seq_len))
    return kept[1] - kept[0]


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
