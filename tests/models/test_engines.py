"""An export's config.json, against what vLLM, SGLang and transformers 4.57 need of it."""

import pytest

from tests.support.hugging_face import random_model
from tests.support.jobs import FAMILIES
from tests.support.runs import command
from titanlite import load_config
from titanlite.checkpoint.export import hf_config
from titanlite.models import resolve
from titanlite.models.engines import engine_warnings

V2 = "score_func=softmax route_norm=false"


def described(family, args=""):
    words = [f"--model.name={family}", *(f"--model.args.{pair}" for pair in args.split())]
    found, model = resolve(load_config(None, words))
    return model, hf_config(found, model)


@pytest.mark.parametrize("family", ["llama3", "deepseek_v3", "qwen3"])
def test_no_scaling_is_null(family):
    assert described(family, "rope_scaling=none")[1]["rope_scaling"] is None


@pytest.mark.parametrize("args", ["rope_scaling=none", "rope_factor=1"])
def test_unscaled_gpt_oss_has_every_key_of_yarn_that_vllm_reads(args):
    rope = described("gpt_oss", args)[1]["rope_scaling"]
    assert rope["factor"] == 1 and rope["rope_type"] == "yarn"
    assert rope.keys() >= {"original_max_position_embeddings", "beta_fast", "beta_slow"}


@pytest.mark.parametrize("args", ["", V2])
def test_deepseek_has_the_key_that_sglang_reads(args):
    assert described("deepseek_v3", args)[1]["moe_layer_freq"] == 1


@pytest.mark.parametrize(
    ("family", "args"),
    [
        *((family, "") for family in FAMILIES),
        ("llama3", "tie_embeddings=true attention_bias=true"),
        ("qwen3", "tie_embeddings=true num_experts=0 hidden_dim=48"),
        ("deepseek_v3", f"{V2} mscale=0"),
        ("deepseek_v3", f"{V2} rope_factor=1"),
    ],
)
def test_a_model_that_every_engine_runs_gets_no_warning(family, args):
    assert engine_warnings(*described(family, args)) == []


@pytest.mark.parametrize(
    ("family", "args", "engines", "named"),
    [
        ("deepseek_v3", V2, "transformers 4.57", "mscale"),
        ("deepseek_v3", "tie_embeddings=true", "vLLM", "tie_embeddings"),
        ("deepseek_v3", "attention_bias=true", "vLLM and SGLang", "attention_bias"),
        ("deepseek_v3", "yarn_truncate=false", "vLLM and SGLang", "yarn_truncate"),
        ("deepseek_v3", "rope_scaling=llama3", "vLLM and SGLang", "rope_scaling"),
        ("gpt_oss", "tie_embeddings=true", "vLLM and SGLang", "tie_embeddings"),
        ("gpt_oss", "swiglu_limit=3", "transformers 4.57 and vLLM", "swiglu_limit"),
        ("gpt_oss", "sliding_window=0", "vLLM", "window"),
        ("gpt_oss", "layer_types=full,sliding", "vLLM", "window"),
        ("gpt_oss", "norm_eps=1e-6", "vLLM", "norm_eps"),
        ("gpt_oss", "attention_bias=false", "vLLM", "attention_bias"),
        ("gpt_oss", "rope_scaling=llama3", "vLLM", "rope_scaling"),
        ("qwen3", "tie_embeddings=true", "SGLang", "tie_embeddings"),
        ("qwen3", "attention_bias=true", "vLLM", "attention_bias"),
        ("qwen3", "feed_forwards=dense,moe hidden_dim=48", "SGLang", "feed_forwards"),
    ],
)
def test_a_warning_names_the_engines_and_the_setting(family, args, engines, named):
    (warning,) = engine_warnings(*described(family, args))
    assert f"in {engines}:" in warning and named in warning


def test_export_warns_of_more_positions_than_yarn_covers(tmp_path):
    rope = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}
    for length in (128, 129):
        model = random_model("qwen3", rope_parameters=dict(rope), max_position_embeddings=length)
        model.save_pretrained(tmp_path / "theirs")
        said = command("export", tmp_path / "theirs", tmp_path / str(length))
        assert said.status == 0 and ("only 128 positions" in said.err) == (length > 128)
