import base64
import errno
import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support.hugging_face import assert_same_model, exported, from_folder, random_model
from tests.support.runs import command, train
from titanlite import load_model
from titanlite.checkpoint import export
from titanlite.data.tokenizer import load_tokenizer

V2 = "score_func=softmax route_norm=false"
DENSE = "num_experts=0 hidden_dim=48"


def trained(folder, family, args="", *more):
    """The rate is high, so that three steps move norms and biases well away from their start."""
    shape = [f"--model.args.{pair}" for pair in args.split()]
    train(folder, "--checkpoint.enable", "--optimizer.lr=0.05", *shape, *more, family=family)
    return folder


def weights(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


@pytest.mark.parametrize(
    ("family", "args", "architecture"),
    [
        ("llama3", "", "Llama"),
        ("llama3", "tie_embeddings=true attention_bias=true rope_scaling=yarn", "Llama"),
        ("deepseek_v3", "num_experts=12", "DeepseekV3"),
        ("deepseek_v3", "tie_embeddings=true attention_bias=true mscale=0", "DeepseekV3"),
        ("deepseek_v3", f"{V2} q_lora_rank=0 mscale=0.7 route_scale=2", "DeepseekV2"),
        ("deepseek_v3", f"{V2} num_limited_groups=4 tie_embeddings=true", "DeepseekV2"),
        ("gpt_oss", "num_experts=12", "GptOss"),
        ("gpt_oss", "tie_embeddings=true sliding_window=0 rope_scaling=none", "GptOss"),
        ("gpt_oss", "swiglu_limit=0.5 attention_bias=false", "GptOss"),
        ("qwen3", DENSE, "Qwen3"),
        ("qwen3", f"{DENSE} tie_embeddings=true attention_bias=true", "Qwen3"),
        ("qwen3", "num_experts=12", "Qwen3Moe"),
        ("qwen3", "tie_embeddings=true route_norm=false", "Qwen3Moe"),
    ],
)
def test_transformers_computes_what_we_trained(tmp_path, family, args, architecture):
    run = trained(tmp_path / "run", family, args)
    theirs = from_folder(exported(run, tmp_path / "hf"))
    assert type(theirs).__name__ == f"{architecture}ForCausalLM"
    assert_same_model(run, theirs)
    text = "def f(x):\n\treturn  'é 日本'  # 12345\n"
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").encode(text) == list(text.encode())


def test_the_balancing_bias_is_exported_in_fp32_whatever_the_dtype(tmp_path):
    run = trained(tmp_path / "run", "deepseek_v3")
    found = weights(exported(run, tmp_path / "hf", "--dtype=bfloat16"))
    for layer, router in load_model(run).routers.items():
        bias = found.pop(f"model.layers.{layer}.mlp.gate.e_score_correction_bias")
        assert bias.any() and torch.equal(bias, router.expert_bias)
    assert {tensor.dtype for tensor in found.values()} == {torch.bfloat16}


def test_a_run_can_export_its_own_last_step(tmp_path):
    run = trained(tmp_path / "run", "qwen3", "", "--checkpoint.last_save_in_hf")
    assert_same_model(run, from_folder(run / "checkpoint/step-3-hf"))


@pytest.mark.parametrize("model_type", ["deepseek_v3", "gpt_oss"])
def test_shards_hold_exactly_the_tensors_that_transformers_saves(tmp_path, monkeypatch, model_type):
    monkeypatch.setattr(export, "MIN_FILE_BYTES", 20_000)
    random_model(model_type).save_pretrained(tmp_path / "theirs")
    out, expected = exported(tmp_path / "theirs", tmp_path / "hf"), weights(tmp_path / "theirs")
    torch.testing.assert_close(weights(out), expected, atol=0, rtol=0)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 3
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in expected.values())
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    from_folder(out)
    load_model(out)


@pytest.mark.parametrize(
    ("family", "args", "more", "named"),
    [
        ("gpt_oss", "", ["--moe.bias_update_rate=0.01"], "router.expert_bias is not zero"),
        ("deepseek_v3", V2, ["--moe.bias_update_rate=0.01"], "moe.bias_update_rate = 0"),
        ("deepseek_v3", "score_func=softmax", [], "route_norm = True"),
        ("deepseek_v3", "num_shared_experts=0", [], "num_shared_experts = 0"),
        ("deepseek_v3", "num_experts=0", [], "num_experts = 0"),
        ("deepseek_v3", "kv_lora_rank=0 mscale=0", [], "kv_lora_rank = 0"),
        ("deepseek_v3", f"{V2} n_heads=6", [], "n_heads = 6"),
        ("llama3", "n_heads=6 head_dim=8", [], "n_heads = 6"),
        ("gpt_oss", "swiglu_limit=0", [], "swiglu_limit = 0"),
    ],
)
def test_what_the_class_cannot_express_is_refused_by_name(tmp_path, family, args, more, named):
    run = trained(tmp_path / "run", family, args, *more)
    said = command("export", run, tmp_path / "hf")
    assert said.status == 2 and named in said.err
    assert {path.name for path in tmp_path.iterdir()} == {"run", "text.txt"}


def test_a_failed_export_leaves_no_folder_and_replaces_none(tmp_path, monkeypatch):
    model = random_model("llama")
    model.lm_head.weight.data[0, 0] = 1e6
    model.save_pretrained(source := tmp_path / "theirs")
    assert "not empty" in command("export", source, source).err
    said = command("export", source, tmp_path / "hf", "--dtype=float16")
    assert said.status == 2 and "output.weight has values too large" in said.err

    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(export, "save_file", full)
    said = command("export", source, tmp_path / "hf")
    assert said.status == 2 and "No space left" in said.err
    assert list(tmp_path.iterdir()) == [source]


def gpt2_as_tiktoken_model(folder):
    vocab = json.loads(Path(hf_hub_download("openai-community/gpt2", "vocab.json")).read_bytes())
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    del vocab["<|endoftext|>"]
    lines = [
        base64.b64encode(bytes(map(byte_of.get, token))) + b" %d\n" % rank
        for token, rank in vocab.items()
    ]
    (folder / "tokenizer.model").write_bytes(b"".join(lines))
    (folder / "tokenizer_config.json").write_text('{"pat_str": "llama3"}')
    return folder / "tokenizer.model"


@pytest.mark.parametrize("kind", ["tiktoken", "json"])
def test_the_exported_tokenizer_gives_our_ids(tmp_path, kind):
    file = (
        gpt2_as_tiktoken_model(tmp_path)
        if kind == "tiktoken"
        else hf_hub_download("openai-community/gpt2", "tokenizer.json")
    )
    ours = load_tokenizer(str(file))
    random_model("qwen3").save_pretrained(tmp_path / "theirs")
    ours.save(tmp_path / "theirs")
    out = exported(tmp_path / "theirs", tmp_path / "hf")
    theirs = AutoTokenizer.from_pretrained(out)
    config = json.loads((out / "config.json").read_text())
    assert theirs.eos_token_id == config["eos_token_id"] == ours.eos
    assert len(ours.opening) == (kind == "tiktoken")
    samples = ["I'LL pay 1234567 € , ok ?  \r\n\n  x ", "日本語 🙂 e\u0301", ""]
    for text in [Path(json.decoder.__file__).read_text(), *samples]:
        assert theirs.encode(text) == ours.opening + ours.encode(text)
        assert theirs.decode(ours.encode(text)) == text
