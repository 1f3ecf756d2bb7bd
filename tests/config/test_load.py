import io
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import command
from titanlite import load_config, plugins
from titanlite.cli import main
from titanlite.config import keys, load
from titanlite.config.render import reference
from titanlite.config.schema import Config
from titanlite.errors import UserError

ROOT = Path(__file__).parents[2]
SHIPPED = sorted((ROOT / "train_configs").glob("*.toml"))


@pytest.fixture
def toml(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "job.toml").write_bytes(text.encode(encoding))
        return tmp_path / "job.toml"

    return write


def values(config):
    return keys.flatten(config.model_dump())


def outcome(*arguments):
    """The config's values, or its error, so that a test holds whether a feature exists or not."""
    try:
        return values(load_config(*arguments))
    except UserError as error:
        return str(error)


@pytest.mark.parametrize(
    ("words", "key", "expected"),
    [
        ("--training.seq_len=7", "training.seq_len", 7),
        ("--training.seq_len 7", "training.seq_len", 7),
        ("--lr-scheduler.warmup-steps 7", "lr_scheduler.warmup_steps", 7),
        ("--training.local-batch_size=7", "training.local_batch_size", 7),
        ("--training.steps=1 --training.steps 2", "training.steps", 2),
        ("--training.steps=1e3", "training.steps", 1000),
        ("--training.global_batch_size=8 --training.global_batch_size -1", "training.global_batch_size", -1),
        ("--lr_scheduler.decay_ratio None", "lr_scheduler.decay_ratio", None),
        ("--optimizer.lr 1", "optimizer.lr", 1.0),
        ("--optimizer.name=adam", "optimizer.name", "Adam"),
        ("--optimizer.fused=false --optimizer.fused=None", "optimizer.implementation", "fused"),
        ("--job.description=12", "job.description", "12"),
        ("--job.description=a=b,c", "job.description", "a=b,c"),
        ("--model.args.n_layers 3", "model.args.n_layers", 3),
        ("--debug.deterministic", "debug.deterministic", True),
        ("--debug.deterministic --debug.seed=1", "debug.deterministic", True),
        ("--debug.deterministic=true", "debug.deterministic", True),
        ("--metrics.enable_tensorboard=false", "metrics.enable_tensorboard", False),
        ("--metrics.enable_tensorboard False", "metrics.enable_tensorboard", False),
        ("--metrics.no-enable-tensorboard", "metrics.enable_tensorboard", False),
        ("--training.batch_size=3 --training.local_batch_size=4", "training.local_batch_size", 4),
    ],
)  # fmt: skip
def test_flag_forms(words, key, expected):
    assert values(load_config(None, words.split()))[key] == expected


@pytest.mark.parametrize("words", ["=a,b", " a,b", " a b", '=["a","b"]'])
def test_list_flag_forms(words):
    flag = "--parallelism.pipeline_parallel_split_points"
    assert '= ["a", "b"]' in outcome(None, (flag + words).split())


@pytest.mark.parametrize("words", ["{}", "--job.config_file={}", "--job.config-file {}"])
def test_flags_beat_the_file_however_it_is_named(toml, words):
    file = toml("[training]\nsteps = 5\nseq_len = 6")
    config = load_config(None, ["--training.steps=9", *(w.format(file) for w in words.split())])
    assert (config.training.steps, config.training.seq_len) == (9, 6)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("training.batch_size = 3", "training.local_batch_size = 3"),
        ("training.compile = true", "compile.enable = true"),
        ("training.warmup_steps = 3", "lr_scheduler.warmup_steps = 3"),
        ("training.seed = 3", "debug.seed = 3"),
        ("training.deterministic = true", "debug.deterministic = true"),
        ("training.data_parallel_shard_degree = 2", "parallelism.data_parallel_shard_degree = 2"),
        ("training.tensor_parallel_degree = 2", "parallelism.tensor_parallel_degree = 2"),
        ("experimental.context_parallel_degree = 2", "parallelism.context_parallel_degree = 2"),
        ("lr_scheduler.lr_min = 0.1", "lr_scheduler.min_lr_factor = 0.1"),
        ("checkpoint.enable_checkpoint = true", "checkpoint.enable = true"),
        ("checkpoint.model_weights_only = true", "checkpoint.last_save_model_only = true"),
        ("checkpoint.last_save_model_weights_only = true", "checkpoint.last_save_model_only = true"),
        ("checkpoint.initial_load_model_weights_only = false", "checkpoint.initial_load_model_only = false"),
        ("model.tokenizer_path = 'a'", "model.hf_assets_path = 'a'"),
        ("float8.filter_fqns = ['a']", "quantize.linear.float8.filter_fqns = ['a']"),
        ("mx.filter_fqns = ['a']", "quantize.linear.mx.filter_fqns = ['a']"),
        ("float8.enable_float8_linear = true", "model.converters = ['quantize.linear.float8']"),
        ("float8.moe_fqns = ['a']", "quantize.grouped_mm.float8.fqns = ['a']"),
        ("float8.moe_fqns_prototype = ['a']", "quantize.grouped_mm.float8.fqns = ['a']"),
        ("job.print_args = true", "job.print_config = true"),
        ("optimizer.fused = false", "optimizer.implementation = 'foreach'"),
        ("metrics.enable_color_printing = false", "metrics.disable_color_printing = true"),
        ("metrics.rank_0_only = false", "metrics.save_for_all_ranks = true"),
    ],
)  # fmt: skip
def test_an_older_name_does_what_its_successor_does(toml, old, new):
    before, after, neither = (command("config", toml(text)) for text in (old, new, ""))
    assert after != neither
    assert "unknown key" not in after.err
    assert (before.status, before.out) == (after.status, after.out)
    assert before.err.replace(old.split()[0], new.split()[0]) == after.err


def test_the_older_float8_switch_merges_across_file_and_flags(toml):
    switch = "--float8.enable_float8_linear"
    assert outcome(toml(f"{switch[2:]} = true"), [f"{switch}=false"]) == values(Config())
    both = outcome(toml("model.converters = ['mx', 'quantize.linear.float8']"))
    assert outcome(toml("model.converters = ['mx']"), [switch]) == both
    assert "model.converters = 5" in outcome(toml("model.converters = 5"), [switch])


@pytest.mark.parametrize(
    "text",
    [
        "",
        "model.norm_type = 'rmsnorm'\ncheckpoint.interval_type = 'steps'",
        "job.use_for_integration_test = true",
        "fault_tolerance.enable = false",
    ],
)
def test_an_empty_file_and_harmless_keys_give_the_defaults(toml, text):
    assert load_config(toml(text)) == Config()


def test_hints_that_are_switched_on_share_one_notice(toml):
    text = "training.gc_debug = true\ncomm.trace_buf_size = 1\nactivation_checkpoint.debug = false"
    status, _, notice = command("config", toml(text))
    assert (status, notice.count("\n")) == (0, 1)
    assert notice.endswith("no effect here: training.gc_debug, comm.trace_buf_size.\n")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--fault_tolerance.enable", "fault_tolerance.enable = true: titanlite does not have"),
        ("--model.norm_type=layernorm", 'Set it to "rmsnorm"'),
        ("--training.steps=ten", 'training.steps = "ten": it should be a whole number'),
        ("--training.steps=1.5", "training.steps = 1.5: it should be a whole number"),
        ("--training.steps=true", "training.steps = true: it should be a whole number"),
        ("--training.batch_size=0", "training.batch_size = 0: it should be greater than 0"),
        ("--optimizer.lr=nan", "optimizer.lr = NaN: it should be a finite number"),
        ("--optimizer.name=SGD", "The choices are AdamW, Adam"),
        ("--optimizer.fused=1", "optimizer.fused = 1: it should be true or false"),
        ("--training.steps", "--training.steps needs a value"),
        ("--job.dump_folder=", "job.dump_folder is empty"),
        ("--model.args=3 --model.args.dim=32", "model.args = 3: it is a table"),
        ("--model.args.n_layer=3", "Did you mean n_layers?"),
        ("--model.name=lama3", "Did you mean llama3?"),
        ("--training.global_batch_size=0", "positive, or -1"),
        ("--activation_checkpoint.selective_ac_option=ops", '"op", "experts"'),
        ("--training.dtype=bfloat16 --training.mixed_precision_param=float32", "Remove one"),
        ("--profiling.enable_profiling --profiling.profile_freq=2", "at least 4"),
        ("absent.toml", "cannot read absent.toml"),
        ("training.steps=3", "Overrides look like --section.key=value"),
        ("a.toml b.toml", "unexpected argument 'b.toml'"),
        ("--job.config_file=a.toml b.toml", "two configs are given: b.toml, and a.toml"),
    ],
)
def test_a_mistake_gets_one_message_with_the_remedy(words, expected):
    status, out, err = command("config", *words.split())
    assert (status, out, err.count("error:")) == (2, "", 1)
    assert expected in err


def test_every_mistake_is_in_one_error_with_the_nearest_names(toml):
    file = toml("[training]\nseq_length = 1\nsteps = '5'\nlr = 1\n[fork]\nzzz = 1")
    assert outcome(file, ["--optimiser.beta1=0.5"]).splitlines() == [
        f"{file}: unknown key training.seq_length. Did you mean training.seq_len?",
        f"{file}: unknown key training.lr. Did you mean optimizer.lr?",
        f"{file}: unknown key fork.zzz. docs/config.md lists the keys. {plugins.HINT}",
        "command line: unknown key optimiser.beta1. Did you mean optimizer.beta1?",
        f'{file}: training.steps = "5": it should be a whole number. Remove the quotes.',
    ]


@pytest.mark.parametrize(
    ("text", "encoding", "expected"),
    [
        ("[training]\nbatch_size = 1\nlocal_batch_size = 2", "utf-8", "one setting, with two"),
        ("[debug]\ndeterministic = True", "utf-8", "line 2"),
        ("[debug]\nseed =\N{NO-BREAK SPACE}1", "utf-8", "Retype the no-break space"),
        ("[job]\ndescription = 'café'", "cp1252", "line 2: this is not UTF-8"),
    ],
)
def test_a_faulty_file_is_named_with_its_fault(toml, text, encoding, expected):
    assert "job.toml" in (message := outcome(toml(text, encoding)))
    assert expected in message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_loads_as_any_editor_saves_it(toml, encoding, newline):
    text = newline.join(["[Job]", "Description = 'Café'", "[LR-Scheduler]", "Decay-Type = 'SQRT'"])
    config = load_config(toml(text, encoding))
    assert (config.job.description, config.lr_scheduler.decay_type) == ("Café", "sqrt")


@pytest.mark.parametrize("file", [*SHIPPED, load.DEFAULT_JOB], ids=lambda file: file.stem)
def test_a_shipped_config_resolves_quietly_and_loads_back_as_printed(toml, file):
    more = ["--model.args.vocab_size=300000", '--job.description=a "b" \\ é']
    assert command("config", file)[::2] == (0, "")
    assert load_config(toml(command("config", file, *more).out)) == load_config(file, more)


def test_an_accent_prints_under_an_ascii_locale(monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["config", "--job.description=Zoë"]) == 0
    out.flush()
    assert "Zoë".encode() in out.buffer.getvalue()


def test_every_family_and_size_has_a_config():
    sizes = {"llama3": "8b 70b", "deepseek_v3": "16b 671b", "gpt_oss": "20b 120b"}
    wanted = {f"{name}_{size}" for name in sizes for size in ["debug", *sizes[name].split()]}
    assert wanted <= {file.stem for file in SHIPPED}


def test_the_reference_page_is_current():
    remedy = "Run: python -m titanlite.config.render > docs/config.md"
    assert (ROOT / "docs/config.md").read_text() == reference(), remedy


def test_help_lists_the_keys_without_importing_torch():
    words = [sys.executable, "-X", "importtime", "-m", "titanlite.train", "--help"]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "titanlite.cli" in imported
    assert "torch" not in imported
    assert all(f"--{key} " in done.stdout for key in keys.fields())
