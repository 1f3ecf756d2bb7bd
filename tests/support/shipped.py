"""The files in train_configs/, and their plans."""

import re
from pathlib import Path

from titanlite.plan.cards import CARDS, Card
from titanlite.plan.estimate import estimate, job_on

ROOT = Path(__file__).parents[2]
CONFIGS = sorted((ROOT / "train_configs").glob("*.toml"))
EIGHT_CARDS = ["llama3_8b", "deepseek_v3_16b", "gpt_oss_20b"]
LADDER = ["none", "experts", "op", "full"]


def hardware(path):
    """The number of cards and their name, from the file's first line."""
    count, name = re.search(r"Hardware: (\d+) x (\w+)$", path.read_text().split("\n")[0]).groups()
    return int(count), name


def recompute(mode):
    """Flags for a step of the ladder, or for every n-th block."""
    if mode in ("none", "full"):
        return [f"--activation_checkpoint.mode={mode}"]
    option = f"--activation_checkpoint.selective_ac_option={mode}"
    return ["--activation_checkpoint.mode=selective", option]


def cpu_with(memory_gib):
    return Card("cpu", memory_gib, 1, 1, 1, capability=None)


def plan_of(config, gpus, card="h100"):
    """`card` is a `Card`, or the name of one."""
    card = (CARDS | {"cpu": cpu_with(2)}).get(card, card)
    return estimate(job_on(card, config, gpus), card)
