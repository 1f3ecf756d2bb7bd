"""Wrote tests/fixtures/corpora, with dolma 1.2.1, datatrove 0.10.1, litdata 0.2.78 and datasets 5.2.0.

With those installed: python -m tests.data.other_writers FOLDER
"""

import sys
from pathlib import Path

import numpy as np

from tests.data.corpora import TEXTS


def documents(largest_id):
    """Return 24 documents of 3 to 26 ids."""
    ids = np.linspace(largest_id, 9, sum(range(3, 27))).astype(np.int64)
    return [part.tolist() for part in np.split(ids, np.cumsum(range(3, 26)))]


def write_dolma(folder, dtype, largest_id):
    from dolma.tokenizer.data_types import TokenizerOutput
    from dolma.tokenizer.memmap_writer import MemmapWriter

    for number, share in enumerate([documents(largest_id), []]):  # One worker got no document.
        with MemmapWriter(f"{folder}/part-{number}-00000", np.dtype(dtype), 512) as writer:
            for ids in share:
                writer.write(TokenizerOutput.from_tokens("id", "source", 0, ids))


def write_datatrove(folder, width, largest_id):
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile

    settings = {"save_loss_metadata": True, "save_final_metadata": True, "token_size": width}
    file = TokenizedFile(str(folder), "00000.ds", tokenizer_name_or_path="a|b", **settings)
    for ids in documents(largest_id):
        file.write(ids, np.ones(len(ids), bool))
    file.close()


def write_litdata(folder, is_flat, items_a_chunk):
    import torch
    from litdata.streaming import Cache, TokensLoader

    loader = TokensLoader() if is_flat else None
    cache = Cache(str(folder), chunk_size=items_a_chunk, item_loader=loader)
    for number, ids in enumerate(documents(128_255)):
        cache[number] = torch.tensor(ids, dtype=torch.int32)
    cache.done()
    cache.merge()


def write_arrow(folder):
    import datasets

    datasets.Dataset.from_dict({"id": range(len(TEXTS)), "text": TEXTS}).save_to_disk(folder)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    for name, write, *arguments in [
        ("dolma-16", write_dolma, "uint16", 50_279),
        ("dolma-32", write_dolma, "uint32", 128_255),
        ("datatrove-16", write_datatrove, 2, 50_279),
        ("datatrove-32", write_datatrove, 4, 128_255),
        ("litdata-flat", write_litdata, True, 25),
        ("litdata-items", write_litdata, False, 13),
        ("datasets", write_arrow),
    ]:
        (out / name).mkdir(parents=True)
        write(out / name, *arguments)
