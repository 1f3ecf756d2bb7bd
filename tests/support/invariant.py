"""Short runs under `debug.layout_invariant`, and everything in them that must keep its bits."""

import functools

import numpy as np
import torch

from tests.support import layouts
from tests.support.jobs import flags, make_state, random_batch, whole
from tests.support.plugins import MODEL_PARTS
from tests.support.ranks import on_ranks, stop
from titanlite import load_config
from titanlite.checkpoint.stateful import split
from titanlite.runtime.device import determinism
from titanlite.train.step import train_step

MODE = "--debug.layout_invariant"
P = layouts.P
# Twelve microbatches of two rows. Three ranks divide no width, and no shard is whole vectors.
BASE = (
    *layouts.BASE,
    "--training.global_batch_size=24",
    "--training.local_batch_size=2",
    "--training.seq_len=12",
    "--training.max_norm=0.05",
    "--model.args.dim=40",
    "--model.args.vocab_size=263",
    "--model.args.n_layers=2",
)
SPLITS = layouts.SPLITS | {
    "expert4": f"{P}expert_parallel_degree=4 {P}expert_capacity_factor=4",
    "overflowing": f"{P}expert_parallel_degree=2 {P}expert_capacity_factor=0.9",
    "replicate3": f"{P}data_parallel_replicate_degree=3",
    "never": f"{P}fsdp_reshard_after_forward=never",
}
ARITHMETIC = (
    layouts.MODELS
    | {name: SPLITS[name] for name in ("tensor", "context")}
    | {
        "short": "--training.global_batch_size=8",
        "three_experts": "--model.args.num_experts=3",  # Two ranks each take a part of every one.
        "tensor4": f"{P}tensor_parallel_degree=4 --model.args.dim=32 --model.args.n_kv_heads=4",
        "rowwise": "--model.converters=quantize.grouped_mm.float8 --model.args.dim=32 "
        "--quantize.grouped_mm.float8.recipe_name=rowwise",
        "mx": "--model.converters=quantize.grouped_mm.mx,quantize.linear.mx --model.args.dim=32 "
        "--model.args.moe_inter_dim=32",
        "fp8": "--model.converters=quantize.linear.float8 --model.args.dim=64",
        "dropout": f"{MODEL_PARTS} --model.name=hybrid --model.args.mixers=noisy,attention "
        "--model.args.norm=noisy --mlp.dropout=0.5 --model.args.mask_documents=false",
        "either_order": f"{MODEL_PARTS} --model.args.feed_forwards=either_order",
        "for_loop": "--optimizer.implementation=for-loop",
    }
)


def words(family, names, *more):
    table = SPLITS | ARITHMETIC
    return flags(family, *BASE, *(w for name in names.split() for w in table[name].split()), *more)


def _train(words, steps, prepare):
    config = load_config(None, words)
    with determinism(config.debug):
        state = make_state(config)
        layouts.fill_zeros(state)
        if prepare:
            prepare(state)
        batches = (random_batch(config, state.world, step + 1) for step in range(steps))
        reports = [train_step(state, batch, config.optimizer.lr, {}) for batch in batches]
        tensors = state.model.state_dict() | split(state.optimizer.state_dict())[0]
        return reports, {name: whole(tensor) for name, tensor in tensors.items()}


def train(ranks, words, steps, prepare=None):
    """Return each step's statistics, and the last weights, balancing biases and moments."""
    each = on_ranks(ranks, _train, words, steps, prepare)
    if on_ranks(ranks, layouts.thread_count)[0] > layouts.MOST_THREADS:
        stop(ranks)
    return each[0][0], {name: tensor for _, tensors in each for name, tensor in tensors.items()}


@functools.cache
def on_fewest_ranks(family, names, steps, prepare=None):
    ranks = 4 if "tensor4" in names else 2 ** len({"tensor", "context"} & set(names.split()))
    return train(ranks, words(family, names, MODE), steps, prepare)


def assert_same_bits(actual, expected):
    (reports, tensors), (expected_reports, expected_tensors) = actual, expected
    for step, (ours, theirs) in enumerate(zip(reports, expected_reports, strict=True), 1):
        assert not ours.skipped
        assert ours.losses.tolist() == theirs.losses.tolist(), step
        assert [*np.array(ours.names)[(ours.checksums - theirs.checksums) % 2**32 != 0]] == [], step
        assert ours.grad_norms == theirs.grad_norms
        assert ours.named == theirs.named
        assert ours.router_entropy.tolist() == theirs.router_entropy.tolist()
    assert tensors.keys() == expected_tensors.keys()
    assert [k for k in tensors if not torch.equal(tensors[k], expected_tensors[k])] == []


def assert_invariant(family, ranks, names, steps, prepare=None):
    kept = " ".join(name for name in names.split() if name in ARITHMETIC)
    actual = train(ranks, words(family, names, MODE), steps, prepare)
    assert_same_bits(actual, on_fewest_ranks(family, kept, steps, prepare))
    return actual
