"""Measures an export's peak memory against the model's size. docs/huggingface.md has the figures."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.arguments import positive
from benchmarks.processes import require

MIB = 2**20
JOB = """--model.name=qwen3 --model.args.vocab_size=8192 --model.args.dim=1024
--model.args.head_dim=128 --model.args.num_experts=8 --model.args.moe_inter_dim=512
--training.steps=1 --training.seq_len=16 --training.local_batch_size=1 --validation.no-enable
--metrics.no-enable-tensorboard --job.sample_prompt=None --checkpoint.last_save_model_only"""


def measure(*words: object) -> tuple[float, float]:
    """Run Python with these arguments. Return its peak resident MiB and its seconds."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    require(status == 0, f"python {' '.join(map(str, words))} failed.")
    return usage.ru_maxrss * 1024 / MIB, time.perf_counter() - start


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.add_argument("--layers", type=positive, default=18, help="54 MiB each (default: 18)")
    layers = parser.parse_args(words).layers
    with tempfile.TemporaryDirectory() as scratch:
        run, first, second = (Path(scratch, name) for name in ("run", "first", "second"))
        own = f"--job.dump_folder={run}", f"--model.args.n_layers={layers}"
        measure("-m", "titanlite", "train", *JOB.split(), *own)
        bare, _ = measure("-c", "import titanlite.cli, titanlite.tools.export")
        print(f"The imports alone take {bare:,.0f} MiB.")
        for name, source, out in [("checkpoint", run, first), ("Hugging Face", first, second)]:
            peak, seconds = measure("-m", "titanlite", "export", source, out)
            size = sum(file.stat().st_size for file in out.glob("*.safetensors")) / MIB
            print(
                f"From {name}: {peak - bare:,.0f} MiB more for a model of {size:,.0f} MiB "
                f"({(peak - bare) / size:.0%}), in {seconds:.0f} s."
            )
    return 0
