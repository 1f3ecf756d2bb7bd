"""titanlite's public API. `titanlite.extend` is public too, and every other submodule is internal.

Importing it does not load PyTorch.
"""

from __future__ import annotations

import typing as _typing

from titanlite.config.load import load_config
from titanlite.models.register import register_family

if _typing.TYPE_CHECKING:
    from os import PathLike
    from pathlib import Path

    import torch

    from titanlite.config.schema import Config

__version__ = "0.1.0"
__all__ = ["load_config", "load_model", "register_family", "run"]


def run(config: Config) -> Path:
    """Train as `titanlite train` does, and return the run folder."""
    from titanlite.output import configure_logging
    from titanlite.tools.train import launch

    configure_logging()
    return launch(config)


def load_model(
    model: str | PathLike[str],
    dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
    *,
    base: str | PathLike[str] | None = None,
) -> torch.nn.Module:
    """Load a run folder, a checkpoint, a Hugging Face folder or a Hub name, by default in fp32.

    The result maps tokens [batch, seq] to logits [batch, seq, vocabulary]. `base` says where the
    weights under LoRA adapters are, if they have moved.
    """
    import torch

    from titanlite.tools.model import load, open_source

    return load(open_source(model, base), dtype or torch.float32, device)
