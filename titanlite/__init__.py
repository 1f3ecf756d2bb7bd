"""titanlite's public API. Everything in the submodules is internal."""

from pathlib import Path as _Path

from titanlite.config.load import load_config
from titanlite.config.schema import Config as _Config

__version__ = "0.1.0"
__all__ = ["load_config", "run"]


def run(config: _Config) -> _Path:
    """Train as `titanlite train` does, and return the run folder."""
    from titanlite.output import configure_logging
    from titanlite.tools.launch import launch

    configure_logging()
    return launch(config)
