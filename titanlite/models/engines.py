"""The models that an inference engine does not compute as their config.json says.

This follows the source of transformers 4.57.6, vLLM 0.36.0 and SGLang 1.0.1.
"""

from collections.abc import Iterator

from titanlite.models.family import Json
from titanlite.nn.config import ModelConfig

DEEPSEEK = ("deepseek_v2", "deepseek_v3")
BOTH_SERVERS = "vLLM and SGLang"
IGNORE_TYING = {
    "gpt_oss": BOTH_SERVERS,
    "qwen3_moe": "SGLang",
    **dict.fromkeys(DEEPSEEK, "vLLM"),
}
LACK_ATTENTION_BIASES = {
    **dict.fromkeys(("qwen3", "qwen3_moe"), "vLLM"),
    **dict.fromkeys(DEEPSEEK, BOTH_SERVERS),
}


def engine_warnings(model: ModelConfig, config: Json) -> list[str]:
    """Return a sentence for each such difference. `config` is the model's config.json."""
    return [
        f"This export will not run correctly in {engines}: {reason}."
        for engines, reason in _differences(model, config)
    ]


def _differences(model: ModelConfig, config: Json) -> Iterator[tuple[str, str]]:
    model_type = config["model_type"]
    if model.tie_embeddings and model_type in IGNORE_TYING:
        yield IGNORE_TYING[model_type], "tie_embeddings is ignored, so it has no output matrix"
    if model.attention_bias and model_type in LACK_ATTENTION_BIASES:
        yield LACK_ATTENTION_BIASES[model_type], "attention_bias is not applied to every projection"
    if model_type == "qwen3_moe" and config.get("mlp_only_layers"):
        yield "SGLang", "the dense layers of feed_forwards are built with experts"
    if isinstance(rope := config.get("rope_scaling"), dict) and rope.get("rope_type") == "yarn":
        original = rope.get("original_max_position_embeddings", model.original_seq_len)
        covered = int(original * model.rope_factor)
        if (config.get("max_position_embeddings") or 0) > covered:
            yield "vLLM", f"its YaRN has only {covered} positions. Serve it with --max-model-len"
    if model_type == "gpt_oss":
        yield from _of_gpt_oss(model)
    if model_type in DEEPSEEK:
        yield from _of_deepseek(model)


def _of_gpt_oss(model: ModelConfig) -> Iterator[tuple[str, str]]:
    if model.swiglu_limit != 7:
        yield "transformers 4.57 and vLLM", f"swiglu_limit is always 7, not {model.swiglu_limit}"
    if any(bool(model.window(layer)) != (layer % 2 == 0) for layer in range(model.n_layers)):
        yield "vLLM", "the even layers have a sliding window, whatever layer_types says"
    if model.norm_eps != 1e-5:
        yield "vLLM", f"norm_eps is always 1e-05, not {model.norm_eps}"
    if not model.attention_bias:
        yield "vLLM", "attention_bias is always true"
    if model.rope_scaling == "llama3":
        yield "vLLM", "rope_scaling is always yarn"


def _of_deepseek(model: ModelConfig) -> Iterator[tuple[str, str]]:
    if model.rope_scaling == "none" or model.rope_factor == 1:
        return
    if model.rope_scaling == "llama3":
        yield BOTH_SERVERS, "any rope_scaling is taken to be yarn"
        return
    if not model.yarn_truncate:
        yield BOTH_SERVERS, "yarn_truncate is always true"
    if model.score_func == "softmax" and model.mscale and model.rope_factor > 1:
        yield "transformers 4.57", "its DeepseekV2 leaves out YaRN's mscale. Use transformers 5"
