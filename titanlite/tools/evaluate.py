"""`titanlite eval`: a model's loss on some text."""

import json
import math
from collections.abc import Sequence

import rich.console
import rich.progress
import torch

from titanlite.data.held_out import HeldOut
from titanlite.data.readers import TextOptions
from titanlite.data.sources import Opener
from titanlite.data.tokenizer import load_tokenizer
from titanlite.errors import UserError
from titanlite.nn.context import Context
from titanlite.ops.kernels import choose_kernels
from titanlite.tools.model import load_for_inference, open_stored

DEFAULT_SEQ_LEN = 2048
BATCH_TOKENS = 4096


@torch.no_grad()
def evaluate(
    model: str,
    inputs: Sequence[str],
    options: TextOptions,
    seq_len: int | None,
    dtype: str | None,
    as_json: bool,
) -> None:
    """Documents are packed into rows as in training, and every token but the first is predicted."""
    stored = open_stored(model)
    tokenizer = load_tokenizer(str(stored.tokenizer_path))
    opener = Opener(tokenizer, stored.shape.vocab_size)
    stream = opener.local(inputs, options)
    if len(stream) < 2:
        raise UserError(
            f"{', '.join(inputs)} has under two tokens, so there is nothing to predict."
        )
    text = HeldOut([stream], min(seq_len or stored.seq_len or DEFAULT_SEQ_LEN, len(stream) - 1))
    decoder = load_for_inference(stored, dtype)
    weight = decoder.norm.weight
    kernels = choose_kernels(weight.device, weight.dtype, None)

    nats = text_bytes = 0.0
    batch = max(1, BATCH_TOKENS // text.seq_len)
    console = rich.console.Console(stderr=True)
    starts = range(0, text.rows, batch)
    for first in rich.progress.track(
        starts, "Evaluating", console=console, transient=True, disable=not console.is_terminal
    ):
        part = text.microbatch(
            range(first, min(first + batch, text.rows)),
            tokenizer.eos if stored.shape.mask_documents else None,
        )
        text_bytes += tokenizer.byte_count(part.labels[part.labels >= 0].numpy())
        part = part.to(weight.device)
        nats += decoder(
            part.tokens, part.labels, Context(kernels, part.positions, part.documents)
        ).item()

    loss = nats / (len(stream) - 1)
    result = {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "bits_per_byte": nats / math.log(2) / text_bytes
        if text_bytes and not opener.foreign
        else None,
        "tokens": len(stream) - 1,
        "seq_len": text.seq_len,
    }
    if as_json:
        print(json.dumps(result))
        return
    for name, value in result.items():
        print(f"{name.replace('_', ' ')}: {f'{value:.4f}' if isinstance(value, float) else value}")
