"""What `dry_jobs.train_in_turn` starts: training commands, each on its own number of dry cards.

The ranks are forked from this process, so PyTorch is imported once. They leave out the start-up
check of the kernels, which the interpreter would take most of the time for.
"""

import gc
import json
import multiprocessing.connection
import os
import sys
import tempfile

import torch._dynamo  # noqa: F401
import torch.distributed as dist

import titanlite.tools.train  # noqa: F401
from titanlite import cli
from titanlite.train import kernel_choice


def _rank(rank, ranks, words, folder):
    place = {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    os.environ.update({name: str(value) for name, value in place.items()})
    kernel_choice._problem = lambda *_: None
    store = dist.FileStore(f"{folder}/store", ranks)
    dist.init_process_group("cuda:nccl,cpu:gloo", store=store, rank=rank, world_size=ranks)
    if status := cli.main(["train", *words]):
        sys.exit(status)
    dist.destroy_process_group()


def train(ranks, words):
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            fork.Process(target=_rank, args=(rank, ranks, words, folder)) for rank in range(ranks)
        ]
        try:
            for process in processes:
                process.start()
            running = {process.sentinel: process for process in processes}
            while running:
                ended = running.pop(multiprocessing.connection.wait(running)[0])
                ended.join()
                if ended.exitcode:
                    sys.exit(f"a rank of {ranks} ended with {ended.exitcode}: {' '.join(words)}")
        finally:
            for process in processes:
                process.kill()


if __name__ == "__main__":
    gc.freeze()  # A collection would copy every page that the forks share.
    for ranks, words in json.loads(sys.argv[1]):
        train(ranks, words)
