import json
import math
from unittest import mock

import pytest
from matplotlib.figure import Figure

from tests.support.runs import command, train

LOSSES = [4.0, 3.0, 2.0, 1.0]


@pytest.fixture
def record(tmp_path):
    """Write a run by hand. A loss of `...` leaves its step out."""

    def write(name, losses=LOSSES, grad_norm=1.0, gradients=None):
        (folder := tmp_path / name).mkdir()
        steps = {step: loss for step, loss in enumerate(losses, 1) if loss is not ...}
        lines = {"metrics": [{"step": s, "loss": steps[s], "grad_norm": grad_norm} for s in steps]}
        if gradients:
            lines["gradients"] = [{"step": s, "gradients": g} for s, g in enumerate(gradients, 1)]
        for kind, values in lines.items():
            (folder / f"{kind}.jsonl").write_text("".join(json.dumps(v) + "\n" for v in values))
        return folder

    return write


@pytest.mark.parametrize(
    ("losses", "options", "status", "expected"),
    [
        (LOSSES, "", 0, "agree bit for bit over 4 steps"),
        ([4.0, 3.0, math.nextafter(2, 3), 1.0], "", 1, "First difference at step 3"),
        ([4.0, 3.003, 2.5, 1.1], "", 1, "First difference at step 2: loss 3.0 | 3.003"),
        ([4.0, 3.003, 2.5, 1.1], "", 1, "Largest loss gap: 0.2 (relative) at step 3"),
        ([4.0, 3.003, 2.5, 1.1], "--rtol 0.01", 1, "First difference at step 3"),
        ([4.0, 3.003, 2.5, 1.1], "--rtol 0.21", 0, "agree within 0.21"),
        ([4.0, 3.0, 2.0], "--rtol 1", 1, "B lacks 1 step(s), first step 4"),
        ([..., 3.0, 2.0, 1.0], "", 1, "B lacks 1 step(s), first step 1"),
        ([*LOSSES, 0.5], "", 1, "A lacks 1 step(s), first step 5"),
        ([..., ..., ..., ..., 1.0], "", 2, "no step in common"),
        ([], "", 2, "is empty"),
        (LOSSES, "--rtol nan", 2, "should be 0 or more"),
    ],
)
def test_verdict(record, losses, options, status, expected):
    said = command("compare", record("a"), record("b", losses), *options.split())
    assert said.status == status
    assert expected in said.out + said.err


def test_equal_losses_with_other_gradient_norms_differ(record):
    said = command("compare", record("a"), record("b", grad_norm=2.0))
    assert said.status == 1
    assert "grad_norm 1.0 | 2.0" in said.out


@pytest.mark.parametrize("options", [[], ["--rtol=1e9"]])
@pytest.mark.parametrize("fault", [math.nan, math.inf, None, ...])
def test_a_nan_or_a_missing_step_differs_even_from_itself(record, fault, options):
    run = record("a", [4.0, fault, 2.0])
    assert command("compare", run, run, *options).status == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (None, "has no metrics.jsonl"),
        ("", "is empty"),
        ('{"step": 1, "loss": 1}\n{"step": 2, "lo', "line 2"),
        ('{"step": 1, "loss": 1}\n{"step": 1, "loss": 1}', "step 1 twice"),
    ],
)
def test_a_broken_run_is_not_comparable_even_with_itself(tmp_path, text, expected):
    if text is not None:
        (tmp_path / "metrics.jsonl").write_text(text)
    said = command("compare", tmp_path, tmp_path)
    assert said.status == 2
    assert expected in said.err


def test_one_bit_of_one_gradient_names_its_parameter(record):
    same = {"wq": [1.0, "00"], "wk": [1.0, "00"]}
    a = record("a", gradients=[same] * 4)
    b = record("b", gradients=[same, same | {"wk": [1.0, "01"]}, same | {"wq": [2.0, "02"]}, same])
    said = command("compare", a, b)
    assert said.status == 1
    assert "Gradients first differ at step 2, in 1 of 2" in said.out
    assert ("wk" in said.out.split("Gradients")[1], "  wq" in said.out) == (True, False)
    assert "Gradients first differ at step 3" in command("compare", a, b, "--rtol=1e-3").out


def test_real_runs_show_the_setting_and_the_parameters_that_it_reached(tmp_path):
    train(tmp_path / "a")
    train(tmp_path / "b", "--moe.z_loss_coeff=0.1")
    status, out, _ = command("compare", tmp_path / "a", tmp_path / "b")
    assert status == 1
    assert "Settings that differ:\n  moe.z_loss_coeff: 0.0 | 0.1\nFirst difference at step 1" in out
    named = out.partition("Gradients first differ at step 1")[2]
    assert "router" in named.splitlines()[1]
    assert "output" not in named


def test_the_plot_has_both_curves_and_their_difference(record, tmp_path):
    a, b, file = record("a"), record("b", [4.0, 3.5, 1.0]), tmp_path / "new/plot.png"
    with mock.patch.object(Figure, "savefig", autospec=True, side_effect=Figure.savefig) as save:
        assert command("compare", a, b, "--plot", file).status == 1
    top, bottom = save.call_args.args[0].axes
    assert [list(line.get_ydata()) for line in top.lines] == [LOSSES, [4.0, 3.5, 1.0]]
    assert list(bottom.lines[-1].get_ydata()) == [0.0, 0.5, -1.0]
    assert file.read_bytes().startswith(b"\x89PNG")
    assert command("compare", a, b, "--plot", tmp_path / "plot.unknown").status == 2
