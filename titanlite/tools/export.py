"""`titanlite export`: any MODEL to a Hugging Face folder."""

import logging
from pathlib import Path

import torch

from titanlite.checkpoint.export import export
from titanlite.data.tokenizer import load_tokenizer
from titanlite.errors import UserError
from titanlite.tools.model import open_stored

log = logging.getLogger(__name__)


def export_command(model: str, out: Path, dtype: str) -> None:
    stored = open_stored(model)
    try:
        tokenizer = load_tokenizer(str(stored.tokenizer_path))
    except UserError as error:
        log.warning("The export will have no tokenizer: %s", error)
        tokenizer = None
    export(stored, tokenizer, out, getattr(torch, dtype))
    print(f"Exported {stored.path} to {out}, in {dtype}.")
