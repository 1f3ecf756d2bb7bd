"""Kimi, GLM, OLMoE, Mixtral and Qwen's hybrids, against transformers' classes and files."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from tests.support.hugging_face import (
    PLAIN,
    TOKENS,
    assert_same_logits,
    assert_same_model,
    exported,
    from_folder,
    random_model,
)
from tests.support.jobs import LATER_FAMILIES, relative_gap
from tests.support.models import model_of
from tests.support.runs import command, job
from titanlite import load_config, load_model
from titanlite.errors import UserError
from titanlite.models import FAMILIES, resolve
from titanlite.nn.cost import cost

KIMI = {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.446}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
KIMI_YARN = YARN | {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
CASES = {
    "moonlight": ("deepseek_v3", KIMI | {"q_lora_rank": None}),
    "kimi": ("deepseek_v3", KIMI | {"rope_parameters": KIMI_YARN}),
    "glm_air": ("glm4_moe", {}),
    "glm": ("glm4_moe", {"use_qk_norm": True, "partial_rotary_factor": 0.34}),
    "glm_flash": ("glm4_moe_lite", {}),
    "glm_flash_late_dense": ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}),
    "olmoe": ("olmoe", {}),
    "olmoe_biased": ("olmoe", {"attention_bias": True, "norm_topk_prob": True}),
    "mixtral": ("mixtral", {}),
    "mixtral_window": ("mixtral", {"sliding_window": 9}),
    "qwen3_next": ("qwen3_next", {}),
    "qwen3_next_odd": (
        "qwen3_next",
        {"mlp_only_layers": [1], "linear_conv_kernel_dim": 3, "attention_bias": True},
    ),
    "qwen3_5": ("qwen3_5_text", {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}),
    "qwen3_5_moe_yarn": ("qwen3_5_moe_text", {"rope_parameters": YARN}),
}
# The values of each model's config.json on the Hugging Face Hub.
PUBLISHED = json.loads(Path(__file__).with_name("published_configs.json").read_text())
FLAVORS = {
    "moonshotai/Moonlight-16B-A3B": ("kimi_k2", "Moonlight-16B-A3B"),
    "moonshotai/Kimi-K2-Base": ("kimi_k2", "1T-A32B"),
    "zai-org/GLM-4.5": ("glm4_moe", "4.5"),
    "zai-org/GLM-4.5-Air": ("glm4_moe", "4.5-Air"),
    "zai-org/GLM-4.7-Flash": ("glm4_moe_lite", "4.7-Flash"),
    "allenai/OLMoE-1B-7B-0924": ("olmoe", "1B-7B"),
    "mistralai/Mixtral-8x7B-v0.1": ("mixtral", "8x7B"),
    "mistralai/Mixtral-8x22B-v0.1": ("mixtral", "8x22B"),
    "Qwen/Qwen3-Next-80B-A3B-Instruct": ("qwen3_next", "80B-A3B"),
    **{f"Qwen/Qwen3.5-{n}": ("qwen3_5", n) for n in FAMILIES["qwen3_5"].flavors if n != "tiny"},
}


def saved(case, folder, **options):
    model_type, changes = CASES[case]
    theirs = random_model(model_type, **copy.deepcopy(changes))
    theirs.save_pretrained(folder, **options)
    return theirs


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def tensors_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


@pytest.mark.parametrize("case", CASES)
def test_logits_loss_and_raw_gradients_are_transformers(case, tmp_path):
    theirs = saved(case, tmp_path / "weights")
    ours, labels = load_model(tmp_path / "weights").requires_grad_(), TOKENS.roll(-1, 1)
    logits = theirs(TOKENS, use_cache=False).logits
    expected = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    loss = ours(TOKENS, labels)
    assert relative_gap(ours(TOKENS), logits) < 1e-5
    assert relative_gap(loss, expected) < 1e-5
    (loss + expected).backward()

    for weight in theirs.parameters():  # Saved as weights, their gradients get our names.
        weight.data = weight.grad
    theirs.save_pretrained(tmp_path / "gradients")
    wanted = load_model(tmp_path / "gradients").state_dict()
    for name, weight in ours.named_parameters():
        assert wanted[name].any() and relative_gap(weight.grad, wanted[name]) < 1e-5, name


@pytest.mark.parametrize("case", CASES)
def test_an_export_loses_nothing_and_gives_the_same_greedy_text(case, tmp_path):
    theirs = saved(case, tmp_path / "in")
    assert_same_model(tmp_path / "in", theirs)
    out = exported(tmp_path / "in", tmp_path / "out", "--dtype", "float32")
    before, after = tensors_in(tmp_path / "in"), tensors_in(out)
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) for name in before)
    assert relative_gap(from_folder(out)(TOKENS).logits, theirs(TOKENS).logits) < 1e-5


@pytest.mark.parametrize("case", ["mixtral", "qwen3_5_moe"])
def test_the_names_that_transformers_has_in_memory_are_read_too(case, tmp_path):
    theirs = saved(case, tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in tensors_in(tmp_path)
    assert_same_logits(load_model(tmp_path), theirs)


@pytest.mark.parametrize("hub_name", PUBLISHED)
def test_a_flavor_is_the_published_model_with_transformers_parameter_count(hub_name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[hub_name]))
    name, flavor = FLAVORS[hub_name]
    ours = model_of(name=name, flavor=flavor)[1]
    assert not ours.differences(model_of(name=name, flavor=str(tmp_path))[1])

    fields = copy.deepcopy(PUBLISHED[hub_name].get("text_config", PUBLISHED[hub_name]))
    kind = fields.pop("model_type").replace("kimi_k2", "deepseek_v3")
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(kind, **fields)
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    assert cost(ours, 1).parameters == theirs.num_parameters()


@pytest.mark.parametrize("layout", [{}, {"save_original_format": False}], ids=["as_usual", "fused"])
def test_a_multimodal_checkpoint_gives_its_text_model_and_says_what_it_left_out(layout, tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2}
    text = random_model("qwen3_5_moe_text")
    config = transformers.Qwen3_5MoeConfig(
        text_config=text.config.to_dict() | {"eos_token_id": 7, "mtp_num_hidden_layers": 1},
        vision_config=vision | {"out_hidden_size": 48, "num_position_embeddings": 4},
    )
    theirs = transformers.AutoModelForImageTextToText.from_config(config, **PLAIN).eval()
    theirs.model.language_model.load_state_dict(text.model.state_dict())
    theirs.save_pretrained(folder := tmp_path / "in", **layout)
    save_file(tensors_in(folder) | {"mtp.fc.weight": torch.ones(2)}, folder / "model.safetensors")

    said = command("export", folder, tmp_path / "out", "--dtype", "float32")
    assert said.status == 0
    assert all(part in said.err for part in ("vision_config", "model.visual.", "mtp.fc.weight"))
    assert_same_logits(load_model(folder), theirs)
    assert_same_logits(load_model(folder), from_folder(tmp_path / "out"))
    from_folder_as_text = transformers.AutoModelForCausalLM.from_pretrained(folder)
    from_folder_as_text.save_pretrained(tmp_path / "text")  # It keeps the wrapper in its names.
    assert_same_logits(load_model(tmp_path / "text"), theirs)
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert written["eos_token_id"] == 7
    assert not written.keys() & {"vision_config", "text_config", "mtp_num_hidden_layers"}


@pytest.mark.parametrize("config", ["default job", "file"])
@pytest.mark.parametrize(
    ("hub_name", "family"),
    [
        ("allenai/OLMoE-1B-7B-0924", "olmoe"),
        ("moonshotai/Kimi-K2-Base", "kimi_k2"),
        ("Qwen/Qwen3.5-2B", "qwen3_5"),
    ],
)
def test_with_no_name_the_model_type_picks_the_family(
    hub_name, family, config, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(PUBLISHED[hub_name]))
    Path("job.toml").write_text("[training]\nsteps = 1\n")
    file = "job.toml" if config == "file" else None
    assert resolve(load_config(file, ["--model.flavor=model"]))[0].name == family
    with pytest.raises(UserError, match=f"is a {family} model"):
        resolve(load_config(file, ["--model.flavor=model", "--model.name=llama3"]))
    assert load_config("job.toml").model.name == "llama3"


def test_a_folder_named_like_a_preset_changes_no_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved("olmoe", tmp_path / "debugmodel")
    assert resolve(load_config(None, ["--model.flavor=debugmodel"]))[0].name == "gpt_oss"
    assert model_of(flavor="debugmodel")[0].name == "llama3"
    assert model_of(flavor="./debugmodel")[0].name == "olmoe"


@pytest.mark.parametrize("family", LATER_FAMILIES)
def test_a_model_made_dense_is_exported_as_it_is_or_refused(family, tmp_path):
    dense = "--model.args.num_experts=0", "--model.args.hidden_dim=48"
    words = [word for word in job(tmp_path / "run", family=family) if "inter_dim" not in word]
    assert command("train", *words, *dense, "--checkpoint.enable", "--training.steps=1").status == 0
    said = command("export", tmp_path / "run", tmp_path / "hf")
    if family in ("glm4_moe", "qwen3_next", "qwen3_5"):
        assert_same_logits(load_model(tmp_path / "run"), from_folder(tmp_path / "hf"))
    else:
        assert said.status == 2 and "cannot express" in said.err


def test_an_unknown_model_type_lists_the_known_ones(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(UserError, match=r"'bert', not one of .*glm4_moe.*olmoe.*qwen3_5_moe_text"):
        model_of(flavor=str(tmp_path))


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("olmoe", {"clip_qkv": 8.0}),
        ("mixtral", {"router_jitter_noise": 0.01}),
        ("glm_flash", {"first_k_dense_replace": 2, "mlp_layer_types": None}),
        ("qwen3_next", {"layer_types": ["sliding_attention"] * 3}),
        ("qwen3_5", {"attn_output_gate": False}),
    ],
)
def test_what_the_decoder_would_not_compute_is_refused_by_key(case, changes, tmp_path):
    saved(case, tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(UserError, match=next(iter(changes))):
        model_of(flavor=str(tmp_path))
