import itertools
import json
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.hugging_face import (
    FAMILY_OF,
    MODEL_TYPES,
    assert_same_logits,
    assert_same_model,
    random_model,
)
from tests.support.jobs import make_state, whole
from tests.support.ranks import on_ranks
from tests.support.runs import command, job
from titanlite import load_config, load_model
from titanlite.checkpoint.hf_files import HfTensors
from titanlite.checkpoint.weights import WeightSource
from titanlite.errors import UserError
from titanlite.train.resume import ResumePlan

SQUARE = {"intermediate_size": 32, "moe_intermediate_size": 32, "num_key_value_heads": 4}


def starting_from(weights, shape, model_type):
    return [
        f"--model.name={FAMILY_OF.get(model_type, model_type)}",
        f"--model.flavor={shape}",
        f"--checkpoint.initial_load_path={weights}",
        f"--job.dump_folder={shape}-run",
        "--checkpoint.enable",
    ]


def initial_load(words):
    """Return the whole model as the ranks loaded it, and the values that this one read."""
    config, counts, read = load_config(None, words), [], HfTensors.read

    def counting(self, name, region):
        counts.append((part := read(self, name, region)).numel())
        return part

    state = make_state(config)
    with mock.patch.object(HfTensors, "read", counting):
        ResumePlan(state.job, state.world).load_weights(state.model)
    return {name: whole(t) for name, t in state.model.state_dict().items()}, sum(counts)


def edit(folder, tensors=None, **config):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    if tensors is not None:
        save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("square", [False, True])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_we_compute_what_transformers_saved(tmp_path, model_type, square):
    changes = SQUARE | {"tie_word_embeddings": True} if square else {}
    if square and "deepseek" not in model_type:
        changes["head_dim"] = 8
    theirs = random_model(model_type, **changes)
    theirs.save_pretrained(tmp_path, max_shard_size="50KB")
    assert_same_model(tmp_path, theirs)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "qwen3_moe"])
def test_experts_saved_as_one_tensor_load_too(tmp_path, model_type):
    theirs = random_model(model_type)
    theirs.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_same_logits(load_model(tmp_path), theirs)


@pytest.mark.parametrize(
    ("model_type", "ranks", "changes"),
    [
        ("llama", 2, {}),
        ("deepseek_v3", 2, {}),
        ("gpt_oss", 4, {}),
        # With more ranks than experts, each rank holds some rows of every expert.
        ("gpt_oss", 4, {"num_local_experts": 3, "num_experts_per_tok": 2}),
        ("qwen3_moe", 4, {"num_experts": 3, "num_experts_per_tok": 2}),
    ],
)
def test_each_rank_reads_its_part_of_the_same_model(tmp_path, model_type, ranks, changes):
    random_model(model_type, **changes).save_pretrained(folder := tmp_path / "hf")
    expected = load_model(folder).state_dict()
    total = sum(tensor.numel() for tensor in expected.values())
    # Rows of gate and up that alternate are read in pairs.
    slack = 1.5 if "num_local_experts" in changes else 1.05
    for loaded, read in on_ranks(ranks, initial_load, starting_from(folder, folder, model_type)):
        assert_close(loaded, expected, atol=0, rtol=0)
        assert 0 < read < slack * total / ranks


def assert_loads_alone_and_sharded(folder, model_type, plain):
    expected = load_model(plain).state_dict()
    assert_close(load_model(folder).state_dict(), expected, atol=0, rtol=0)
    loaded, _ = on_ranks(4, initial_load, starting_from(folder, folder, model_type))[0]
    assert_close(loaded, expected, atol=0, rtol=0)


@pytest.mark.parametrize("experts", [3, 12])
def test_mxfp4_expands_as_transformers_expands_it(tmp_path, experts):
    torch.manual_seed(0)
    model = random_model("gpt_oss", intermediate_size=96, num_local_experts=experts)
    for name in ("plain", "packed"):
        model.save_pretrained(tmp_path / name)
    plain = load_file(tmp_path / "plain/model.safetensors")
    plain = {name: tensor.clone() for name, tensor in plain.items()}
    packed = dict(plain)
    for name in [name for name in plain if name.endswith(("gate_up_proj", "down_proj"))]:
        _, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 130, blocks.shape[:-1], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales).contiguous()
    edit(tmp_path / "plain", plain)
    edit(tmp_path / "packed", packed, quantization_config={"quant_method": "mxfp4"})
    assert_loads_alone_and_sharded(tmp_path / "packed", "gpt_oss", tmp_path / "plain")


def test_block_fp8_scales_each_block_and_the_ragged_edges(tmp_path):
    torch.manual_seed(0)
    model = random_model("deepseek_v3")
    for name in ("plain", "fp8"):
        model.save_pretrained(tmp_path / name)
    plain = {k: v.clone() for k, v in load_file(tmp_path / "plain/model.safetensors").items()}
    small, (height, width) = dict(plain), (7, 10)
    for name in [name for name in plain if "_proj" in name]:
        small[name] = (plain[name] * 100).to(torch.float8_e4m3fn)
        plain[name] = small[name].float()
        rows, columns = -(-plain[name].shape[0] // height), -(-plain[name].shape[1] // width)
        small[f"{name}_scale_inv"] = scales = torch.rand(rows, columns)
        for r, c in itertools.product(range(rows), range(columns)):
            plain[name][r * height : (r + 1) * height, c * width : (c + 1) * width] *= scales[r, c]
    quantization = {"quant_method": "fp8", "weight_block_size": [height, width]}
    edit(tmp_path / "plain", plain)
    edit(tmp_path / "fp8", small, quantization_config=quantization)
    assert_loads_alone_and_sharded(tmp_path / "fp8", "deepseek_v3", tmp_path / "plain")

    edit(tmp_path / "fp8", quantization_config={"quant_method": "fp8"})
    with pytest.raises(UserError, match=r"_scale_inv .* 128 x 128"):
        load_model(tmp_path / "fp8")


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"intermediate_size": 64}, r"gate_proj.weight is \[48, 32\].* needs \[64, 32\]"),
        ({"attention_bias": True}, "bias is missing"),
    ],
)
def test_a_folder_that_we_would_misread_is_refused_by_name(tmp_path, config, named):
    random_model("qwen3").save_pretrained(tmp_path)
    edit(tmp_path, **config)
    with pytest.raises(UserError, match=named):
        load_model(tmp_path)


def test_cut_off_and_pickled_weights_are_refused(tmp_path):
    random_model("llama").save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"cannot read .*model\.safetensors"):
        load_model(tmp_path)
    file.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="Pickled"):
        load_model(tmp_path)


TORCHTITAN_NAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
    "mlp.gate.e_score_correction_bias": "moe.expert_bias",
    "mlp.gate.": "moe.router.gate.",
    "mlp.router": "moe.router.gate",
    "mlp.experts": "moe.experts",
    "mlp.shared": "moe.shared",
    "mlp.": "feed_forward.",
    "gate_proj": "w1",
    "down_proj": "w2",
    ".up_proj": ".w3",
    "q_a_proj": "wq_a",
    "q_b_proj": "wq_b",
    "q_a_layernorm": "q_norm",
    "kv_a_proj_with_mqa": "wkv_a",
    "kv_a_layernorm": "kv_norm",
    "kv_b_proj": "wkv_b",
    **{f".{letter}_proj": f".w{letter}" for letter in "qkvo"},
}


def as_torchtitan(model):
    """A transformers model's tensors under torchtitan's names and in its layouts."""
    state, kind = {}, model.config.model_type
    for name, tensor in model.state_dict().items():
        for old, new in TORCHTITAN_NAMES.items():
            name = name.replace(old, new)
        stem, _, leaf = name.rpartition(".")
        if kind == "llama" and stem.endswith(("wq", "wk")):
            heads = tensor.view(-1, model.config.head_dim, tensor.shape[1])
            state[name] = torch.stack(heads.chunk(2, 1), 2).reshape(tensor.shape)
        elif kind == "gpt_oss" and stem.endswith("experts"):
            which = "mlp1" if leaf.startswith("gate_up") else "mlp2"
            is_bias = leaf.endswith("bias")
            state[f"{stem}.{which}_{'bias' if is_bias else 'weight'}"] = (
                tensor if is_bias else tensor.mT
            )
        elif leaf == "gate_up_proj":
            state[f"{stem}.w1"], state[f"{stem}.w3"] = tensor.chunk(2, 1)
        else:
            state[name] = tensor
    return {name: tensor.contiguous() for name, tensor in state.items()}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("model_type", "prefix"), [*((kind, "") for kind in MODEL_TYPES), ("llama", "model.")]
)
def test_torchtitans_weights_give_the_same_logits(tmp_path, model_type, prefix):
    theirs = random_model(model_type)
    theirs.save_pretrained(hf := tmp_path / "hf")
    state = {prefix + name: tensor for name, tensor in as_torchtitan(theirs).items()}
    state |= {"train_state": {"step": 10}, "optimizer": {"state": {"x": torch.ones(1)}}}
    dcp.save(state, checkpoint_id=tmp_path / "tt/checkpoint/step-10", no_dist=True)
    loaded, _ = on_ranks(2, initial_load, starting_from(tmp_path / "tt", hf, model_type))[0]
    ours = load_model(hf)
    ours.load_state_dict(loaded)
    assert_same_logits(ours, theirs)
    with pytest.raises(UserError, match=r"torchtitan checkpoint.*initial_load_path"):
        load_model(tmp_path / "tt")


def test_a_wrong_initial_path_or_shape_never_starts_afresh(tmp_path):
    random_model("llama", intermediate_size=40).save_pretrained(tmp_path / "hf")
    for path, named in [("nowhere", "is not a folder"), ("hf", "does not fit the model")]:
        words = [f"--checkpoint.initial_load_path={tmp_path / path}", "--checkpoint.enable"]
        said = command("train", *job(tmp_path / "run", *words, family="llama3"))
        assert said.status == 2 and named in said.err


def _tied_by_its_flag(folder, change):
    """Save an untied model, call it tied, and pass its tensors through `change`."""
    theirs = random_model("llama", tie_word_embeddings=False)
    theirs.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = change(load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return theirs


TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize(
    ("change", "is_tied"),
    [
        pytest.param(lambda t: t, False, id="two matrices"),
        pytest.param(lambda t: t | {TABLE: t[HEAD].clone()}, True, id="one, twice"),
        pytest.param(lambda t: {k: v for k, v in t.items() if k != TABLE}, True, id="the head"),
    ],
)
def test_stored_matrices_win_over_the_flag_that_ties_them(tmp_path, change, is_tied):
    theirs, tokens = _tied_by_its_flag(tmp_path, change), torch.arange(24)[None]
    if is_tied:
        theirs.model.embed_tokens.weight = theirs.lm_head.weight
    ours = load_model(tmp_path)
    assert ours.config.tie_embeddings == is_tied
    assert_close(ours(tokens), theirs(tokens).logits, rtol=1e-4, atol=1e-4)


def test_a_tied_job_refuses_to_drop_a_stored_head(tmp_path):
    _tied_by_its_flag(folder := tmp_path / "model", lambda tensors: tensors)
    words = starting_from(folder, folder, "llama")
    with pytest.raises(UserError, match=r"Set model\.args\.tie_embeddings = false"):
        on_ranks(1, initial_load, words)
    on_ranks(1, initial_load, [*words, "--model.args.tie_embeddings=false"])


def test_adapters_that_were_trained_tied_on_two_matrices_still_open_and_resume(tmp_path):
    _tied_by_its_flag(folder := tmp_path / "model", lambda tensors: tensors)
    tokens, more = torch.arange(24)[None], ["--lora.rank=2", "--model.hf_assets_path=bytes"]
    (text := tmp_path / "text.txt").write_text("Some words to train on. " * 20)
    more += [f"--training.dataset_path={text}", "--training.seq_len=16", "--validation.no-enable"]
    words = ["train", *starting_from(folder, folder, "llama"), *more, "--job.sample_prompt=None"]
    with mock.patch.object(WeightSource, "has_own_head", return_value=False):  # As first released.
        assert command(*words, "--training.steps=1").status == 0
        expected = load_model(f"{folder}-run")(tokens)
    assert torch.equal(load_model(f"{folder}-run")(tokens), expected)
    assert "Resuming from" in command(*words, "--training.steps=2").out


def test_kimi_k2s_model_type_and_its_equal_betas_are_read(tmp_path):
    rope = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 16}
    rope |= {"rope_theta": 5e4, "beta_fast": 1.0, "beta_slow": 1.0}
    theirs, tokens = random_model("deepseek_v3", rope_parameters=rope), torch.arange(24)[None]
    theirs.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"model_type": "kimi_k2"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_close(load_model(tmp_path)(tokens), theirs(tokens).logits, rtol=1e-4, atol=1e-4)
