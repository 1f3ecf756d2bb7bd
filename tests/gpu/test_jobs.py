"""Small whole jobs on dry GPUs, launched as a user would."""

import re

import pytest
from safetensors.torch import load_file

from tests.support.dry_jobs import assert_fast_kernels, assert_tuned, on_dry_gpu, record
from tests.support.jobs import FAMILIES, metrics
from tests.support.layouts import options
from tests.support.runs import job, train
from tests.support.shipped import plan_of
from titanlite import load_config
from titanlite.plan.startup import StepFit
from titanlite.tools import train as train_command

pytestmark = pytest.mark.dry_gpu

SHALLOW = "--model.args.n_layers=2"
EAGER = "--compile.no-enable"
SAVING = ["--checkpoint.enable", "--checkpoint.async_mode=async_with_pinned_mem"]
BF16_ERROR = 2**-8


def case(*values, in_ci):
    return pytest.param(*values, marks=[] if in_ci else [pytest.mark.full_size])


@pytest.mark.parametrize(
    ("family", "card"),
    [
        case(family, card, in_ci=(family, card) in (("gpt_oss", "h100"), ("deepseek_v3", "a100")))
        for card in ("h100", "a100", "b200", "rtx4090")
        for family in FAMILIES
    ],
)
def test_two_ranks_save_resume_export_and_follow_the_cpus_losses(family, card, tmp_path):
    def words(folder, *more):
        schedule = ["--training.steps=4", "--lr_scheduler.total_steps=4", "--checkpoint.interval=1"]
        schedule += ["--checkpoint.keep_latest_k=0"]
        return job(tmp_path / folder, SHALLOW, *SAVING, *schedule, *more, family=family)

    gpu, run = f"--card {card} --cards 2 --values --check-streams", tmp_path / "gpu"
    split = [] if family == "llama3" else ["--parallelism.expert_parallel_degree=2"]
    on_dry_gpu(gpu, "./run_train.sh", *words("gpu", *split, EAGER, "--training.steps=2"))
    # compile.enable is unset now, and the run keeps its setting.
    said = on_dry_gpu(gpu, "./run_train.sh", *words("gpu", *split, "--checkpoint.last_save_in_hf"))
    assert "Resuming from" in said and "Compiled: nothing" in said
    assert_fast_kernels(run, card)

    # A card draws other initial weights than a CPU, so the CPU takes over after the first step.
    start = f"--checkpoint.initial_load_path={run}/checkpoint/step-1"
    whole = "--checkpoint.initial_load_model_only=false"
    on_cpu = words("cpu", start, whole, "--checkpoint.last_save_in_hf")
    on_dry_gpu("", "python", "-m", "titanlite.train", *on_cpu, CUDA_VISIBLE_DEVICES="")
    assert "CPU" in record(tmp_path / "cpu")["devices"][0]
    losses, expected = ([line["loss"] for line in metrics(tmp_path / f)] for f in ("gpu", "cpu"))
    assert losses[1:] == pytest.approx(expected, rel=BF16_ERROR)
    assert losses[-1] < 0.98 * losses[0]
    exported, reference = (
        load_file(tmp_path / f / "checkpoint/step-4-hf/model-00001-of-00001.safetensors")
        for f in ("gpu", "cpu")
    )
    assert exported.keys() == reference.keys()
    for name, weight in reference.items():
        # Adam moves a weight by about the learning rate in each step, whatever its gradient's size.
        assert (exported[name] - weight).abs().mean() < load_config().optimizer.lr, name


def test_a_job_is_compiled_by_default_waits_once_a_step_and_peaks_as_planned(tmp_path):
    sizes = ["--model.args.n_layers=1", "--model.args.dim=1024", "--model.args.moe_inter_dim=1024"]
    sizes += ["--training.seq_len=8192", "--training.dataset_path=None"]
    sizes += ["--training.local_batch_size=4"]
    split = ["--parallelism.expert_parallel_degree=2", "--activation_checkpoint.mode=full"]
    words = job(tmp_path / "run", *sizes, *split, "--debug.no-deterministic")
    said = on_dry_gpu(f"--cards 2 --count {tmp_path / 'run'}", "./run_train.sh", *words)
    assert_tuned(tmp_path / "run", said)
    planned = plan_of(load_config(None, words), 2).peak_tensor_bytes / 2**30
    assert planned == pytest.approx(metrics(tmp_path / "run")[-1]["peak_memory_gib"], rel=0.05)


@pytest.mark.parametrize(
    ("family", "names", "compiled"),
    [
        case("deepseek_v3", "pipeline tensor tied", False, in_ci=True),
        case("deepseek_v3", "pipeline interleaved deep expert", True, in_ci=False),
        case("gpt_oss", "expert4 nodes second", False, in_ci=True),
        case("deepseek_v3", "expert4 nodes fp8_experts full", True, in_ci=False),
        case("deepseek_v3", "exact tensor", False, in_ci=False),
        case("gpt_oss", "tensor context op", True, in_ci=False),
        case("qwen3", "replicate expert fp8 experts", True, in_ci=False),
    ],
)
def test_other_layouts_order_their_streams(family, names, compiled, tmp_path):
    more = [*options(names), "--training.steps=2", *([] if compiled else [EAGER])]
    words = job(tmp_path / "run", SHALLOW, *more, family=family)
    said = on_dry_gpu("--cards 4 --check-streams", "./run_train.sh", *words)
    assert said.count(" 0 stream-order fault(s)") == 4
    assert ("Compiled: model and loss" in said) == compiled
    assert "eagerly" not in said


@pytest.mark.full_size
def test_a_collapsed_routers_replay_and_rounds_order_their_streams(tmp_path):
    plugin = tmp_path / "collapse.py"
    plugin.write_text(
        "from titanlite import extend\n"
        "class Collapse(extend.Callback):\n"
        "    def on_start(self, step):\n"
        "        for router in self.run.model.routers.values():\n"
        "            router.expert_bias[:2] += 9\n"
        "extend.register_callback('collapse', Collapse)\n"
    )
    more = f"--job.plugins={plugin}", "--training.callbacks=collapse", "--training.steps=2", EAGER
    split = "--parallelism.expert_parallel_degree=4", *options("nodes")
    words = job(tmp_path / "run", "--model.args.n_layers=1", *split, *more, family="gpt_oss")
    said = on_dry_gpu("--cards 4 --values --check-streams", "./run_train.sh", *words)
    assert said.count(" 0 stream-order fault(s)") == 4 and "Routing is so uneven" in said
    assert [line["replayed"] for line in metrics(tmp_path / "run")] == [True, False]


def test_a_small_job_keeps_weights_and_gradients_and_orders_its_streams(tmp_path):
    rounds = "--training.global_batch_size=4", "--training.local_batch_size=1"
    more = (
        "--debug.no-deterministic",
        "--training.steps=2",
        "--parallelism.expert_parallel_degree=2",
    )
    words = job(tmp_path / "run", SHALLOW, EAGER, *rounds, *more)
    said = on_dry_gpu("--cards 2 --check-streams", "./run_train.sh", *words)
    assert said.count(" 0 stream-order fault(s)") == 2
    assert record(tmp_path / "run")["keeps"] == ["weights", "gradients"]
    assert set(record(tmp_path / "run")["kernel_milliseconds"]["attention"]) > {"cudnn", "triton"}


def test_blackwells_formats_agree_with_their_emulation_and_add_no_wait():
    chosen = ["python", "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "mxfp8"]
    values = on_dry_gpu("--card b200 --values", *chosen, "-m", "cuda", "tests/ops/test_quantize.py")
    counts = on_dry_gpu(
        "--card b200", *chosen, "tests/gpu/test_waits.py", "tests/gpu/test_memory.py"
    )
    assert "2 passed" in values and "3 passed" in counts


def test_cards_with_an_old_driver_are_an_error(tmp_path):
    said = on_dry_gpu("--cards 8 --old-driver", "./run_train.sh", *job(tmp_path / "run"), status=2)
    assert "has 8 NVIDIA GPU(s)" in said and "Update the driver" in said
    assert "Traceback" not in said


def test_a_users_allocator_settings_stay_and_waits_for_memory_are_reported(tmp_path):
    script = tmp_path / "crowded.py"
    script.write_text(
        "import sys, torch\n"
        "from titanlite import cli\n"
        "from titanlite.train import loop\n"
        "def crowded(*args, step=loop.train_step):\n"
        "    with torch.cuda.stream(torch.cuda.Stream()):  # Each has a cache of its own.\n"
        "        torch.empty(50 * 2**30, dtype=torch.uint8, device='cuda')\n"
        "    return step(*args)\n"
        "loop.train_step = crowded\n"
        "sys.exit(cli.main(['train', *sys.argv[1:]]))\n"
    )
    words, setting = job(tmp_path / "run", EAGER), "max_split_size_mb:512"
    said = on_dry_gpu("", "python", script, *words, PYTORCH_CUDA_ALLOC_CONF=setting)
    assert record(tmp_path / "run")["allocator"] == setting
    assert [line["allocator_waits"] for line in metrics(tmp_path / "run")] == [0, 1, 1]
    assert "Step 2 waited 1 time(s) for the allocator" in said
    assert "add expandable_segments:True" in said


def test_without_a_c_compiler_the_default_runs_eagerly_and_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    said = train(tmp_path / "run")
    assert "runs eagerly" in said.err and "no-such-compiler is not there" in said.err
    assert record(tmp_path / "run")["kernels"]["experts"] == "grouped_mm"


def test_cuda_graphs_report_the_memory_of_their_own_pool(tmp_path):
    train(tmp_path / "run", "--model.args.n_layers=1", EAGER, *SAVING, family="llama3")
    generate = ["generate", tmp_path / "run", "--prompt=a", "--temperature=0", "--cuda-graphs"]
    said = on_dry_gpu("", "python", "-m", "titanlite", *generate, "--max-new-tokens=2")
    pool, total = map(int, re.search(r"hold (\S+) MiB of the (\S+) MiB", said).groups())
    assert 0 < pool < total


def test_a_job_that_is_planned_to_fit_only_eagerly_runs_so(tmp_path, monkeypatch):
    monkeypatch.setattr(train_command, "check_step_fits", lambda *_: StepFit("", False, keeps=()))
    said = train(tmp_path / "run", "--compile.backend=eager", family="llama3")
    assert "runs eagerly" in said.err and "Compiled: nothing" in said.out
