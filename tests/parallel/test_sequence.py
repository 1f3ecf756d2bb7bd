"""What tensor and context parallelism read and keep, on a fake process group."""

from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from scripts.saved_activations import bytes_per_row, fake_rank
from tests.support import ranks
from tests.support.jobs import random_batch
from tests.support.layouts import options, words
from tests.support.proofs import Trace, all_proofs
from titanlite import load_config
from titanlite.models import resolve
from titanlite.parallel.collectives import ops
from titanlite.train.step import forward_backward

COLLECTIVES = ("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single", "all_reduce")


@pytest.fixture(scope="module")
def apart():
    """Calls a function in another process, since a fake group would outlast it in this one."""
    with ProcessPoolExecutor(1, ranks.context) as process:
        yield lambda *call: process.submit(*call).result()


def collectives_under_the_proofs(family, names):
    config = load_config(None, words(family, names))
    with fake_rank(config, 4) as trainee, Trace() as trace, all_proofs():
        forward_backward(trainee, random_batch(config, trainee.world, 1), {})
    ran = {op for op, _ in trace.calls}
    return tuple(name for name in COLLECTIVES if getattr(ops, name) in ran)


@pytest.mark.parametrize(("family", "more"), [("gpt_oss", "op"), ("deepseek_v3", "expert")])
def test_tensor_and_context_parallelism_never_read_the_host(apart, family, more):
    assert apart(collectives_under_the_proofs, family, f"tensor context bf16 {more}") == COLLECTIVES


@pytest.mark.parametrize(
    ("family", "flavor", "recompute", "degrees", "within"),
    [
        ("llama3", "8B", "", [(8, 1), (1, 8)], 0.01),
        ("gpt_oss", "20b", "experts", [(4, 2)], 0.01),
        # Every tensor rank keeps latent attention's bottleneck for all of the tokens.
        ("deepseek_v3", "16B", "", [(2, 4)], 0.05),
    ],
)
def test_saved_activations_fall_in_proportion_to_the_degrees(
    apart, family, flavor, recompute, degrees, within
):
    job = [f"--model.name={family}", f"--model.flavor={flavor}", *options(recompute)]
    job += ["--model.args.n_layers=2", "--model.args.vocab_size=512", "--training.seq_len=1024"]
    whole = apart(bytes_per_row, job, 1, 1)
    assert whole > 2**20
    # Context parallelism keeps attention's output twice: split by heads, and split by tokens.
    shape = resolve(load_config(None, job).model)[1]
    outputs = 2 * 1024 * shape.n_heads * shape.v_width * torch.bfloat16.itemsize
    for tensor, context in degrees:
        expected = (whole + outputs * (context > 1)) / (tensor * context)
        assert apart(bytes_per_row, job, tensor, context) == pytest.approx(expected, rel=within)
