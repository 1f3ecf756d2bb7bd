import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.hugging_face import assert_same_logits, exported, from_folder
from tests.support.runs import command, train
from tests.support.saves import tensors
from titanlite import load_model

MTP = "--model.args.mtp_layers=1"


def stored(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_the_layers_go_out_and_in_under_deepseeks_names_or_are_left_out(family, tmp_path):
    run, more = tmp_path / "run", ("--checkpoint.enable", "--model.args.n_layers=2")
    train(run, MTP, *more, family=family)
    whole, without = exported(run, tmp_path / "whole"), exported(run, tmp_path / "less", "--no-mtp")
    names, ours = stored(whole), tensors(run, 3)
    expected = {
        "enorm": "layers.2.enorm",
        "hnorm": "layers.2.hnorm",
        "eh_proj": "layers.2.eh_proj",
        "shared_head.norm": "layers.2.head_norm",
        "shared_head.head": "output",
        "embed_tokens": "tok_embeddings",
        "input_layernorm": "layers.2.attention_norm",
    }
    for theirs, name in expected.items():
        assert torch.equal(names[f"model.layers.2.{theirs}.weight"], ours[f"model.{name}.weight"])
    assert stored(without).keys() == {name for name in names if ".layers.2." not in name}
    configs = [json.loads((folder / "config.json").read_text()) for folder in (whole, without)]
    assert [config.get("num_nextn_predict_layers", 0) for config in configs] == [1, 0]
    assert_same_logits(load_model(run), from_folder(without))

    said = train(
        tmp_path / "in",
        MTP,
        *more,
        f"--checkpoint.initial_load_path={whole}",
        "--optimizer.lr=0",
        family=family,
    )
    assert "not part of this model" not in said.err
    for name, tensor in tensors(tmp_path / "in", 3).items():
        assert (
            name.endswith("expert_bias")
            or name.startswith("optimizer")
            or torch.equal(tensor, ours[name])
        )


def test_a_run_adds_new_layers_to_weights_that_have_none(tmp_path):
    train(tmp_path / "base", "--checkpoint.enable")
    start = f"--checkpoint.initial_load_path={tmp_path / 'base'}", "--optimizer.lr=0"
    said = train(tmp_path / "run", MTP, "--checkpoint.enable", *start)
    assert "mtp_layers was 0 and is 1" in said.err
    base, now = tensors(tmp_path / "base", 3), tensors(tmp_path / "run", 3)
    assert all(torch.equal(now[name], base[name]) for name in base if name.startswith("model."))
    (new,) = (tensor for name, tensor in now.items() if name.endswith("eh_proj.weight"))
    assert new.std().item() == pytest.approx(0.02, rel=0.1)


def test_a_stored_head_that_is_no_copy_is_named(tmp_path):
    train(tmp_path / "run", MTP, "--checkpoint.enable", "--model.args.n_layers=2")
    folder, name = (
        exported(tmp_path / "run", tmp_path / "hf"),
        "model.layers.2.shared_head.head.weight",
    )
    (file,) = folder.glob("*.safetensors")
    weights = {key: tensor.clone() for key, tensor in load_file(file).items()}
    save_file(weights | {name: weights[name] + 1}, file)
    said = command("generate", folder, "--prompt=a", "--max-new-tokens=1")
    assert "1 tensor(s)" in said.err and "shared_head.head" in said.err
