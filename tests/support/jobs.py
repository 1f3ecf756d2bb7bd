"""Small jobs, and a way to see inside their steps on any layout."""

import json
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from tests.support.ranks import on_ranks
from titanlite import load_config
from titanlite.data.loader import Batch, to_microbatch
from titanlite.data.marks import UNCOUNTED
from titanlite.models import resolve
from titanlite.parallel.layout import plan_batching
from titanlite.parallel.mesh import World
from titanlite.runtime.device import determinism
from titanlite.train.job import resolve_job
from titanlite.train.passes import forward_backward
from titanlite.train.state import build_state
from titanlite.train.step import train_step

FAMILIES = ["llama3", "deepseek_v3", "gpt_oss", "qwen3"]
MOE_FAMILIES = ["deepseek_v3", "gpt_oss", "qwen3"]
LATER_FAMILIES = [
    *("mixtral", "olmoe", "kimi_k2", "glm4_moe", "glm4_moe_lite", "qwen3_next", "qwen3_5")
]
SMALL = {
    "llama3": {"hidden_dim": 48},
    "deepseek_v3": {"hidden_dim": 48, "moe_inter_dim": 16, "kv_lora_rank": 16, "q_lora_rank": 24},
    "qwen3": {"head_dim": 8, "moe_inter_dim": 16},
    "gpt_oss": {"head_dim": 8, "moe_inter_dim": 16, "sliding_window": 5},
    "mixtral": {"moe_inter_dim": 16},
    "olmoe": {"moe_inter_dim": 16},
    "kimi_k2": {"hidden_dim": 48, "moe_inter_dim": 16, "kv_lora_rank": 16},
    "glm4_moe": {"hidden_dim": 48, "moe_inter_dim": 16, "head_dim": 8},
    "glm4_moe_lite": {"hidden_dim": 48, "moe_inter_dim": 16, "kv_lora_rank": 16},
    "qwen3_next": {"head_dim": 8, "moe_inter_dim": 16, "linear_key_dim": 6},
    "qwen3_5": {"head_dim": 8, "moe_inter_dim": 16, "linear_key_dim": 6, "shared_inter_dim": 20},
}
EOS = 7


def flags(family, *more):
    """Flags that shrink the default job to milliseconds a step."""
    return [
        f"--model.name={family}",
        "--model.args.dim=32",
        *(f"--model.args.{key}={value}" for key, value in SMALL[family].items()),
        "--training.seq_len=16",
        "--training.global_batch_size=8",
        "--training.local_batch_size=8",
        "--training.steps=10",
        "--lr_scheduler.warmup_steps=2",
        "--metrics.no-enable-tensorboard",
        "--validation.no-enable",
        "--checkpoint.no-enable",
        "--job.sample_prompt=None",
        "--debug.deterministic",
        "--debug.seed=1",
        *more,
    ]


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def relative_gap(actual, expected):
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def random_batch(config, world, step):
    """This rank's part of seeded random rows, in which one token in eight ends a document.

    With `training.example_fields`, each row has its own share of labels that do not count.
    """
    batching = plan_batching(config, world.layout)
    generator = np.random.default_rng(step)
    rows = generator.integers(0, 256, (batching.rows, config.training.seq_len + 1))
    rows[generator.random(rows.shape) < 1 / 8] = EOS
    if has_masks := bool(config.training.example_fields):
        rows[generator.random(rows.shape) < generator.random((len(rows), 1))] |= UNCOUNTED
    mine = np.split(rows, world.layout.data)[world.data_rank]
    eos = EOS if resolve(config)[1].mask_documents else None
    parts = [to_microbatch(part, eos) for part in np.split(mine, batching.accumulation)]
    return Batch(parts, batching.rows, batching.rows * config.training.seq_len, step, has_masks)


def make_state(config):
    """Call this on a rank, through `on_ranks`."""
    job = resolve_job(config, dist.get_world_size(), None)
    return build_state(job, World(job.layout, torch.device("cpu")))


class Observed(NamedTuple):
    weights: dict  # at the start
    gradients: dict  # of the first step, before clipping
    reports: list  # of every step

    @property
    def losses(self):
        return [report.loss for report in self.reports]


def _observe(words, steps, prepare):
    config = load_config(None, words)
    with determinism(config.debug):
        state = make_state(config)
        if prepare is not None:
            prepare(state)
        exact = state.dispatch.exact
        weights = {name: whole(tensor) for name, tensor in state.model.state_dict().items()}
        forward_backward(state, random_batch(config, state.world, 1), {}, exact)
        gradients = {name: whole(p.grad) for name, p in state.optimizer.parameters.items()}
        state.optimizer.zero_grad()
        batches = (random_batch(config, state.world, step + 1) for step in range(steps))
        reports = [train_step(state, batch, config.optimizer.lr, {}) for batch in batches]
    return Observed(weights, gradients, reports)


def observe(ranks, words, steps=10, prepare=None):
    """Train on random rows with these flags. `prepare(state)` runs first, on every rank."""
    each = on_ranks(ranks, _observe, words, steps, prepare)
    assert all(other.losses == each[0].losses for other in each)
    weights = {name: tensor for other in each for name, tensor in other.weights.items()}
    gradients = {name: tensor for other in each for name, tensor in other.gradients.items()}
    return Observed(weights, gradients, each[0].reports)


def assert_same_training(actual, expected):
    """Equal weights and routing; raw gradients and their norm within 1e-5; losses within 1e-4."""
    assert actual.weights.keys() == expected.weights.keys()
    for name, weight in expected.weights.items():
        assert torch.equal(actual.weights[name], weight), name
    assert np.array_equal(actual.reports[0].expert_load, expected.reports[0].expert_load)
    for name, gradient in expected.gradients.items():
        assert relative_gap(actual.gradients[name], gradient) < 1e-5, name
    np.testing.assert_allclose(actual.reports[0].grad_norm, expected.reports[0].grad_norm, 1e-5)
    np.testing.assert_allclose(actual.losses, expected.losses[: len(actual.losses)], rtol=1e-4)
    assert np.isfinite(actual.losses).all()
