"""Phases, branches and lengths in tokens. Tokens count up, so that each says where it came from."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tests.support.batches import rows_by_step
from tests.support.jobs import flags, metrics
from tests.support.runs import command
from tests.support.saves import assert_same_run, names, succeed
from titanlite.config.schema import Config
from titanlite.data.corpus import Corpus
from titanlite.data.positions import SourcePositions
from titanlite.data.skips import Skips
from titanlite.data.sources import Opened
from titanlite.data.stream import Stream
from titanlite.data.timeline import Position, Stretch
from titanlite.data.token_files import TokenFile
from titanlite.files import sha256

LONGER = "{start_step=7, seq_len=8, global_batch_size=4, local_batch_size=1, weights=[1, 0]}"
LARGER = "{start_step=4, global_batch_size=8, weights=[1, 3]}"
P = "--parallelism."


def phases(*entries):
    return f"--training.phases=[{','.join(entries)}]"


@pytest.fixture
def words(tmp_path):
    for name, start, stop in (("a", 0, 100), ("b", 100, 250), ("c", 250, 272)):
        np.save(tmp_path / f"{name}.npy", np.arange(start, stop))

    def of(run, *more, family="gpt_oss", **weights):
        listed = [
            f"{{dataset_path='{tmp_path}/{k}.npy', weight={w}}}"
            for k, w in (weights or {"a": 3, "b": 1}).items()
        ]
        settings = {
            "job.dump_folder": tmp_path / run,
            "training.sources": f"[{','.join(listed)}]",
            "training.seq_len": 4,
            "training.global_batch_size": 4,
            "training.local_batch_size": 2,
            "training.steps": 9,
            "training.holdout": 0,
            "lr_scheduler.total_steps": 20,
            "model.args.n_layers": 2,
            "checkpoint.enable": True,
            "checkpoint.keep_latest_k": 0,
        }
        return ["train", *flags(family, *(f"--{k}={v}" for k, v in settings.items()), *more)]

    return of


def firsts(by_step, start, stop, length=4):
    rows = (row for step in sorted(by_step) for row in by_step[step])
    return [row[0] for row in rows if start <= row[0] < stop and len(row) == length]


def test_a_job_with_no_phases_sees_the_first_releases_rows(words):
    recorded = json.loads((Path(__file__).parents[1] / "fixtures/v1/first_tokens.json").read_text())
    more = "--training.holdout=0.02", "--training.global_batch_size=16", "--training.steps=5"
    assert firsts(rows_by_step(words("run", *more, a=0.7, b=0.3)), 0, 250) == recorded


def test_each_source_goes_on_where_it_was_at_that_length(words):
    back = "{start_step=9, seq_len=4, global_batch_size=16, weights=[1, 1]}"
    seen = rows_by_step(words("run", phases(LARGER, LONGER, back), "--training.steps=12"))
    sizes = [(len(rows), len(rows[0]), sum(row[0] < 100 for row in rows)) for rows in seen.values()]
    assert sizes == [(4, 4, 3)] * 3 + [(8, 4, 2)] * 3 + [(4, 8, 4)] * 2 + [(16, 4, 8)] * 4
    for start, stop in ((0, 96), (100, 248)):
        epoch = list(range(start, stop, 4))
        assert sorted(firsts(seen, start, stop)[: len(epoch)]) == epoch
    assert len(set(firsts(seen, 0, 100, length=8))) == 8


def test_a_new_length_starts_with_the_files_that_are_unread(tmp_path):
    np.arange(164, dtype="<u2").tofile(file := tmp_path / "ids")
    whole = Stream([TokenFile(file, np.dtype("<u2"), 0, 164, "")], 272)
    opened = Opened("parts", "", "", str, (whole[n : n + 41] for n in range(0, 164, 41)), 4)
    corpus = Corpus(Config(), mock.Mock(open=lambda *_: opened))
    corpus.follow([Stretch(Position(), 1, 4, (1,)), Stretch(Position(13, 13), 1, 8, (1,))], [0], 33)
    assert (corpus.rows(np.arange(13))[:, 0] // 41).tolist() == [0] * 10 + [1] * 3
    longer = corpus.rows(np.arange(13, 33))[:, 0]
    assert (longer // 41).tolist() == [2] * 5 + [3] * 5 + [0] * 5 + [1] * 5
    assert len(set(longer)) == 20


def test_no_ordinal_repeats_or_is_skipped_on_any_timeline():
    generator = np.random.default_rng(0)
    for _ in range(30):
        stretches, at = [], Position()
        for _ in range(6):
            quotas = tuple(generator.permutation([0, 1, generator.integers(5)]).tolist())
            stretches.append(
                Stretch(at, int(generator.integers(1, 6)), int(generator.choice([4, 8])), quotas)
            )
            at = stretches[-1].after(at.step + int(generator.integers(1, 5)))
        positions, given = SourcePositions(stretches, 3, Skips()), {}
        for row in range(at.row):
            (source,), (ordinal,) = positions.locate(np.array([row]))
            given.setdefault((source, positions.span_of(row).seq_len), []).append(ordinal)
        assert all(ordinals == list(range(len(ordinals))) for ordinals in given.values())


RECIPE = [
    *("--optimizer.name=Muon", "--optimizer.qk_clip=1", "--model.args.mtp_layers=1"),
    *("--training.z_loss_coeff=0.01", "--moe.aux_loss_scope=global_batch"),
]


def test_a_run_that_is_stopped_at_each_boundary_and_moved_has_the_unbroken_runs_rows_and_bits(
    words, tmp_path
):
    more = (
        phases(LARGER, LONGER),
        *RECIPE,
        "--debug.layout_invariant",
        "--optimizer.moment_dtype=bfloat16",
    )
    unbroken = rows_by_step(words("unbroken", *more))
    seen = rows_by_step(words("run", *more), ranks=2, stop_in=3)
    seen |= rows_by_step(words("run", *more), stop_in=3)
    assert list(seen) == [1, 2, 3, 4, 5, 6]
    # Four ranks could not have shared the first phase's two microbatches.
    seen |= rows_by_step(words("run", *more, f"{P}expert_parallel_degree=2"), ranks=4)
    assert seen == unbroken
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        f"{P}expert_parallel_degree=2 --model.args.mask_documents=true --validation.enable "
        "--validation.freq=2 --validation.seq_len=4 --training.holdout=0.1",
        f"{P}pipeline_parallel_degree=2",
        f"{P}tensor_parallel_degree=2",
    ],
    ids=["expert", "pipeline", "tensor"],
)
def test_a_layout_crosses_phases_as_one_process_does_and_resumes_bit_for_bit(
    layout, words, tmp_path
):
    more = (
        phases(LARGER, LONGER.replace("local_batch_size=1", "local_batch_size=4")),
        *RECIPE,
    )
    succeed(words("alone", *more, *layout.split()[1:]))
    succeed(words("unbroken", *more, *layout.split()), ranks=2)
    for stop_in in (3, 3, 1, None):
        succeed(words("run", *more, *layout.split()), ranks=2, stop_in=stop_in)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 9)
    losses = ([line["loss"] for line in metrics(tmp_path / run)] for run in ("unbroken", "alone"))
    assert next(losses) == pytest.approx(next(losses), rel=1e-4)


def test_a_phase_and_its_source_can_be_added_on_a_resume_but_not_changed_once_begun(
    words, tmp_path
):
    final, with_c = "{start_step=7, weights=[1, 0, 1]}", {"a": 3, "b": 1, "c": 0}
    larger = LARGER.replace("3]", "3, 0]")
    succeed(words("unbroken", phases(larger, final), **with_c))
    succeed(words("run", "--training.steps=3"))
    succeed(words("run", phases(LARGER, LONGER), "--training.steps=5"))
    for changed in (
        phases(LARGER.replace("=8", "=16")),
        phases(),
        phases(LARGER, "{start_step=5}"),
    ):
        said = command(*words("run", changed))
        assert said.status and "add one with start_step = 6" in said.err
    succeed(words("run", phases(larger, final), **with_c))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 9)


def test_a_source_that_waits_may_change_or_go_and_is_not_validated_on(words, tmp_path):
    more = "--validation.enable", "--validation.freq=1", "--validation.seq_len=4"
    more += ("--training.holdout=0.2",)
    succeed(words("unbroken", *more, a=1))
    assert "0 in every phase" in succeed(words("run", *more, "--training.steps=3", a=1, b=0)).err
    succeed(words("run", *more, "--training.steps=6", a=1, c=0))
    succeed(words("run", *more, a=1))
    for key in ("loss", "validation_loss"):
        ours, theirs = ([x[key] for x in metrics(tmp_path / run)] for run in ("run", "unbroken"))
        assert ours == theirs

    later = phases("{start_step=2, weights=[1, 1]}")
    succeed(words("read", later, "--training.steps=3", a=1, b=0))
    assert "source 2's content" in command(*words("read", later, a=1, c=0)).err


def test_a_change_that_a_phase_overrides_is_warned_of(words):
    succeed(words("run", phases(LONGER), "--training.steps=7"))
    said = succeed(words("run", phases(LONGER), "--training.local_batch_size=4"))
    assert "entry 1 of training.phases overrides training.local_batch_size" in said.err
    assert said.err.count("overrides") == 1


def test_a_branchs_phases_are_ordered_by_the_tokens_of_its_parent(words, tmp_path):
    succeed(words("parent", "--training.steps=4"))
    later = phases("{start_step=6, global_batch_size=4}", "{start_tokens=200, seq_len=8}")
    succeed(words("run", *branch_of(tmp_path / "parent"), later, "--training.global_batch_size=32"))
    assert [line["tokens"] for line in metrics(tmp_path / "run")] == [192, 208, 240, 272, 304]


def branch_of(checkpoint):
    return f"--checkpoint.initial_load_path={checkpoint}", "--checkpoint.no-initial-load-model-only"


def test_a_branch_keeps_each_sources_position_and_leaves_its_parent_alone(words, tmp_path):
    parent = rows_by_step(words("parent", "--checkpoint.interval=3"))
    files = {file: sha256(file) for file in (tmp_path / "parent").rglob("*") if file.is_file()}
    start = branch_of(tmp_path / "parent/checkpoint/step-3")
    succeed(words("same", *start))
    assert [x["loss"] for x in metrics(tmp_path / "same")] == [
        x["loss"] for x in metrics(tmp_path / "parent")
    ][3:]

    seen = rows_by_step(words("other", *start, "--training.steps=4", c=1, b=3))
    seen |= rows_by_step(words("other", *start, "--training.steps=5", c=1, b=3))
    assert firsts(seen, 100, 250) == firsts(parent, 100, 250)[3:]
    assert len(set(firsts(seen, 250, 272))) == 2
    # The source that the branch dropped comes back in a branch of that.
    seen = rows_by_step(words("again", *branch_of(tmp_path / "other"), "--training.steps=7", a=1))
    assert firsts(seen, 0, 100) == firsts(parent, 0, 100)[9:17]
    assert files == {f: sha256(f) for f in (tmp_path / "parent").rglob("*") if f.is_file()}


def test_a_branch_can_lengthen_the_context_but_not_change_the_seed(words, tmp_path):
    succeed(words("parent", "--training.steps=2"))
    start = *branch_of(tmp_path / "parent"), "--training.steps=3"
    succeed(words("long", *start, "--training.seq_len=16", "--model.args.rope_theta=5e5"))
    assert metrics(tmp_path / "long")[-1]["tokens"] == 2 * 16 + 64
    assert "debug.seed was 1 and is 2" in command(*words("seed", *start, "--debug.seed=2")).err


def test_lengths_in_tokens_count_through_phases_resumes_and_branches(words, tmp_path):
    more = [
        phases("{start_tokens=40, global_batch_size=8}"),
        "--training.steps=None",
        "--training.tokens=2e2",
    ]
    more += [
        "--lr_scheduler.warmup_steps=None",
        "--lr_scheduler.warmup_tokens=64",
        "--optimizer.lr=1e-3",
    ]
    more += ["--lr_scheduler.total_steps=None", "--lr_scheduler.decay_tokens=64"]
    said = succeed(words("run", *more), stop_in=5)
    assert "Phase 1: steps 4 to 8, 160 tokens" in said.out
    assert f"a.npy: 75.0% of rows, {30 / 24} epochs" in said.out
    succeed(words("run", *more))
    lines = metrics(tmp_path / "run")
    assert [line["tokens"] for line in lines] == [16, 32, 48, 80, 112, 144, 176, 208]
    assert [1e3 * line["lr"] for line in lines] == pytest.approx([0.25, 0.5, 0.75, 1, 1, 1, 1, 0.5])
    start = branch_of(tmp_path / "run/checkpoint/step-5")
    succeed(words("branch", *more, *start, phases(), "--training.global_batch_size=12"))
    assert [line["tokens"] for line in metrics(tmp_path / "branch")] == [160, 208]


def test_keep_every_keeps_its_multiples_and_each_phases_last_for_good(words, tmp_path):
    more = phases(LARGER, LONGER), "--checkpoint.interval=2", "--checkpoint.keep_latest_k=1"
    succeed(words("run", *more, "--checkpoint.keep_every=5"))
    assert names(tmp_path / "run") == ["step-3", "step-5", "step-6", "step-9"]
    succeed(words("run", *more, "--training.steps=11"))
    assert names(tmp_path / "run") == ["step-11", "step-3", "step-5", "step-6", "step-9"]
    assert command("export", tmp_path / "run", tmp_path / "hf").status == 0
    assert json.loads((tmp_path / "hf/config.json").read_text())["max_position_embeddings"] == 8


@pytest.mark.parametrize(
    ("word", "problem"),
    [
        (phases("{seq_len=8}"), "entry 1 of training.phases needs either a start_step or"),
        (phases(LONGER, LARGER), "entry 2 of training.phases starts at step 4"),
        (phases("{start_step=2, weights=[1]}"), "has 1 weight(s), and there are 2"),
        (phases("{start_step=2, weights=[0, 0]}"), "every weight in entry 1"),
        (phases("{start_step=2, batch=8}"), "in entry 1, batch"),
        (phases("{start_step=2, seq_len=128}"), "fewer than one row of 129"),
        ("--training.tokens=100", "training.steps and training.tokens give the same length"),
    ],
)
def test_a_bad_phase_is_refused_before_any_step(word, problem, words, tmp_path):
    said = command(*words("run", word))
    assert said.status and problem in said.err
    assert not (tmp_path / "run").exists()
