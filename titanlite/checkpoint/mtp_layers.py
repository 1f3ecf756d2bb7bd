"""How DeepSeek stores multi-token prediction: as further layers, which every family follows."""

import itertools
import re
from collections.abc import Container

from titanlite.nn.config import ModelConfig

CONFIG_KEY = "num_nextn_predict_layers"
_COPY = re.compile(r"model\.layers\.\d+\.(embed_tokens|shared_head\.head)\.weight")


def stored_layers(model: ModelConfig, names: Container[str]) -> int:
    """Count by the tensors. transformers writes `CONFIG_KEY` although it saves no such layer."""
    absent = (
        f"model.layers.{model.n_layers + n}.eh_proj.weight" not in names for n in itertools.count()
    )
    return next(number for number, is_absent in enumerate(absent) if is_absent)


def copies_of(name: str, model: ModelConfig) -> list[str]:
    """Return the further names of our tensor. Each layer has the embedding and the head again."""
    head = "tok_embeddings.weight" if model.tie_embeddings else "output.weight"
    sources = {"embed_tokens": "tok_embeddings.weight", "shared_head.head": head}
    return [
        f"model.layers.{layer}.{part}.weight"
        for layer in range(model.n_layers, model.n_blocks)
        for part, source in sources.items()
        if source == name
    ]


def is_copy(stored_name: str) -> bool:
    return bool(_COPY.fullmatch(stored_name))


def layer_of(name: str) -> int:
    """Return the layer that one of our tensors is in, or -1."""
    return int(name.split(".")[1]) if name.startswith("layers.") else -1


def with_layers(model: ModelConfig, count: int) -> ModelConfig:
    return model.model_copy(update={"mtp_layers": count})
