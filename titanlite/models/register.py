"""Registers model families from outside the package."""

from collections.abc import Callable, Mapping
from typing import Any

from titanlite import plugins
from titanlite.errors import UserError
from titanlite.models import FAMILIES, hf, make_model_config
from titanlite.models.family import Family, Json, Rule
from titanlite.nn.config import ModelConfig


def register_family(
    name: str,
    flavors: Mapping[str, Mapping[str, Any]],
    *,
    model_type: str | None = None,
    from_hf: Callable[[Json], Json] = dict,
    to_hf: Callable[[Json], Json] = dict,
    hf_names: Mapping[str, str | tuple[str, ...]] | None = None,
) -> None:
    """Make `model.name = name` work. Each flavor is a dict of `ModelConfig`'s fields.

    For Hugging Face import and export, give the class's `model_type`, functions between its
    config.json and those fields, and the tensor names that differ from Llama's.
    docs/models.md has an example. The name and the `model_type` win over those of a built-in family,
    other than llama3, deepseek_v3, gpt_oss and qwen3.
    """
    taken = {family.name: family for family in FAMILIES.values() if not family.yields}
    if name.lower() in taken:
        raise UserError(f"there is already a family named {name!r}. Choose another name.")
    if model_type and dict in (from_hf, to_hf):
        raise UserError(f"the family {name!r} has a model_type, so it needs from_hf and to_hf.")
    for family in taken.values():
        if model_type in family.model_types:
            raise UserError(
                f"the model_type {model_type!r} belongs to {family.name}. Use that family with "
                "[model.args]."
            )
    FAMILIES[name.lower()] = Family(
        name=name.lower(),
        flavors={
            flavor: make_model_config(_with_init_keys(fields), f"{name} {flavor}: ")
            for flavor, fields in flavors.items()
        },
        args=frozenset(ModelConfig.model_fields) - {"settings"},
        model_types=(model_type,) if model_type else (),
        from_hf=lambda config: _with_init_keys(from_hf(config)),
        to_hf=lambda model: {"model_type": model_type} | to_hf(model.model_dump()),
        rules=[
            *(Rule(*pair) for pair in (hf_names or {}).items()),
            *hf.COMMON_RULES,
            *hf.SEPARATE_EXPERT_RULES,
        ],
        has_balancing_bias=lambda model: "layers.*.moe.router.expert_bias" in (hf_names or {}),
        is_registered=True,
    )
    plugins.note_registration("family", name.lower())


def _with_init_keys(fields: Mapping[str, Any]) -> Json:
    """Default to GPT-OSS's initialisation wherever a flavor has GPT-OSS's features.

    Scripts written for release 0.1.0 rely on that. [model.args] changes only the keys that it names.
    """
    return {
        "scale_qkv_init": bool(fields.get("sinks") and not fields.get("kv_lora_rank")),
        "scale_expert_gate_init": bool(fields.get("swiglu_limit")),
        **fields,
    }
