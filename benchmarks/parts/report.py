"""Times `titanlite report --html` on made-up runs with the lines of the default job, and checks it.

Each run has one spike of one step, which must be in the report and at its height in the page's data.
"""

import argparse
import base64
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tomli_w

from benchmarks.arguments import positive

SPIKE_LOSS, LAYERS, EXPERTS = 9.0, 2, 8


def _write_run(folder: Path, number: int, steps: int) -> int:
    """Return the step of its spike."""
    draw = np.random.default_rng(number)
    losses = 2 + 3 / np.sqrt(np.arange(1, steps + 1) / 50 + 1) + 0.01 * (number // 5)
    losses += draw.uniform(-0.03, 0.03, steps)
    losses[(spike := int(draw.integers(steps // 2, steps))) - 1] = SPIKE_LOSS
    settings = {"optimizer": {"lr": 1e-3 * (1 + number // 5)}, "debug": {"seed": number % 5}}
    folder.mkdir()
    (folder / "config.toml").write_text(tomli_w.dumps(settings | {"training": {"steps": steps}}))
    facts = {"format_version": 1, "shape": {"n_layers": LAYERS, "num_experts": EXPERTS}}
    (folder / "run.json").write_text(json.dumps(facts))
    names = "lr data_s tokens_per_s tflops mfu step_s peak_memory_gib reserved_memory_gib max_loss aux_loss"
    routing = {"max_expert_load": 1.265625, "idle_experts": 0, "router_entropy": draw.random()}
    others: dict[str, object] = {"warmup": False, "skipped": False}
    others |= {name: draw.random() for name in names.split()}
    others |= {"source_loss": {"python_stdlib": draw.random()}}
    plain = json.dumps(others | {"moe": dict.fromkeys(range(LAYERS), routing)})[1:]
    with (folder / "metrics.jsonl").open("w") as file:
        for step, loss in enumerate(losses.tolist(), 1):
            rest = plain
            if step % 10 == 0:
                loads = draw.integers(400, 600, (LAYERS, EXPERTS)).tolist()
                moe = {layer: routing | {"expert_load": each} for layer, each in enumerate(loads)}
                validation = {"validation_loss": loss} if step % 100 == 0 else {}
                rest = json.dumps(others | validation | {"moe": moe})[1:]
            own = (
                f'"step": {step}, "loss": {loss}, "grad_norm": {loss / 3}, "tokens": {2048 * step}'
            )
            file.write(f"{{{own}, {rest}\n")
    return spike


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.add_argument("--runs", type=positive, default=50)
    parser.add_argument("--steps", type=positive, default=100_000, help="at least 200")
    parser.add_argument("--html", type=Path, help="keep the page there")
    args = parser.parse_args(words)
    with tempfile.TemporaryDirectory() as scratch:
        folder, page = Path(scratch), args.html or Path(scratch, "report.html")
        spikes = [_write_run(folder / f"run-{n}", n, args.steps) for n in range(args.runs)]
        size = sum(file.stat().st_size for file in folder.glob("*/metrics.jsonl"))
        command = [sys.executable, "-m", "titanlite", "report", scratch, "--json", f"--html={page}"]
        start = time.perf_counter()
        listed = json.loads(subprocess.check_output(command))["runs"]
        seconds, text = time.perf_counter() - start, page.read_text("utf-8")
    drawn = json.loads(re.findall(r'type="application/json">(.*?)</script>', text)[0])["runs"]
    kept = 0
    for step, run, curves in zip(spikes, listed, drawn, strict=True):
        loss = curves["series"]["loss"]
        highest = np.frombuffer(base64.b64decode(loss.get("high", loss["mean"])), "<f4").max()
        kept += highest == SPIKE_LOSS and step in (each["step"] for each in run["spikes"])
    print(
        f"{args.runs} runs of {args.steps:,} steps, in {size / 1e9:.2f} GB of metrics: {seconds:.1f} s"
    )
    print(f"The page has {len(text.encode()) / 1e6:.1f} MB, and {kept} of the {args.runs} spikes.")
    return int(kept < args.runs)
