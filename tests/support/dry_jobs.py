"""Commands on dry GPUs of their own, and what their runs must show."""

import json
import os
import re
import subprocess
import sys

from tests.support.jobs import metrics
from tests.support.shipped import ROOT
from titanlite import load_config
from titanlite.models import resolve
from titanlite.train.kernels import ops_of


def on_dry_gpu(options, *command, status=0, **variables):
    """Return all that the command printed."""
    done = subprocess.run(
        [ROOT / "scripts/dry_gpu.sh", *options.split(), *map(str, command)],
        cwd=ROOT,
        env=os.environ | {"PYTHON": sys.executable} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == status, done.stdout[-5000:]
    return done.stdout


def train_in_turn(options, jobs):
    """Run each of `jobs`, which is a number of ranks and the words of a command."""
    command = "python", "-m", "tests.support.on_cards", json.dumps(jobs)
    # Otherwise PyTorch 2.11 asks CUDA for its cards during the imports, and cannot fork.
    return on_dry_gpu(options, *command, PYTORCH_NVML_BASED_CUDA_CHECK="1")


def record(run):
    return json.loads((run / "run.json").read_text())


def assert_fast_kernels(run, card):
    kernels = record(run)["kernels"]
    config, is_newest = load_config(run / "config.toml"), card in ("h100", "b200")
    outgrows_flash, ops = is_newest and not config.debug.deterministic, ops_of(resolve(config)[1])
    outgrows_flash &= resolve(config)[1].qk_width <= 192
    assert "delta_rule" not in ops or config.debug.deterministic or kernels["delta_rule"] == "fla"
    for op, best in (("attention", "cudnn"), ("masked_attention", "triton")):
        assert op not in ops or kernels[op] == (best if outgrows_flash else "flash")
    assert kernels["loss"] == ("torch" if kernels["loss_compiler"] else "triton")
    if record(run)["shape"]["num_experts"]:
        assert kernels["experts"] == ("grouped_triton" if is_newest else "triton")


def assert_tuned(run, said):
    """Of a run on H100s with --count."""
    assert_fast_kernels(run, "h100")
    kernels = record(run)["kernels"]
    assert kernels["experts_compiler"] == kernels["loss_compiler"] == "inductor"
    assert record(run)["allocator"] == "expandable_segments:True"
    first, *later = map(json.loads, (run / "dry_steps.jsonl").read_text().splitlines())
    assert first["graphs_compiled"] > 0
    assert len(later) == len(metrics(run)) - 1 > 1
    for step in later:
        assert (step["waits"], step["waits_to_free_memory"], step["graphs_compiled"]) == (1, 0, 0)
        assert any(name.startswith("triton:triton_") for name in step["moved_by"])
    # Every line is titanlite's own, or goes on with one, as the plan's do.
    ours = r"\[titanlite\] |  [a-z]|It fits|The most uneven"
    assert [line for line in said.splitlines() if not re.match(ours, line)] == []
    warnings = [line for line in said.splitlines() if "WARNING" in line]
    # The last is flash-linear-attention's advice, which it gives with PyTorch 2.14's own Triton.
    harmless = "schedule is cut|do nothing|Triton 3.9.0 or newer is recommended"
    assert [line for line in warnings if not re.search(harmless, line)] == []
