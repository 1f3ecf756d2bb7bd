"""Every key changes something, or says that it does not. A new key needs a line in KEYS."""

import base64
import functools
import gc
import json
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from tests.support.jobs import SMALL, metrics
from tests.support.runs import command, job, train
from titanlite.config import keys

SECTIONS = (
    "job model moe optimizer lr_scheduler training activation_checkpoint metrics profiling debug"
)
PROFILE = "--profiling.enable_profiling --profiling.profile_freq=3 --profiling.profiler_warmup=1"
DECAY = "--lr_scheduler.decay_ratio=1 --training.steps=4"
ANY_FAMILY = " ".join(f"--model.args.{name}=None" for name in SMALL["gpt_oss"])
SELECTIVE = "--activation_checkpoint.mode=selective"


class Changes(NamedTuple):
    """Two runs with the flags `given` differ in what `seen` returns when one sets the key."""

    value: object
    seen: Callable
    given: str = ""


class Idle(NamedTuple):
    """In a job where the key can do nothing, a notice names it."""

    value: object


def losses(run):
    return [line["loss"] for line in metrics(run.folder)]


def files(run):
    return sorted(path.name for path in run.folder.iterdir())


def forwards(run):
    return len(run.forwards)


def says(text):
    return lambda run: run.output.count(text)


def operators(run):
    (trace,) = run.folder.glob("profile_traces/*/*.json")
    events = json.loads(trace.read_text())["traceEvents"]
    return Counter(event["name"] for event in events if event.get("cat") == "cpu_op")


def traces(run):
    return sorted(path.name for path in run.folder.glob("profile_traces/*"))


# A string is the test file that covers the key.

RECORDS = "--training.dataset_path={}/records.jsonl"

KEYS = {
    "job.dump_folder": Changes("{}/elsewhere", lambda run: run.folder.exists()),
    "job.description": Changes("ablation", says("ablation")),
    "job.print_config": Changes(True, says("[optimizer]")),
    "job.save_config_file": Changes("saved.json", files),
    "model.name": Changes("llama3", losses, ANY_FAMILY),
    "model.flavor": Changes("debugmodel", losses),
    "model.args.n_layers": Changes(1, losses),
    "model.hf_assets_path": Changes("{}/reversed.model", losses, "--model.args.vocab_size=1024"),
    "model.print_after_conversion": Changes(True, says("tok_embeddings")),
    "moe.bias_update_rate": Changes(0.5, losses),
    "moe.aux_loss_coeff": Changes(1, losses),
    "moe.z_loss_coeff": Changes(1, losses),
    "moe.aux_loss_scope": Changes("global_batch", losses),
    "optimizer.groups": Changes("[{{match='norm',lr_scale=0}}]", losses),
    "optimizer.momentum": Changes(0.5, losses, "--optimizer.name=Muon"),
    "optimizer.moment_dtype": Changes("bfloat16", losses),
    "optimizer.qk_clip": Changes(0.1, losses),
    "lr_scheduler.warmup_tokens": "tests/train/test_phases.py",
    "lr_scheduler.decay_tokens": "tests/train/test_phases.py",
    "training.tokens": "tests/train/test_phases.py",
    "training.phases": Changes("[{{start_step=2,seq_len=8}}]", losses),
    "training.z_loss_coeff": Changes(0.1, losses),
    "training.mtp_loss_coeff": Changes(1, losses, "--model.args.mtp_layers=1"),
    "training.example_fields": Changes("title,text", losses, RECORDS),
    "training.pack_examples": Changes(
        True, losses, f"{RECORDS} --training.example_fields=title,text --training.seq_len=64"
    ),
    "optimizer.name": Changes("Adam", losses),
    "optimizer.lr": Changes(0.01, losses),
    "optimizer.beta1": Changes(0.5, losses),
    "optimizer.beta2": Changes(0.5, losses),
    "optimizer.eps": Changes(0.01, losses),
    "optimizer.weight_decay": Changes(1, losses),
    "optimizer.implementation": Changes("for-loop", operators, PROFILE),
    "lr_scheduler.warmup_steps": Changes(2, losses),
    "lr_scheduler.total_steps": Changes(2, losses, DECAY),
    "lr_scheduler.decay_ratio": Changes(0, losses, DECAY),
    "lr_scheduler.decay_type": Changes("sqrt", losses, DECAY),
    "lr_scheduler.min_lr_factor": Changes(0.5, losses, DECAY),
    "training.dataset": Changes("c4_test", says("c4_test"), "--training.dataset_path=None"),
    "training.dataset_path": Changes("{}/other.txt", losses),
    "job.plugins": "tests/plugins/test_loading.py",
    "lr_scheduler.name": "tests/plugins/test_training_parts.py",
    "training.extra_losses": "tests/plugins/test_training_parts.py",
    "training.callbacks": "tests/plugins/test_training_parts.py",
    "job.time_limit_minutes": "tests/train/test_stopping.py",
    "job.sample_prompt": Changes("Once upon", says("Once upon"), "--checkpoint.enable"),
    "model.converters": Changes("quantize.linear.float8", losses),
    "training.sources": Changes(
        '[{{dataset_path="{}/other.txt"}}]', losses, "--training.dataset_path=None"
    ),
    "training.text_field": Changes("title", losses, RECORDS),
    "training.input_format": Changes("text", losses, RECORDS),
    "training.token_dtype": Changes("uint32", says("token_dtype applies")),
    "training.skip_bad_lines": "tests/config/test_effects.py",
    "training.holdout": "tests/train/test_validation.py",
    "training.data_cache": "tests/data/test_corpus.py",
    "training.skip_rows": Changes("3-5", losses),
    "job.stop_step": Changes(2, losses),
    "metrics.layer_stats_freq": Changes(1, files),
    "training.spike_factor": "tests/train/test_guard.py",
    "training.spike_window": "tests/train/test_guard.py",
    "training.max_skipped_steps": "tests/train/test_guard.py",
    "training.local_batch_size": Changes(4, forwards),
    "training.global_batch_size": Changes(16, losses),
    "training.seq_len": Changes(8, losses),
    "training.steps": Changes(2, losses),
    "training.max_norm": Changes(1e-6, losses),
    "training.dtype": Changes("bfloat16", losses, "--training.mixed_precision_param=bfloat16"),
    "training.mixed_precision_param": Changes("bfloat16", losses),
    "training.enable_cpu_offload": Idle(True),
    "training.workspace_mib": Changes(0.05, operators, PROFILE),
    "training.gc_freq": Changes(1, lambda run: run.collections),
    "activation_checkpoint.mode": Changes("full", forwards),
    "activation_checkpoint.selective_ac_option": Changes(1, forwards, SELECTIVE),
    "metrics.log_freq": Changes(1, says("grad_norm")),
    "metrics.enable_tensorboard": Changes(True, files),
    "metrics.save_tb_folder": Changes("board", files, "--metrics.enable_tensorboard"),
    "metrics.save_for_all_ranks": "tests/train/test_records.py",
    "metrics.enable_wandb": "tests/train/test_records.py",
    "metrics.disable_color_printing": "tests/train/test_records.py",
    "profiling.enable_profiling": Changes(False, files, PROFILE),
    "profiling.save_traces_folder": Changes("traces", files, PROFILE),
    "profiling.profile_freq": Changes(2, traces, PROFILE),
    "profiling.profiler_warmup": Changes(2, lambda run: sum(run.warming), PROFILE),
    "profiling.profiler_active": Changes(2, operators, PROFILE),
    "profiling.enable_memory_snapshot": Idle(True),
    "profiling.save_memory_snapshot_folder": Idle("snapshots"),
    "debug.seed": Changes(2, losses),
    "debug.deterministic": Changes(False, lambda run: set(run.forwards)),
    "debug.deterministic_warn_only": Changes(True, lambda run: set(run.forwards)),
    "debug.layout_invariant": "tests/train/test_invariant_runs.py",
    "debug.moe_force_load_balance": Changes(True, losses),
}


def rows(kind):
    return [key for key, row in KEYS.items() if isinstance(row, kind)]


@pytest.fixture(scope="module")
def watch(tmp_path_factory):
    """Run a job once on the CPU, and return what could be seen of it."""
    home = tmp_path_factory.mktemp("effects")
    (home / "other.txt").write_text("Some other words. " * 200)
    (home / "records.jsonl").write_text('{"text": "Some words.", "title": "A title"}\n' * 200)
    ranks = (f"{base64.b64encode(bytes([255 - n])).decode()} {n}\n" for n in range(256))
    (home / "reversed.model").write_text("".join(ranks))
    (home / "tokenizer_config.json").write_text('{"pat_str": "llama3"}')

    @functools.cache
    def run(*words):
        folder, modes = home / f"run-{run.cache_info().misses}", []
        with (
            torch.nn.modules.module.register_module_forward_pre_hook(
                lambda *_: modes.append(torch.get_deterministic_debug_mode())
            ),
            mock.patch("torch.cuda.is_available", return_value=False),
            mock.patch("gc.collect", wraps=gc.collect) as collect,
            mock.patch("torch.profiler.schedule", wraps=torch.profiler.schedule) as schedule,
        ):
            said = train(folder, *(word.format(home) for word in words))
        return SimpleNamespace(
            folder=folder,
            output=said.out + said.err,
            forwards=modes,
            collections=collect.call_count,
            warming=[call.kwargs["warmup"] for call in schedule.call_args_list],
        )

    return run


def test_the_table_has_every_key():
    wanted = {key for key in keys.fields() if key.partition(".")[0] in SECTIONS.split()}
    assert wanted - KEYS.keys() == {"model.args"}


@pytest.mark.parametrize("key", rows(Changes))
def test_key_changes_the_run(watch, key):
    value, seen, given = KEYS[key]
    assert seen(watch(*given.split(), f"--{key}={value}")) != seen(watch(*given.split()))


@pytest.mark.parametrize("seen", [losses, files, forwards, operators, traces])
def test_an_unchanged_job_looks_the_same(watch, seen):
    assert seen(watch(*PROFILE.split(), "--debug.seed=1")) == seen(watch(*PROFILE.split()))


@pytest.mark.parametrize("key", rows(Idle))
def test_key_says_that_it_does_nothing(watch, key):
    output = watch(f"--{key}={KEYS[key].value}").output
    assert key in output.partition("do nothing in this job")[2].partition("\n")[0]
    assert key not in watch().output


def test_keys_of_features_that_are_off_share_one_notice(tmp_path):
    idle = {
        "moe.z_loss_coeff": 1,
        "debug.moe_force_load_balance": True,
        "debug.deterministic_warn_only": True,
        "activation_checkpoint.selective_ac_option": "op",
        "metrics.save_tb_folder": "board",
        "metrics.save_for_all_ranks": True,
        "profiling.profile_freq": 5,
        "comm.train_timeout_seconds": 500,
    }
    words = [f"--{key}={value}" for key, value in idle.items()]
    said = train(tmp_path / "run", "--debug.no-deterministic", *words, family="llama3")
    (notice,) = (line for line in said.err.splitlines() if "do nothing" in line)
    assert [key for key in idle if key not in notice] == []


@pytest.mark.parametrize(
    ("word", "given"),
    [
        ("--training.dataset=c4", ""),
        ("--lr_scheduler.decay_type=cosine", "--lr_scheduler.decay_ratio=0"),
        ("--lr_scheduler.min_lr_factor=0.5", "--lr_scheduler.decay_ratio=0"),
        ("--profiling.enable_profiling=true", "--profiling.profile_freq=50"),
        ("--profiling.save_memory_snapshot_folder=a", "--profiling.enable_memory_snapshot"),
    ],
)
def test_a_key_that_another_overrules_says_so(watch, word, given):
    notice = watch(*given.split(), word).output.partition("do nothing in this job")[2]
    assert word[2:].partition("=")[0] in notice.partition("\n")[0]


def test_training_skips_a_bad_line_only_when_asked(tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"text": "Some words."}\n' * 200 + "{broken\n")
    data = f"--training.dataset_path={tmp_path / 'bad.jsonl'}"
    assert "bad.jsonl, line 201" in command("train", *job(tmp_path / "a", data)).err
    assert "1 bad line(s)" in train(tmp_path / "b", data, "--training.skip_bad_lines").err
