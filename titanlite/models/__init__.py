"""The model families, one file each, and the way from a [model] section to a shape."""

import re
from pathlib import Path

import pydantic

from titanlite import hub
from titanlite.config import keys
from titanlite.config.load import explain, read_json
from titanlite.config.schema import Model
from titanlite.errors import UserError, did_you_mean
from titanlite.models import deepseek_v3, gpt_oss, hf, llama3, qwen3
from titanlite.models.family import Family, Json
from titanlite.nn.shape import Shape

FAMILIES = {module.FAMILY.name: module.FAMILY for module in (llama3, deepseek_v3, gpt_oss, qwen3)}
MASKING_SUFFIX = re.compile(r"_(flex|varlen)(_attn)?$")


def resolve(model: Model) -> tuple[Family, Shape]:
    """Return the family and the shape that `model` describes, overrides included."""
    family = FAMILIES.get(model.name.lower())
    if family is None:
        raise UserError(
            f"model.name = {model.name!r} is not a family.{did_you_mean(model.name, FAMILIES)} "
            f"The families are {', '.join(FAMILIES)}."
        )
    presets = {name.lower(): shape for name, shape in family.flavors.items()}
    preset, masked = MASKING_SUFFIX.subn("", model.flavor.lower())
    if preset in presets:
        fields = presets[preset].model_dump() | ({"mask_documents": True} if masked else {})
    elif (path := Path(model.flavor).expanduser()).exists() or hub.is_hub_name(model.flavor):
        found, shape = read_hf_config(path if path.exists() else hub.model_config(model.flavor))
        if found is not family:
            raise UserError(
                f"model.flavor = {model.flavor!r} is a {found.name} model, but model.name is "
                f"{model.name!r}. Set model.name = {found.name!r}."
            )
        fields = shape.model_dump()
    else:
        raise UserError(
            f"model.flavor = {model.flavor!r} is neither a path nor a flavor of {family.name}. "
            f"Its flavors are {', '.join(family.flavors)}."
        )
    return family, _override(family, fields, model.args)


def read_hf_config(path: Path) -> tuple[Family, Shape]:
    """Read a Hugging Face config.json, or the one in a folder."""
    file = path / "config.json" if path.is_dir() else path
    config = read_json(file)
    known = {kind: family for family in FAMILIES.values() for kind in family.model_types}
    family = known.get(str(config.get("model_type")))
    if family is None:
        raise UserError(
            f"{file}: model_type is {config.get('model_type')!r}, not one of {', '.join(known)}."
        )
    try:
        return family, make_shape(family.from_hf(config), "")
    except KeyError as error:
        raise UserError(f"{file} has no {error}. Add it.") from None
    except UserError as error:
        raise UserError(f"{file}: {error}") from None


def make_shape(fields: Json, prefix: str) -> Shape:
    try:
        return Shape.model_validate(fields)
    except pydantic.ValidationError as error:
        lines = [
            f"{prefix}{e['loc'][0]} = {e['input']!r}: {explain(e)}"
            if e["loc"]
            else f"{prefix.rstrip('.') or 'the shape'}: {explain(e)}"
            for e in error.errors()
        ]
        raise UserError("\n".join(lines)) from None


def _override(family: Family, fields: Json, args: Json) -> Shape:
    if unknown := [name for name in args if name not in family.args]:
        lines = [
            f"{family.name} has no model.args.{n}.{did_you_mean(n, family.args)}" for n in unknown
        ]
        raise UserError("\n".join([*lines, f"It has {', '.join(sorted(family.args))}."]))
    typed = {n: keys.coerce(v, Shape.model_fields[n].annotation, False) for n, v in args.items()}
    shape = make_shape(fields | typed, "model.args.")
    scaling = {
        "none": set(),
        "llama3": hf.ROPE_ARGS["llama3"],
        "yarn": hf.ROPE_ARGS["yarn"] | {"mscale"},
    }
    unused = (scaling["llama3"] | scaling["yarn"]) - scaling[shape.rope_scaling]
    if idle := [name for name in unused & set(args) if getattr(shape, name) != fields[name]]:
        raise UserError(
            f"model.args.{min(idle)} does nothing with rope_scaling = {shape.rope_scaling!r}. "
            "Remove it, or change model.args.rope_scaling."
        )
    defaults = {name: Shape.model_fields[name].default for name in unused}
    return shape.model_copy(update=defaults)
