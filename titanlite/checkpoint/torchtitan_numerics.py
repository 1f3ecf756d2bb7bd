"""Says where a job computes otherwise than the torchtitan run that its weights come from.

That run's settings are not stored, so they are taken to be those of its release's own flavors.
"""

from collections.abc import Iterator
from typing import Any

from titanlite.checkpoint.weights import BALANCING_BIAS, HuggingFace, WeightSource
from titanlite.config.schema import Config
from titanlite.models.family import Family
from titanlite.nn.config import ModelConfig

SHARED_FAMILIES = ("llama3", "qwen3", "deepseek_v3", "gpt_oss")
ROPE_KEYS = {
    "llama3": ("rope_factor", "original_seq_len", "low_freq_factor", "high_freq_factor"),
    "yarn": ("rope_factor", "original_seq_len", "beta_slow", "beta_fast", "yarn_truncate"),
    "none": (),
}
ROUTING_KEYS = ("score_func", "route_norm", "route_scale", "swiglu_limit")
OF_A_SIZE = ("sliding_window", "top_k", "num_expert_groups", "num_limited_groups")
"""A model of another size than torchtitan's flavors has its own values of these."""
LLAMA_1B_AND_3B = ((2048, 16, 0), (3072, 28, 0))
DEEPSEEK_236B = (5120, 60, 160)
DEEPSEEK_ORIGINAL_SEQ_LEN = 4096


def differences(
    source: WeightSource, family: Family, model: ModelConfig, job: Config | None
) -> list[str]:
    """Return a message for each difference, with the setting that removes it where there is one.

    Without a `job`, `model` comes from a config.json, and what only training sees is left out.
    """
    if not source.torchtitan_releases or family.name not in SHARED_FAMILIES:
        return []
    notes = [*_settings(source, family, model, job), *_lost_bias(source, family, model)]
    if family.name == "deepseek_v3":
        notes = [*_yarn(source, model, job), *notes, *_groups(source, model, job)]
    return notes + (list(_in_training(source, model, job)) if job else [])


def _remedy(settings: dict[str, Any], job: Config | None) -> str:
    pairs = [(key, str(value).lower()) for key, value in settings.items()]
    if job:
        return "pass " + " ".join(f"--model.args.{key}={value}" for key, value in pairs)
    return "make config.json describe a model with " + ", ".join(map(" = ".join, pairs))


def _yarn(source: WeightSource, model: ModelConfig, job: Config | None) -> Iterator[str]:
    if "0.2" not in source.torchtitan_releases:
        return
    rule = (
        "torchtitan 0.2 applies DeepSeek's YaRN only when training.seq_len is above "
        f"{DEEPSEEK_ORIGINAL_SEQ_LEN}, and this model"
    )
    if model.rope_scaling == "yarn":
        yield (
            f"{rule} applies it at every length. If 0.2 trained these weights at that length or "
            f"less, the logits differ unless you {_remedy({'rope_scaling': 'none'}, job)}"
        )
    elif job and job.training.seq_len > DEEPSEEK_ORIGINAL_SEQ_LEN:
        yield (
            f"{rule} does not apply it. If 0.2 trained these weights above that length, the logits "
            f"differ unless you {_remedy({'rope_scaling': 'yarn'}, job)}"
        )


def _settings(
    source: WeightSource, family: Family, model: ModelConfig, job: Config | None
) -> Iterator[str]:
    releases_by_remedy: dict[str, list[str]] = {}
    for release in source.torchtitan_releases:
        theirs = _their_settings(release, family, model)
        if job and release != "0.2":
            theirs["mask_documents"] = True
        changes = {
            key: value
            for key, value in theirs.items()
            if getattr(model, key) != value and key in family.args
        }
        if changes:
            releases_by_remedy.setdefault(_remedy(changes, job), []).append(release)
    for remedy, releases in releases_by_remedy.items():
        verb = "are" if len(releases) == len(source.torchtitan_releases) else "may be"
        yield (
            f"These weights {verb} from torchtitan {' or '.join(releases)}, whose {family.name} "
            f"flavors have other settings than this model. To match them, {remedy}"
        )


def _their_settings(release: str, family: Family, model: ModelConfig) -> dict[str, Any]:
    """Our flavors have 0.2's settings. For a size that is not one of them, take what all share."""
    flavors = [flavor for name, flavor in family.flavors.items() if name != "tiny"]
    keys = ["norm_eps", "rope_theta"]
    if same_size := [flavor for flavor in flavors if _size(flavor) == _size(model)]:
        flavors = same_size
        keys += OF_A_SIZE
    if (family.name, release) != ("deepseek_v3", "0.2") or model.rope_scaling == "yarn":
        keys += ["rope_scaling", *ROPE_KEYS[flavors[0].rope_scaling], "mscale"]
    if model.moe_layers:
        keys += ROUTING_KEYS
    values = {key: {getattr(flavor, key) for flavor in flavors} for key in keys}
    settings = {key: each.pop() for key, each in values.items() if len(each) == 1}
    if (family.name, release) == ("llama3", "0.4") and _size(model) in LLAMA_1B_AND_3B:
        settings["rope_factor"] = 32.0
    if (family.name, release) == ("deepseek_v3", "0.4"):
        settings["norm_eps"] = 1e-6
        if model.moe_layers and _size(model) != DEEPSEEK_236B:
            settings |= {"score_func": "sigmoid", "route_norm": True}
    return settings


def _size(model: ModelConfig) -> tuple[int, int, int]:
    return model.dim, model.n_layers, model.num_experts


def _groups(source: WeightSource, model: ModelConfig, job: Config | None) -> Iterator[str]:
    if not model.moe_layers or model.num_limited_groups == model.num_expert_groups:
        return
    if model.group_top == 1:
        yield (
            "torchtitan ranks a group of experts by its best two. Under softmax this model takes the "
            "best one, as DeepSeek-V2 does, so some tokens get other experts. No setting matches."
        )
    if "0.2" in source.torchtitan_releases:
        remedy = _remedy({"num_limited_groups": model.num_expert_groups}, job)
        yield (
            "torchtitan 0.2.0, unlike 0.2.1 and later, lets a token choose from all groups of "
            f"experts. Only if that release trained these weights, {remedy}"
        )


def _lost_bias(source: WeightSource, family: Family, model: ModelConfig) -> Iterator[str]:
    trained_by = {"gpt_oss": "0.2", "qwen3": "0.3"}.get(family.name)
    is_in_hf = isinstance(source, HuggingFace)
    if is_in_hf and model.moe_layers and trained_by in source.torchtitan_releases:
        yield (
            f"torchtitan {trained_by} trains a balancing bias for {family.name}, and leaves it out "
            "of last_save_in_hf. If that release wrote these weights, some tokens now get other "
            "experts. The run's earlier step folders have the bias."
        )


def _in_training(source: WeightSource, model: ModelConfig, job: Config) -> Iterator[str]:
    if job.lora.rank:  # Neither the embeddings nor the router train.
        return
    if not model.tie_embeddings and not source.has_own_head():
        yield (
            "The stored output matrix equals the embeddings, so torchtitan tied them, and this job "
            f"trains them apart. To tie them, {_remedy({'tie_embeddings': True}, job)}"
        )
    if model.moe_layers and not job.moe.bias_update_rate:
        name, size = f"layers.{model.moe_layers[0]}.{BALANCING_BIAS}", model.num_experts
        if source.read(name, (size,), (slice(0, size),)).any():
            yield (
                "torchtitan trained a balancing bias, which this job uses and does not update. To go "
                "on updating it, pass --moe.bias_update_rate=0.001"
            )
