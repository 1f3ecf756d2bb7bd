"""Which rows this rank trains on in each step."""

import numpy as np

from titanlite.config.schema import Config
from titanlite.data.corpus import Corpus
from titanlite.data.loader import Batch, to_microbatch
from titanlite.data.tokenizer import load_tokenizer
from titanlite.errors import UserError
from titanlite.models import resolve
from titanlite.parallel.layout import plan_batching
from titanlite.parallel.world import World


class Feed:
    def __init__(self, config: Config, world: World) -> None:
        shape = resolve(config.model)[1]
        self.world = world
        self.batching = plan_batching(config.training, world.layout)
        self.tokenizer = load_tokenizer(config.model.hf_assets_path)
        if self.tokenizer.vocab_size > shape.vocab_size:
            raise UserError(
                f"the tokenizer {config.model.hf_assets_path} has {self.tokenizer.vocab_size} tokens "
                f"and the model only {shape.vocab_size}. Set model.args.vocab_size = {self.tokenizer.vocab_size}."
            )
        self.corpus = Corpus(config.training, self.tokenizer, config.debug.seed)
        self.eos = self.tokenizer.eos if shape.mask_documents else None

    def batch(self, step: int) -> Batch:
        """Step n is the global rows [(n - 1) x batch, n x batch). Each rank takes a run of them."""
        batching = self.batching
        each = batching.microbatch * batching.accumulation
        first = (step - 1) * batching.rows + self.world.data_rank * each
        rows = self.corpus.rows(np.arange(first, first + each))
        parts = [to_microbatch(part, self.eos) for part in np.split(rows, batching.accumulation)]
        return Batch(parts, batching.rows, batching.rows * (rows.shape[1] - 1))
