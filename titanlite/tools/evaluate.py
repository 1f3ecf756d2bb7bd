"""`titanlite eval`: a model's loss on some text."""

import dataclasses
import json
import logging
import math
from collections.abc import Sequence

import rich.console
import rich.progress
import torch

from titanlite.data.formats import ReadOptions
from titanlite.data.held_out import HeldOut
from titanlite.data.sources import Opener
from titanlite.data.tokenizer import load_tokenizer
from titanlite.errors import UserError
from titanlite.nn.context import ForwardContext
from titanlite.ops.backends import pytorch_kernels
from titanlite.tools.model import load_for_inference, open_source

log = logging.getLogger(__name__)

DEFAULT_SEQ_LEN = 2048
BATCH_TOKENS = 4096


@torch.no_grad()
def evaluate(
    model: str,
    inputs: Sequence[str],
    options: ReadOptions,
    seq_len: int | None,
    dtype: str | None,
    as_json: bool,
    base: str | None = None,
) -> None:
    """Print the loss on every token but the first, or on the answers, in rows as in training."""
    source = open_source(model, base)
    tokenizer = load_tokenizer(str(source.tokenizer_path))
    opener = Opener(tokenizer, source.config.vocab_size)
    stream, read_as, _ = opener.local(
        inputs, dataclasses.replace(options, packs=source.config.mask_documents)
    )
    log.info("Read %s.", read_as)
    opener.warn_of_idle_options()
    if len(stream) < 2:
        raise UserError(
            f"{', '.join(inputs)} has under two tokens, so there is nothing to predict."
        )
    text = HeldOut([stream], min(seq_len or source.seq_len or DEFAULT_SEQ_LEN, len(stream) - 1))
    decoder = load_for_inference(source, dtype)
    weight = decoder.tok_embeddings.weight
    kernels = pytorch_kernels(weight.device, weight.dtype)

    nats, text_bytes, tokens = 0.0, 0, 0
    batch_rows = max(1, BATCH_TOKENS // text.seq_len)
    eos = tokenizer.eos if source.config.mask_documents else None
    console = rich.console.Console(stderr=True)
    starts = range(0, text.rows, batch_rows)
    for first in rich.progress.track(
        starts, "Evaluating", console=console, transient=True, disable=not console.is_terminal
    ):
        batch = text.microbatch(range(first, min(first + batch_rows, text.rows)), eos)
        labels = batch.labels[batch.labels >= 0].numpy()
        tokens, text_bytes = tokens + len(labels), text_bytes + tokenizer.byte_count(labels)
        batch = batch.to(weight.device)
        context = ForwardContext(kernels, batch.positions, batch.documents)
        nats += decoder(batch.tokens, batch.labels, context).item()

    if not tokens:
        raise UserError(f"no answer starts within {text.seq_len} tokens. Raise --seq-len.")
    loss = nats / tokens
    knows_bytes = text_bytes and not opener.foreign
    result = {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "bits_per_byte": nats / math.log(2) / text_bytes if knows_bytes else None,
        "tokens": tokens,
        "seq_len": text.seq_len,
    }
    if as_json:
        print(json.dumps(result))
        return
    for name, value in result.items():
        shown = f"{value:.4f}" if isinstance(value, float) else value
        print(f"{name.replace('_', ' ')}: {shown}")
