"""The public surface for plug-ins. docs/extending.md walks through it.

Each function registers a part under a name. A job uses the part only if its config has that name.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, get_origin

import pydantic
from torch import nn
from torch.optim import Optimizer

from titanlite import plugins
from titanlite.config.keys import base_type
from titanlite.config.schema import Config, Section
from titanlite.errors import UserError
from titanlite.models.register import register_family
from titanlite.nn.attention import CausalAttention, GroupedQueryAttention
from titanlite.nn.block_config import FeedForwardConfig, MixerConfig, NormConfig, RouterConfig
from titanlite.nn.context import ForwardContext
from titanlite.nn.decoder import ExtraLoss, LossInputs
from titanlite.nn.feed_forward import FeedForward
from titanlite.nn.init import Init
from titanlite.nn.layers import Linear, RmsNorm
from titanlite.nn.mixer import Heads, Mixer
from titanlite.nn.roles import Role
from titanlite.nn.router import Router
from titanlite.nn.sharding import Sharding, sharding_of
from titanlite.optim.groups import ParameterGroup
from titanlite.train.callbacks import Callback, Run

__all__ = [
    "Callback",
    "CausalAttention",
    "Config",
    "FeedForward",
    "FeedForwardConfig",
    "ForwardContext",
    "GroupedQueryAttention",
    "Heads",
    "Init",
    "Linear",
    "LossInputs",
    "Mixer",
    "MixerConfig",
    "NormConfig",
    "ParameterGroup",
    "RmsNorm",
    "Role",
    "Router",
    "RouterConfig",
    "Run",
    "Section",
    "Sharding",
    "Tokenizer",
    "register_callback",
    "register_family",
    "register_feed_forward",
    "register_loss",
    "register_mixer",
    "register_norm",
    "register_optimizer",
    "register_router",
    "register_schedule",
    "register_section",
    "register_source",
]

# A config may have these tables too, under torchtitan's keys.
_TORCHTITAN_SECTIONS = ("experimental", "fault_tolerance", "float8", "memory_estimation", "mx")


class Tokenizer(Protocol):
    """What a source is given of the job's tokenizer."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def eos(self) -> int: ...

    def encode(self, text: str) -> list[int]: ...


def register_section(name: str, section: type[Section]) -> None:
    """Add the table `[name]` to the config. `section.of(config)` then returns a job's values."""
    _require_subclass(section, Section, "config section", name)
    if name.lower() in (*Config.model_fields, *_TORCHTITAN_SECTIONS) or hasattr(Config, name):
        raise UserError(f"the config section name {name!r} is taken. Choose another.")
    if upper := [key for key in section.model_fields if key != key.lower()]:
        raise UserError(f"the key {name}.{upper[0]} should be in lower case.")
    if tables := [key for key, field in section.model_fields.items() if _is_dict(field.annotation)]:
        raise UserError(f"the key {name}.{tables[0]} is a dict. Make it a Section, or a list.")
    try:
        section()
    except pydantic.ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise UserError(f"the key {name}.{key} needs a default.") from None
    plugins.SECTIONS.add(name, section)


def register_mixer(name: str, mixer: type[Mixer], settings: type[Section] | None = None) -> None:
    """Add a choice for `model.args.mixers`. It is built as `mixer(MixerConfig)`.

    Here and in the next three, `settings` is a config section that the part gets as
    `config.settings`, and that checkpoints store with the model. It is registered if it is new.
    """
    _require_subclass(mixer, Mixer, "mixer", name)
    if sharding_of(mixer).tensor_parallel and not sharding_of(mixer).by_input:
        raise UserError(f"the mixer {name!r} declares tensor_parallel, so it needs by_input.")
    _register_part(plugins.MIXERS, name, mixer, settings)


def register_feed_forward(
    name: str, feed_forward: type[nn.Module], settings: type[Section] | None = None
) -> None:
    """Add a choice for `model.args.feed_forwards`, built as `feed_forward(FeedForwardConfig)`.

    Its `forward(x, context)` maps each token on its own.
    """
    _require_subclass(feed_forward, nn.Module, "feed-forward", name)
    _register_part(plugins.FEED_FORWARDS, name, feed_forward, settings)


def register_norm(name: str, norm: type[nn.Module], settings: type[Section] | None = None) -> None:
    """Add a choice for `model.args.norm`, built as `norm(NormConfig)` and called as `norm(x)`."""
    _require_subclass(norm, nn.Module, "norm", name)
    _register_part(plugins.NORMS, name, norm, settings)


def register_router(name: str, router: type[Router], settings: type[Section] | None = None) -> None:
    """Add a choice for `model.args.router`. It is built as `router(RouterConfig)`."""
    _require_subclass(router, Router, "router", name)
    _register_part(plugins.ROUTERS, name, router, settings)


def register_optimizer(
    name: str, build: Callable[[list[ParameterGroup], Config], Optimizer | Sequence[Optimizer]]
) -> None:
    """Add a choice for `optimizer.name`. `build(groups, config)` returns one optimizer or several."""
    plugins.OPTIMIZERS.add(name, build)


def register_schedule(name: str, schedule: Callable[[int, Config], float]) -> None:
    """Add a choice for `lr_scheduler.name`. `schedule(step, config)` multiplies `optimizer.lr`."""
    plugins.SCHEDULES.add(name, schedule)


def register_loss(
    name: str,
    loss: Callable[[LossInputs, ForwardContext, Config], None],
    sharding: Sharding | None = None,
) -> None:
    """Add a choice for `training.extra_losses`. `loss` calls `add_loss` on the context.

    If it treats each token on its own, `sharding` may declare tensor and context parallelism.
    """
    plugins.LOSSES.add(name, ExtraLoss(loss, sharding or Sharding()))


def register_callback(name: str, callback: type[Callback]) -> None:
    """Add a choice for `training.callbacks`."""
    _require_subclass(callback, Callback, "callback", name)
    plugins.CALLBACKS.add(name, callback)


def register_source(
    name: str, build: Callable[[Config, Tokenizer], Callable[[int], Sequence[int]]]
) -> None:
    """Add a choice for `training.dataset`, and for the entries of `training.sources`.

    `build(config, tokenizer)` returns a function from a row's number to its `seq_len + 1` token
    ids. It must always give the same row for a number, which is what makes a resume exact.
    """
    plugins.SOURCES.add(name, build)


def _register_part(
    registry: plugins.Registry, name: str, part: type, settings: type[Section] | None
) -> None:
    if settings is not None and settings not in plugins.SECTIONS.values():
        register_section(name, settings)
    registry.add(name, part)
    for section_name, section in plugins.SECTIONS.items():
        if section is settings:
            plugins.SECTION_OF_PART[registry.kind, name.lower()] = section_name


def _is_dict(annotation: Any) -> bool:
    kind = base_type(annotation)
    return (get_origin(kind) or kind) is dict


def _require_subclass(value: Any, base: type, kind: str, name: str) -> None:
    if not (isinstance(value, type) and issubclass(value, base)):
        raise UserError(f"the {kind} {name!r} should be a subclass of {base.__name__}.")
