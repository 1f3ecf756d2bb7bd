import math
from unittest import mock

import pytest
import torch

from tests.support.jobs import flags, make_state, random_batch
from tests.support.models import one_rank, randomize
from tests.support.runs import command, job, train
from titanlite import load_config
from titanlite.nn.attention import CausalAttention
from titanlite.train.step import train_step


def logits_of_first_layer(state, batch):
    """Take a step at a rate of 0. Return the logits as [heads, rows, queries, keys], and the stats."""
    with mock.patch.object(
        CausalAttention, "forward", autospec=True, side_effect=CausalAttention.forward
    ) as spy:
        stats = train_step(state, batch, 0.0, {})
    attend, q, k, v, *_ = spy.call_args_list[0].args
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    logits = torch.einsum("bqhd,bkhd->hbqk", q, k).detach() * attend.config.softmax_scale
    return logits, v.detach(), stats


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("llama3", "--model.args.attention_bias=true"),
        ("llama3", "--model.args.n_kv_heads=4"),
        ("deepseek_v3", "--model.args.q_lora_rank=0"),
        ("deepseek_v3", "--model.args.q_lora_rank=24"),
    ],
)
def test_only_heads_over_the_limit_have_their_logits_scaled_back(family, more):
    config = load_config(None, flags(family, more, "--optimizer.qk_clip=1e9"))
    with one_rank():
        state = make_state(config)
        randomize(state.model, 0)
        batch = random_batch(config, state.world, 1)
        before, values, stats = logits_of_first_layer(state, batch)
        causal = before.masked_fill(torch.ones(16, 16).triu(1).bool(), -math.inf)
        peaks = causal.logsumexp(-1).amax((1, 2))
        torch.testing.assert_close(torch.tensor(stats.attention_peaks[0]).float(), peaks)

        state.qk_clip.limit = limit = peaks.mean().item()
        logits_of_first_layer(state, batch)
        after, values_after, _ = logits_of_first_layer(state, batch)
    factors = (limit / peaks).clamp(max=1)
    torch.testing.assert_close(after, before * factors[:, None, None, None])
    assert torch.equal(after[factors == 1], before[factors == 1])
    assert torch.equal(values_after, values)


def test_it_is_refused_where_a_norm_would_undo_it(tmp_path):
    said = command("train", *job(tmp_path / "run", "--optimizer.qk_clip=100", family="qwen3"))
    assert said.status and "model.args.qk_norm undoes" in said.err


@pytest.mark.parametrize(("limit", "warns"), [(2.7, True), (2.8, False)])
def test_a_limit_that_even_attention_passes_is_warned_of(limit, warns, tmp_path):
    said = train(tmp_path / "run", f"--optimizer.qk_clip={limit}")  # log(16) is 2.77.
    assert ("heads will shrink in every step" in said.err) == warns
