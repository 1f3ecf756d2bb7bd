"""Refuses to start from weights with another tokenizer than the one that they learned."""

import logging

from titanlite.checkpoint.weights import WeightSource
from titanlite.config.schema import Config
from titanlite.data.tokenizer import file_in, load_tokenizer
from titanlite.data.tokenizer_match import difference
from titanlite.errors import UserError

log = logging.getLogger(__name__)


def check_tokenizer(config: Config, weights: WeightSource, recorded: str | None) -> None:
    """`recorded` is the fingerprint in the checkpoint that is resumed, if one is."""
    name, folder = config.model.hf_assets_path, weights.tokenizer_path
    if file_in(folder) is None:
        log.info("%s holds no tokenizer, so %s is taken to be its own.", weights.path, name)
        return
    try:
        theirs = load_tokenizer(str(folder))
    except UserError as error:
        log.warning("%s cannot be compared with the weights' own tokenizer: %s", name, error)
        return
    if (found := difference(theirs, load_tokenizer(name, recorded))) is None:
        return
    problem = f"the weights in {weights.path} learned another tokenizer than {name}: {found}"
    if not config.checkpoint.allow_new_tokenizer:
        raise UserError(
            f"{problem}. Use theirs by --model.hf_assets_path={folder}, or accept the new one by "
            "--checkpoint.allow_new_tokenizer."
        )
    log.warning("As checkpoint.allow_new_tokenizer allows, %s.", problem)
