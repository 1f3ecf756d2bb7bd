"""The protocol of all state that affects a later step, and how a checkpoint holds that state."""

import json
from collections.abc import Container, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from titanlite.checkpoint.weights import Checkpoint
from titanlite.errors import UserError
from titanlite.parallel.shards import locate


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]:
        """Return tensors, dicts of tensors and JSON values, under their keys in a checkpoint."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up `state`: the tensors of `state_dict`, filled in place, and all stored values."""


def split(state: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors, for the checkpoint's shards, and the other values, for its state.json."""
    tensors, values = {}, {}
    for key, value in state.items():
        if isinstance(value, Tensor):
            tensors[key] = value
        elif _is_dict_of_tensors(value):
            tensors |= {f"{key}.{name}": tensor for name, tensor in value.items()}
        else:
            values[key] = _as_json(key, value)
    return tensors, values


@torch.no_grad()
def restore(part: Stateful, checkpoint: Checkpoint) -> list[str]:
    """Return the keys of the tensors that were read."""
    state = part.state_dict()
    tensors, values = split(state)
    for key, tensor in tensors.items():
        if (stored := checkpoint.tensors.shapes.get(key)) != tuple(tensor.shape):
            raise UserError(
                f"{key} is {'missing' if stored is None else list(stored)} in {checkpoint.path}, "
                f"and this job needs {list(tensor.shape)}.\nRestore the optimizer and the plug-ins "
                "that it was saved with, and keep frozen what optimizer.groups or an mtp_loss_coeff of "
                "0 froze then. Or start a new run from it with checkpoint.initial_load_path."
            )
        local, region = locate(tensor)
        if local.numel():
            local.copy_(checkpoint.tensors.read(key, region))
    filled = {key: value for key, value in state.items() if key not in values}
    part.load_state_dict(values | checkpoint.state | filled)
    return list(tensors)


def check_all_read(checkpoint: Checkpoint, prefixes: Sequence[str], read: Container[str]) -> None:
    """Refuse a resume that would drop stored tensors whose keys have one of these prefixes."""
    for key in checkpoint.tensors.shapes:
        if key.startswith(tuple(prefixes)) and key not in read:
            raise UserError(
                f"{checkpoint.path} has {key}, and this job has no such state to fill.\nRestore the "
                "optimizer that it was saved with. A plug-in must create its tensors in __init__, "
                "or an optimizer in its first step."
            )


def _is_dict_of_tensors(value: Any) -> bool:
    is_filled_dict = isinstance(value, dict) and bool(value)
    return is_filled_dict and all(isinstance(each, Tensor) for each in value.values())


def _as_json(key: str, value: Any) -> Any:
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise UserError(
            f"a checkpoint cannot hold {key}: {error}. Make it a tensor, a dict of tensors, or a "
            "value that JSON has."
        ) from None
