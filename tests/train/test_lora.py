import json
import shutil
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from tests.support.hugging_face import (
    FAMILY_OF,
    TOKENS,
    assert_same_logits,
    exported,
    from_folder,
    random_model,
)
from tests.support.jobs import (
    FAMILIES,
    assert_same_training,
    flags,
    make_state,
    metrics,
    observe,
    random_batch,
    relative_gap,
)
from tests.support.models import parity_config, random_tokens, randomize
from tests.support.quantized import converters
from tests.support.ranks import on_ranks
from tests.support.runs import TEXT, command
from tests.support.saves import assert_same_run, saving, succeed, tensors
from titanlite import load_config, load_model
from titanlite.config.schema import Lora
from titanlite.nn.decoder import Decoder
from titanlite.parallel.shards import locate
from titanlite.train.step import train_step
from titanlite.transforms.lora import add_adapters

LORA = ["--lora.rank=3", "--lora.alpha=6"]
SHALLOW = "--model.args.n_layers=2"
HALVES = "--training.local_batch_size=4"
SPLIT = "--parallelism.expert_parallel_degree=2 --parallelism.expert_capacity_factor=4"


def adapted(shape, weights, rank=3, alpha=6):
    with torch.device("meta"):
        model = Decoder(shape)
    add_adapters(model, Lora(rank=rank, alpha=alpha), torch.float32)
    model.to_empty(device="cpu")
    assert not randomize(model, 0).load_state_dict(weights, strict=False).unexpected_keys
    return model


@pytest.mark.parametrize("case", ["llama_tied", "deepseek_v3", "gpt_oss"])
def test_gradients_are_autograds_through_the_merged_weights(case):
    shape, tokens, labels = parity_config(case)[1], random_tokens(2, 9), random_tokens(2, 9, 1)
    model = adapted(shape, {})
    state = model.state_dict(keep_vars=True)
    merged = {name: t for name, t in state.items() if "_lora_" not in name}
    trained = [t for t in state.values() if t.requires_grad]
    assert len(trained) == len(state) - len(merged)
    for tensor in trained:
        tensor.data /= 3  # Adapters that outweigh their base saturate the attention.
    for name in merged:
        if f"{name}_lora_a" in state:
            merged[name] = merged[name] + 2 * state[f"{name}_lora_b"] @ state[f"{name}_lora_a"]
    loss = model(tokens, labels)
    expected = torch.func.functional_call(Decoder(shape), merged, (tokens, labels))
    assert_close(loss, expected)
    gradients = (torch.autograd.grad(each, trained) for each in (loss, expected))
    assert max(map(relative_gap, *gradients)) < 1e-5


@pytest.mark.parametrize(
    ("family", "more"), [*((family, []) for family in FAMILIES), ("gpt_oss", converters("mxfp8"))]
)
def test_at_step_0_the_model_is_its_base(family, more):
    words = flags(family, SHALLOW, *more)
    assert observe(1, words + LORA, 1).losses == observe(1, words, 1).losses


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ("wo,layers.0.feed_forward.w2", "0.attention.wo 0.feed_forward.w2 1.attention.wo"),
        ("experts", "1.moe.experts"),
        ("shared_experts.w1", "1.moe.shared_experts.w1"),
    ],
)
def test_a_target_is_a_whole_part_of_a_name(targets, expected):
    words = flags("deepseek_v3", SHALLOW, *LORA, f"--lora.targets={targets}")
    owners = {name.rpartition(".")[0] for name in observe(1, words, 0).gradients}
    assert owners == {f"layers.{name}" for name in expected.split()}


@torch.no_grad()
def start_off_zero(state):
    """While b is zero, so is the gradient of a."""
    for name, weight in state.optimizer.parameters.items():
        local, region = locate(weight)
        if name.endswith("_b"):
            values = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
            local.copy_(values[region] / 20)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "targets", "words"),
    [
        ("gpt_oss", "attention,experts", "--activation_checkpoint.mode=full"),
        ("deepseek_v3", "attention,feed_forward,moe", SPLIT),
        ("qwen3", "layers.1.moe", f"{SPLIT} --activation_checkpoint.mode=full"),
        ("qwen3", "layers.0.attention.wv", SPLIT),
    ],
)
def test_two_ranks_train_the_adapters_as_one_process_does(family, targets, words):
    common = flags(family, SHALLOW, *LORA, f"--lora.targets={targets}")
    actual = observe(2, [*common, HALVES, *words.split()], 2, start_off_zero)
    assert_same_training(actual, observe(1, common, 2, start_off_zero))


def one_step(words):
    """What changed, what has moments, the adapters' size, and how many numbers FSDP reduced."""
    config = load_config(None, words)
    state = make_state(config)
    start_off_zero(state)
    tensors_of = state.model.state_dict
    before = {name: locate(t)[0].clone() for name, t in tensors_of().items()}
    name = next(n for n in ("reduce_scatter_single", "reduce_scatter_tensor") if hasattr(dist, n))
    with mock.patch.object(dist, name, wraps=getattr(dist, name)) as reduce:
        train_step(state, random_batch(config, state.world, 1), 0.01, {})
    changed = {
        name for name, t in tensors_of().items() if not torch.equal(locate(t)[0], before[name])
    }
    sizes = {name: t.numel() for name, t in tensors_of().items() if "_lora_" in name}
    reduced = sum(call.kwargs["input"].numel() for call in reduce.call_args_list)
    dtypes = {("_lora_" in name, p.dtype) for name, p in state.model.named_parameters()}
    (optimizer,) = state.optimizer.inner
    with_state = {name for name, p in state.model.named_parameters() if p in optimizer.state}
    return changed, with_state, sizes, reduced, dtypes


@pytest.mark.parametrize("rate", [None, 0.01])
def test_only_adapters_change_hold_state_and_are_reduced(rate):
    words = [SHALLOW, HALVES, "--lora.rank=4", "--training.mixed_precision_param=bfloat16"]
    words = flags("deepseek_v3", *words, f"--moe.bias_update_rate={rate}")
    for changed, with_state, sizes, reduced, dtypes in on_ranks(2, one_step, words):
        assert changed == set(sizes) | ({"layers.1.moe.router.expert_bias"} if rate else set())
        assert with_state == set(sizes)
        assert reduced == sum(sizes.values())
        assert dtypes == {(True, torch.float32), (False, torch.bfloat16)}


def tuning(folder, model_type, *more, steps=2):
    """The words of a command that adapts a random transformers model, saved beside `folder`."""
    base, text = folder.parent / "base", folder.parent / "text.txt"
    if not base.exists():
        random_model(model_type).save_pretrained(base)
        text.write_text(TEXT)
    keys = {
        "job.dump_folder": folder,
        "job.sample_prompt": None,
        "model.name": FAMILY_OF.get(model_type, model_type),
        "model.flavor": base,
        "checkpoint.initial_load_path": base,
        "checkpoint.interval": 2,
        "training.dataset_path": text,
        "training.seq_len": 16,
        "training.local_batch_size": 4,
        "training.steps": steps,
        "optimizer.lr": 0.02,
        "lr_scheduler.warmup_steps": 0,
        "lr_scheduler.total_steps": 12,
        "validation.enable": False,
        "metrics.enable_tensorboard": False,
        "debug.deterministic": True,
        "debug.seed": 1,
    }
    return ["train", *(f"--{key}={value}" for key, value in keys.items()), *LORA, *more]


def refusal(*words):
    said = command(*words)
    assert said.status == 2, said.err
    return " ".join(said.err.split())


@pytest.mark.parametrize(("ranks", "more"), [(1, ""), (2, f"{SPLIT} --moe.bias_update_rate=0.01")])
def test_a_checkpoint_holds_the_adapters_and_resumes_bit_for_bit(tmp_path, ranks, more):
    for name, steps in (("unbroken", 4), ("run", 2), ("run", 4)):
        succeed(tuning(tmp_path / name, "deepseek_v3", *more.split(), steps=steps), ranks)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 4)
    others = [name for name in tensors(tmp_path / "run", 4) if "_lora_" not in name]
    assert others == ["model.layers.1.moe.router.expert_bias"]


def test_other_adapters_or_a_changed_base_are_refused(tmp_path):
    run = tmp_path / "run"
    succeed(tuning(run, "llama"))
    again = tuning(run, "llama", steps=4)
    assert "lora rank was 3 and is 4" in refusal(*again, "--lora.rank=4")
    assert "It could match attention.wo" in refusal(
        *tuning(tmp_path / "other", "llama", "--lora.targets=q_proj")
    )
    assert "needs weights to adapt" in refusal(
        *tuning(tmp_path / "other", "llama", "--checkpoint.initial_load_path=None")
    )
    changed = random_model("llama")
    changed.model.norm.weight.data[0] += 1e-3
    changed.save_pretrained(tmp_path / "base")
    assert "holds other weights" in refusal(*again)
    assert "holds other weights" in refusal("export", run, tmp_path / "out")
    shutil.rmtree(tmp_path / "base")
    assert "is not there" in refusal("export", run, tmp_path / "out")


def as_trained(run, base, step=2, **lora):
    """The model that the run had, with its adapters beside the weights and not merged."""
    base = load_model(base)
    saved = tensors(run, step).items()
    own = {name.removeprefix("model."): t for name, t in saved if name.startswith("model.")}
    return adapted(base.config, base.state_dict() | own, **lora)


def test_a_run_of_ours_can_be_the_base_in_8_bits_and_can_move(tmp_path):
    run, words = tmp_path / "run", [SHALLOW, *converters("mxfp8")]
    succeed(saving(tmp_path / "base", *words, steps=2))
    start = "--checkpoint.initial_load_path"
    succeed(saving(run, *words, *LORA, f"{start}={tmp_path / 'base'}", steps=2))
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    succeed(saving(run, *words, *LORA, f"{start}={moved}", steps=4))
    assert_close(load_model(run)(TOKENS), as_trained(run, moved, 4)(TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "model_type", ["deepseek_v2", "deepseek_v3", "gpt_oss", "qwen3_moe", "mixtral", "qwen3_next"]
)
def test_the_merged_export_and_the_peft_adapter_give_the_trained_logits(tmp_path, model_type):
    run, base = tmp_path / "run", tmp_path / "base"
    succeed(tuning(run, model_type))
    ours = as_trained(run, base)
    assert relative_gap(ours(TOKENS), load_model(base)(TOKENS)) > 0.05
    assert_same_logits(ours, from_folder(exported(run, tmp_path / "merged", "--dtype=float32")))
    adapter = exported(run, tmp_path / "adapter", "--adapter", "--dtype=float32")
    theirs = peft.PeftModel.from_pretrained(from_folder(base), adapter)
    assert_same_logits(ours, theirs)
    assert_same_logits(load_model(adapter), theirs)


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [
        ("llama", "wq,layers.1.feed_forward"),
        ("qwen3_moe", "layers.1.moe"),
        ("qwen3_5_text", "in_v,in_q,in_a"),
    ],
)
def test_eval_and_generate_take_the_run_the_merged_model_or_the_adapter(
    tmp_path, model_type, targets
):
    run = tmp_path / "run"
    succeed(tuning(run, model_type, f"--lora.targets={targets}"))
    merged = exported(run, tmp_path / "merged", "--dtype=float32")
    adapter = exported(run, tmp_path / "adapter", "--adapter", "--dtype=float32")
    theirs = peft.PeftModel.from_pretrained(from_folder(tmp_path / "base"), adapter)
    assert_same_logits(load_model(run), theirs)
    (tmp_path / "short.txt").write_text(TEXT[:100])
    found = set()
    for model in (run, merged, adapter):
        said = command("eval", model, tmp_path / "short.txt", "--json", "--seq-len=16")
        assert said.status == 0, said.err
        text = command("generate", model, "--prompt=3", "--temperature=0", "--max-new-tokens=4")
        found.add((json.loads(said.out)["loss"], text.out, text.status))
    assert len(found) == 1 and found.pop()[2] == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [("--moe.bias_update_rate=0.1", "has moved"), ("--model.args.rope_theta=50", "rope_theta")],
)
def test_what_a_peft_adapter_cannot_hold_is_refused_and_can_be_merged(tmp_path, words, message):
    run = tmp_path / "run"
    succeed(tuning(run, "deepseek_v3", "--lora.targets=attention", words))
    assert message in refusal("export", run, tmp_path / "out", "--adapter")
    assert_same_logits(
        load_model(run), from_folder(exported(run, tmp_path / "out", "--dtype=float32"))
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_rslora": True}, None),
        ({}, None),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"modules_to_save": ["lm_head"]}, "not an adapter of a linear layer"),
    ],
)
def test_an_adapter_that_peft_wrote_is_read_or_refused(tmp_path, options, message):
    random_model("llama" if options else "qwen3_5_text").save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(
        r=4, target_modules="all-linear", **{"init_lora_weights": False} | options
    )
    theirs = peft.get_peft_model(from_folder(tmp_path / "base"), config)
    theirs.save_pretrained(tmp_path / "adapter")
    if message:
        assert message in refusal("export", tmp_path / "adapter", tmp_path / "out")
    else:
        assert_same_logits(load_model(tmp_path / "adapter"), theirs)


@pytest.mark.slow
def test_the_example_adapts_smollm_and_both_exports_give_its_logits(tmp_path):
    name, run, text = "HuggingFaceTB/SmolLM2-135M", tmp_path / "run", tmp_path / "text.txt"
    text.write_text("The river rises in the hills to the north, and reaches the sea. " * 8)
    config = Path(__file__).parents[2] / "train_configs/smollm2_135m_lora.toml"
    short = "--training.seq_len=15 --training.local_batch_size=1 --training.steps=3"
    short += " --training.holdout=0 --lr_scheduler.warmup_steps=0"
    own = f"--job.dump_folder={run}", f"--training.dataset_path={text}"
    succeed(["train", config, *own, *short.split()])
    losses = [line["loss"] for line in metrics(run)]
    assert losses[-1] < losses[0] - 0.3 < 6
    with torch.no_grad():
        tokens = TOKENS[:1, :12] + 300
        ours = as_trained(run, name, 3, rank=8, alpha=16)(tokens)
        merged = from_folder(exported(run, tmp_path / "merged"))
        adapter = exported(run, tmp_path / "adapter", "--adapter")
        theirs = peft.PeftModel.from_pretrained(from_folder(name), adapter)
        for logits in (merged(tokens).logits, theirs(tokens).logits):
            assert relative_gap(logits, ours) < 1e-4
            # At the first position fp32's rounding alone exceeds this bound.
            assert_close(logits[:, 1:], ours[:, 1:], atol=1e-4, rtol=0)
        with theirs.disable_adapter():
            assert relative_gap(theirs(tokens).logits, ours) > 1e-2
    shutil.rmtree(tmp_path / "merged")
