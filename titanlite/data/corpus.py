"""The training text as numbered rows of tokens."""

import hashlib
import logging
import sysconfig
from pathlib import Path

import numpy as np

from titanlite.config.load import read_text
from titanlite.config.schema import Training
from titanlite.data.order import shuffled
from titanlite.data.tokenizer import Tokenizer
from titanlite.errors import UserError

log = logging.getLogger(__name__)


class Corpus:
    def __init__(self, config: Training, tokenizer: Tokenizer, seed: int) -> None:
        if config.dataset_path:
            path = Path(config.dataset_path)
            files = sorted(f for f in path.rglob("*") if f.is_file()) if path.is_dir() else [path]
        elif config.dataset in ("python_stdlib", "c4_test"):
            if config.dataset == "c4_test":
                log.warning("c4_test means the built-in corpus, Python's standard library.")
            files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        else:
            raise UserError(
                f"training.dataset = {config.dataset!r} is not known. Set training.dataset_path."
            )
        texts = [text for file in files if (text := read_text(file)).strip()]
        documents = [
            np.r_[tokenizer.opening, ids, tokenizer.eos] for ids in tokenizer.encode_batch(texts)
        ]
        self.tokens = np.concatenate([[], *documents]).astype(np.int64)
        self.seq_len, self.seed = config.seq_len, seed
        self.size = (len(self.tokens) - 1) // config.seq_len
        if self.size < 1:
            raise UserError(
                f"{config.dataset_path} is shorter than one row. Lower training.seq_len."
            )
        self.fingerprint = hashlib.sha256(self.tokens.tobytes()).hexdigest()[:16]

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        epochs, index = np.divmod(numbers, self.size)
        for epoch in np.unique(epochs):
            index[epochs == epoch] = shuffled(
                index[epochs == epoch], self.size, f"{self.seed}/{epoch}"
            )
        return self.tokens[index[:, None] * self.seq_len + np.arange(self.seq_len + 1)]
