"""Layouts and the features that meet them, by name, and their comparison with one process."""

import functools
import itertools
import os

import numpy as np
import pytest
import torch

from tests.support.jobs import assert_same_training, flags, observe
from tests.support.ranks import on_ranks, stop
from titanlite.nn.init import ZEROS, Init, initialize
from titanlite.parallel.shards import locate

P = "--parallelism."
KINDS = ("fsdp", "expert", "tensor", "context", "pipeline")
# A job's gloo groups outlive it, and their threads keep waking up. Fresh ranks are then quicker.
MOST_THREADS = 200
SELECTIVE = "--activation_checkpoint.mode=selective --activation_checkpoint.selective_ac_option"

# These leave the maths as it is. At this capacity factor nothing can overflow.
SPLITS = {
    "fsdp": "",
    "replicate": f"{P}data_parallel_replicate_degree=2",
    "three_replicas": f"{P}data_parallel_replicate_degree=3",
    "expert": f"{P}expert_parallel_degree=2 {P}expert_capacity_factor=4",
    "exact": f"{P}expert_parallel_degree=2 {P}expert_dispatch=exact",
    "expert4": f"{P}expert_parallel_degree=4 {P}expert_capacity_factor=4",
    "nodes": f"{P}ranks_per_node=2",
    "tensor": f"{P}tensor_parallel_degree=2",
    "context": f"{P}context_parallel_degree=2",
    "context4": f"{P}context_parallel_degree=4",
    "pipeline": f"{P}pipeline_parallel_degree=2",
    "pipeline4": f"{P}pipeline_parallel_degree=4",
    "interleaved": f"{P}pipeline_parallel_schedule=Interleaved1F1B",
    "pairs": f"{P}pipeline_parallel_microbatch_size=2",
    "rounds": "--training.local_batch_size=2",
    "reshard": f"{P}fsdp_reshard_after_forward=always",
    "full": "--activation_checkpoint.mode=full",
    "op": f"{SELECTIVE}=op",
    "experts": f"{SELECTIVE}=experts",
    "second": f"{SELECTIVE}=2",
    "compile": "--compile.enable --compile.backend=aot_eager",
}
# These change it, so the one process gets them too.
MODELS = {
    "deep": "--model.args.n_layers=4",
    "tied": "--model.args.tie_embeddings=true",
    "biases": "--model.args.attention_bias=true",
    "unmasked": "--model.args.mask_documents=false",
    "direct_query": "--model.args.q_lora_rank=0",
    "three_keys": "--model.args.n_heads=6 --model.args.n_kv_heads=3 --model.args.head_dim=8",
    "two_heads": "--model.args.n_heads=2",
    "six_heads": "--model.args.n_heads=6",
    "three_rows": "--training.global_batch_size=3",
    "eight_rows": "--training.global_batch_size=8",
    "hybrid": "--model.args.mixers=attention,gated_delta_net --model.args.linear_key_dim=6",
    "only_linear": "--model.args.mixers=gated_delta_net",
    "long": "--training.seq_len=80",
    "lora": "--lora.rank=4",
    "first_adapted": "--lora.targets=layers.0",
    "last_adapted": "--lora.targets=layers.1",
    "fp8": "--model.converters=quantize.linear.float8",
    "fp8_experts": "--model.converters=quantize.grouped_mm.float8",
    "bf16": "--training.mixed_precision_param=bfloat16",
    "losses": "--model.args.mtp_layers=2 --training.z_loss_coeff=0.01 "
    "--moe.aux_loss_scope=global_batch --training.example_fields=messages",
    "muon": "--optimizer.name=Muon",
    "narrow": "--optimizer.moment_dtype=bfloat16",
    "clipped": "--optimizer.qk_clip=1.5",
    "frozen": "--optimizer.groups=[{match=['embedding','layers.0','wk*','w2'],lr_scale=0}]",
    "only_mtp": "--optimizer.groups=[{match='eh_proj'},{match='*',lr_scale=0}]",
    "unweighted": "--training.mtp_loss_coeff=0",
}
BASE = (
    "--training.global_batch_size=4",
    "--model.args.mask_documents=true",
    "--moe.aux_loss_coeff=0.1",
    "--moe.z_loss_coeff=0.1",
    "--moe.bias_update_rate=0.01",
)


def options(names):
    return [word for name in names.split() for word in (SPLITS | MODELS)[name].split()]


def words(family, names):
    return flags(family, *BASE, *options(names))


def fill_zeros(state):
    """A bias that is added twice, or an adapter's wrong gradient, would not show at zero."""
    zeros = set()
    for name, _ in state.model.named_parameters():
        owner, _, attribute = name.rpartition(".")
        inits = getattr(state.model.get_submodule(owner), "inits", {})
        if inits.get(attribute) == ZEROS:
            inits[attribute] = Init(0.02)
            zeros.add(name)
    initialize(state.model, 1, torch.device("cpu"), locate, zeros.__contains__)


@functools.cache
def _alone(family, names, steps):
    return observe(1, words(family, names), steps, fill_zeros)


def alone(family, names, steps):
    return _alone(family, " ".join(name for name in names.split() if name in MODELS), steps)


def split(family, ranks, names, steps):
    observed = observe(ranks, words(family, names), steps, fill_zeros)
    if on_ranks(ranks, thread_count)[0] > MOST_THREADS:
        stop(ranks)
    return observed


def thread_count():
    return len(os.listdir("/proc/self/task")) if os.path.isdir("/proc") else 0


def assert_same_bits(actual, expected):
    assert actual.losses == expected.losses
    for ours, theirs in zip(actual.reports, expected.reports, strict=True):
        assert np.array_equal(ours.checksums, theirs.checksums)
    for name, gradient in expected.gradients.items():
        assert torch.equal(actual.gradients[name], gradient), name


def assert_like_one_process(family, ranks, names, steps):
    actual, expected = split(family, ranks, names, steps), alone(family, names, steps)
    assert actual.gradients.keys() == expected.gradients.keys()
    assert_same_training(actual, expected)
    for ours, theirs in zip(actual.reports, expected.reports, strict=True):
        assert np.array_equal(ours.expert_load, theirs.expert_load)
        np.testing.assert_allclose(ours.router_entropy, theirs.router_entropy, rtol=1e-4)
        assert ours.named == pytest.approx(theirs.named, rel=1e-4)
        np.testing.assert_allclose(ours.grad_norm, theirs.grad_norm, rtol=1e-4)
    return actual


def assert_exact_and_repeatable(family, ranks, names):
    first = assert_like_one_process(family, ranks, names, 10)
    assert_same_bits(split(family, ranks, names, 10), first)


def every_layout(family):
    """Each kind alone on 2 ranks, and each pair on 4. FSDP takes whatever ranks are left."""
    kinds = [kind for kind in KINDS if kind != "expert" or family != "llama3"]
    for count in (1, 2):
        for chosen in itertools.combinations(kinds, count):
            yield family, 2 * count, " ".join(chosen)
