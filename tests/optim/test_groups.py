import pytest
import torch

from tests.support.jobs import flags, make_state, random_batch
from tests.support.models import one_rank
from tests.support.runs import command, job, train
from tests.support.saves import assert_same_run, saving, succeed, tensors
from titanlite import load_config
from titanlite.train.step import train_step


def groups(*entries):
    return f"--optimizer.groups=[{','.join(entries)}]"


def first_changes(*words):
    config = load_config(None, flags("gpt_oss", *words))
    with one_rank():
        state = make_state(config)
        before = {name: p.detach().clone() for name, p in state.model.named_parameters()}
        stats = train_step(state, random_batch(config, state.world, 1), 0.01, {})
    return before, {n: p.detach() - before[n] for n, p in state.model.named_parameters()}, stats


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_the_first_group_that_matches_sets_the_rate_and_the_decay(name):
    common = f"--optimizer.name={name}", "--training.max_norm=1e9"
    before, plain, _ = first_changes(*common, "--optimizer.weight_decay=0")
    _, changes, stats = first_changes(
        *common,
        groups(
            "{match='layers.1.attention', lr_scale=0}",
            "{match=['NORM', 'layers.*.wq'], lr_scale=0.25, weight_decay=2}",
            "{match=['expert'], weight_decay=0}",
        ),
    )
    for key, change in changes.items():
        scale, decay = 1, 0.1
        if key.startswith("layers.1.attention."):
            scale = 0
        elif "norm" in key or ".wq." in key:
            scale, decay = 0.25, 2
        elif key.endswith(("w13", "w2")):
            decay = 0
        expected = scale * (plain[key] - 0.01 * decay * before[key])
        torch.testing.assert_close(change, expected, atol=1e-6 if scale else 0, rtol=0, msg=key)
        assert (key in stats.names) == bool(scale)


def test_start_up_prints_each_groups_size_and_warns_of_idle_ones(tmp_path):
    entries = "{match='embedding', lr_scale=0}", "{match=['head', 'router']}", "{match='output'}"
    said = train(tmp_path / "run", groups(*entries), family="llama3")
    assert f"Group 1 (embedding): {272 * 32:,} parameters in 1 tensor(s), frozen" in said.out
    assert "the role 'router', which no trained parameter has" in said.err
    assert "Group 3 (output) does nothing" in said.err


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ("{match=['norm', 'embeding']}", "'embeding', which matches no parameter"),
        ("{match='layers.9'}", "'layers.9', which matches no parameter"),
        ("{match='expert'}", "'expert', which matches no parameter"),
        ("{match='*', lr_scale=0}", "freezes every parameter"),
        ("{match='norm', lr=1}", "in entry 1, lr"),
        ("{match=[]}", "in entry 1, match"),
    ],
)
def test_a_bad_group_is_refused(entry, problem, tmp_path):
    said = command("train", *job(tmp_path / "run", groups(entry), family="llama3"))
    assert said.status and problem in said.err


def test_a_resume_can_freeze_weights(tmp_path):
    run = tmp_path / "run"
    succeed(saving(run, steps=2))
    said = succeed(saving(run, groups("{match='router', lr_scale=0}")))
    assert "frozen from here on" in said.err
    before, after = tensors(run, 2), tensors(run, 4)
    unchanged = {
        name
        for name in after
        if "expert_bias" not in name and torch.equal(before[name], after[name])
    }
    assert unchanged == {name for name in before if name.endswith("router.gate.weight")} != set()


KEEPS_A_RATE_IN_EACH_GROUP = """
import torch
from titanlite import extend

class Highest(torch.optim.Optimizer):
    def step(self, closure=None):
        for group in self.param_groups:
            group["highest"] = max(group["highest"], group["lr"])
            for weight in group["params"]:
                weight.sub_(weight.grad, alpha=group["highest"])

extend.register_optimizer("highest", lambda groups, config: Highest(groups, {"highest": 0.0}))
"""


def test_groups_of_one_role_keep_their_own_values_across_a_resume(tmp_path):
    (plugin := tmp_path / "highest.py").write_text(KEEPS_A_RATE_IN_EACH_GROUP)
    more = (
        f"--plugin={plugin}",
        "--optimizer.name=highest",
        groups("{match='layers.0',lr_scale=0.01}"),
    )
    succeed(saving(tmp_path / "unbroken", *more))
    succeed(saving(tmp_path / "run", *more), stop_in=2)
    succeed(saving(tmp_path / "run", *more))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 4)
