"""`titanlite export`: write any MODEL as a Hugging Face folder."""

import logging
from pathlib import Path

import torch

from titanlite.checkpoint.adapted import Adapted
from titanlite.checkpoint.export import export, new_folder
from titanlite.checkpoint.peft import write_peft
from titanlite.data.tokenizer import load_tokenizer
from titanlite.errors import UserError
from titanlite.tools.model import open_source

log = logging.getLogger(__name__)


def export_command(
    model: str,
    out: Path,
    dtype: str,
    adapter: bool = False,
    base: str | None = None,
    with_mtp: bool = True,
) -> None:
    source = open_source(model, base)
    if not (with_mtp or source.config.mtp_layers):
        log.warning("%s has no layers of multi-token prediction to leave out.", model)
    if adapter:
        if not isinstance(source, Adapted):
            raise UserError(f"{model} has no LoRA adapters. Export it without --adapter.")
        with new_folder(out) as folder:
            write_peft(source, folder, getattr(torch, dtype))
        print(f"Exported the adapters of {source.path} to {out}. Their base is {source.base_name}.")
        return
    try:
        tokenizer = load_tokenizer(str(source.tokenizer_path))
    except UserError as error:
        log.warning("The export will have no tokenizer: %s", error)
        tokenizer = None
    export(source, tokenizer, out, getattr(torch, dtype), with_mtp)
    print(f"Exported {source.path} to {out}, in {dtype}.")
