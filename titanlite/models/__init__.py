"""The model families, one file each, and the way from a [model] section to a model's config."""

import importlib
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path

import pydantic

from titanlite import hub, plugins
from titanlite.config import keys
from titanlite.config.load import explain, read_json
from titanlite.config.schema import AUTO_FAMILY, Config, Model
from titanlite.errors import UserError, did_you_mean, gist
from titanlite.models import hf
from titanlite.models.family import Family, Json
from titanlite.nn.config import PATTERN_KEYS, ModelConfig
from titanlite.output import say_once

FAMILIES: dict[str, Family] = {}
"""The FAMILY of each file in this folder, and those that `register_family` adds."""
MASKING_SUFFIX = re.compile(r"_(flex|varlen)(_attn)?$")


def resolve(config: Config, allow_unbuilt: bool = False) -> tuple[Family, ModelConfig]:
    """Return the family and the model that the [model] section describes, overrides included.

    `allow_unbuilt` lets a saved run go on with settings that the model ignores.
    """
    section = config.model
    family, fields = _flavor(section)
    model = _override(family, fields, section.args)
    if missing := model.missing_parts():
        raise UserError("\n".join(missing))
    if (unbuilt := model.unbuilt()) and not allow_unbuilt:
        raise UserError(f"{', and '.join(unbuilt)}. Remove that, or set kv_lora_rank = 0.")
    model = model.model_copy(update={"settings": _settings_of_parts(model, config)})
    if model.mixers:  # This import loads PyTorch, which `--help` and most configs do without.
        from titanlite.nn.mixer import check_handled_keys

        check_handled_keys(model)
    return family, model


def _flavor(section: Model) -> tuple[Family, Json]:
    is_open = section.name.lower() == AUTO_FAMILY and AUTO_FAMILY not in FAMILIES
    family = FAMILIES.get(Model().name if is_open else section.name.lower())
    if family is None:
        raise UserError(
            f"model.name = {section.name!r} is not a family.{did_you_mean(section.name, FAMILIES)} "
            f"The families are {', '.join(FAMILIES)}. {plugins.HINT}"
        )
    presets = {name.lower(): model for name, model in family.flavors.items()}
    preset, masked = MASKING_SUFFIX.subn("", section.flavor.lower())
    if preset in presets:
        if is_open:
            say_once(
                f"note: model.flavor = {section.flavor!r} is read as a flavor of {family.name}. For "
                f"the folder, write ./{section.flavor}"
            )
        return family, presets[preset].model_dump() | ({"mask_documents": True} if masked else {})
    path = Path(section.flavor).expanduser()
    if not path.exists() and not hub.is_hub_name(section.flavor):
        if is_open:
            raise UserError(
                f"model.flavor = {section.flavor!r} does not exist. Give a Hugging Face folder, a "
                "config.json or a Hub name, or else set model.name and one of its flavors."
            )
        raise UserError(
            f"model.flavor = {section.flavor!r} is neither a path nor a flavor of {family.name}. "
            f"Its flavors are {', '.join(family.flavors)}."
        )
    path = path if path.exists() else hub.model_config(section.flavor)
    found, model = read_hf_config(path, None if is_open else family)
    if found is not family and not is_open:
        raise UserError(
            f"model.flavor = {section.flavor!r} is a {found.name} model, but model.name is "
            f"{section.name!r}. Set model.name = {found.name!r}, or remove it."
        )
    return found, model.model_dump()


def _settings_of_parts(model: ModelConfig, config: Config) -> dict[str, Json]:
    """Return the sections of the model's plug-in parts, which a checkpoint needs to rebuild it."""
    parts = ((registry.kind, name) for _, registry, name in model.parts())
    sections = [plugins.SECTION_OF_PART[part] for part in parts if part in plugins.SECTION_OF_PART]
    return {name: getattr(config, name).model_dump(mode="json") for name in sections}


def read_hf_config(path: Path, preferred: Family | None = None) -> tuple[Family, ModelConfig]:
    """Read a Hugging Face config.json, or the one in a folder.

    Of the families that read its `model_type`, `preferred` comes first, and then a registered one.
    """
    file = path / "config.json" if path.is_dir() else path
    config = read_json(file)
    families = sorted(FAMILIES.values(), key=lambda family: family.is_registered)
    known = {kind: family for family in families for kind in family.model_types}
    if preferred:
        known |= dict.fromkeys((*preferred.model_types, *preferred.also_reads), preferred)
    stated = config.get("model_type")
    if str(stated) not in known:
        config = hf.text_model(config)
    family = known.get(str(config.get("model_type")))
    if family is None:
        raise UserError(
            f"{file}: model_type is {stated!r}, not one of {', '.join(known)}. {plugins.HINT}"
        )
    try:
        return family, make_model_config(family.from_hf(config), "")
    except KeyError as error:
        raise UserError(f"{file} has no {error}. Add it.") from None
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UserError(
            f"{file} has a value of the wrong kind ({gist(error)}). Compare it with the published one."
        ) from None
    except UserError as error:
        raise UserError(f"{file}: {error}") from None


def make_model_config(fields: Json, prefix: str) -> ModelConfig:
    """Check `fields`. An error puts `prefix` before each key that it names."""
    try:
        return ModelConfig.model_validate(fields)
    except pydantic.ValidationError as error:
        lines = []
        for problem in error.errors():
            if problem["loc"]:
                subject = f"{prefix}{problem['loc'][0]} = {problem['input']!r}"
            else:
                subject = prefix.rstrip(".") or "the model"
            lines.append(f"{subject}: {explain(problem)}")
        raise UserError("\n".join(lines)) from None


def _override(family: Family, fields: Json, args: Json) -> ModelConfig:
    if unknown := [name for name in args if name not in family.args]:
        lines = [
            f"{family.name} has no model.args.{n}.{did_you_mean(n, family.args)}" for n in unknown
        ]
        raise UserError("\n".join([*lines, f"It has {', '.join(sorted(family.args))}."]))
    typed = {
        name: keys.coerce(value, ModelConfig.model_fields[name].annotation, from_flag=False)
        for name, value in args.items()
    }
    # A pattern of feed-forwards replaces the flavor's way of placing its dense layers.
    replaced = {"n_dense_layers": 0} if typed.get("feed_forwards") else {}
    if type(depth := typed.get("n_layers")) is int:  # Fewer layers take the start of its patterns.
        fields = fields | {key: fields[key][:depth] for key in PATTERN_KEYS}
    model = make_model_config(fields | replaced | typed, "model.args.")
    rope_args = hf.ROPE_ARGS | {"yarn": hf.ROPE_ARGS["yarn"] | {"mscale"}}
    unused = (rope_args["llama3"] | rope_args["yarn"]) - rope_args[model.rope_scaling]
    # This maps each key that has no effect to the setting that is the cause, and its value.
    no_effect: dict[str, tuple[str, object]] = {
        name: ("rope_scaling", model.rope_scaling) for name in unused
    }
    if model.sliding_window and model.layer_types and "sliding" not in model.layer_types:
        no_effect["sliding_window"] = "layer_types", model.layer_types
    if model.sliding_window and not any(map(model.window, range(model.n_layers))):
        no_effect.setdefault("sliding_window", ("mixers", model.mixers))
    no_effect |= {name: (cause, getattr(model, cause)) for name, cause in model.idle_keys().items()}
    if not model.moe_layers:
        no_effect["router"] = "num_experts", model.num_experts
    for name in sorted(no_effect.keys() & args.keys()):
        if getattr(model, name) != fields[name]:
            cause, value = no_effect[name]
            raise UserError(
                f"model.args.{name} does nothing with {cause} = {value!r}. "
                f"Remove it, or change model.args.{cause}."
            )
    defaults = {name: ModelConfig.model_fields[name].default for name in unused}
    return model.model_copy(update=defaults)


def _built_in() -> Iterator[Family]:
    for file in pkgutil.iter_modules(__path__):
        if family := getattr(importlib.import_module(f"{__name__}.{file.name}"), "FAMILY", None):
            yield family


FAMILIES.update((family.name, family) for family in _built_in())
