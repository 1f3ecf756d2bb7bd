"""`titanlite eval`: a model's loss on some text, and its scores on multiple-choice tasks."""

import dataclasses
import json
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import rich.console
import rich.progress
import torch

from titanlite.config.schema import Task
from titanlite.data.choices import Choices
from titanlite.data.formats import ReadOptions
from titanlite.data.held_out import HeldOut
from titanlite.data.loader import Microbatch
from titanlite.data.questions import read_questions
from titanlite.data.sources import Opener
from titanlite.data.tokenizer import load_tokenizer
from titanlite.errors import UserError
from titanlite.nn.context import ForwardContext
from titanlite.nn.decoder import Decoder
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
    tasks: Sequence[Task] = (),
) -> None:
    """Print the loss on every token but the first, or on the answers, in rows as in training."""
    source = open_source(model, base)
    tokenizer = load_tokenizer(str(source.tokenizer_path))
    opener = Opener(tokenizer, source.config.vocab_size)
    seq_len = seq_len or source.seq_len or DEFAULT_SEQ_LEN
    options = dataclasses.replace(options, packs=source.config.mask_documents)
    text = _open_text(opener, inputs, options, seq_len) if inputs else None
    of_records = ReadOptions(skip_bad_lines=options.skip_bad_lines, format=options.format)
    choices = {
        task.name: Choices(
            task.name, read_questions(task, of_records, opener.cache), tokenizer, seq_len
        )
        for task in tasks
    }
    decoder = load_for_inference(source, dtype)
    eos = tokenizer.eos if source.config.mask_documents else None

    result = _loss(decoder, text, opener, eos) if text else {}
    for name, task in choices.items():
        nats = np.concatenate([of_rows for _, _, of_rows in _passes(decoder, task, eos)])
        result.setdefault("tasks", {})[name] = task.scores(nats) | {"questions": len(task.answers)}
    print(json.dumps(result) if as_json else "\n".join(_lines(result)))


def _open_text(
    opener: Opener, inputs: Sequence[str], options: ReadOptions, seq_len: int
) -> HeldOut:
    stream, read_as, _ = opener.local(inputs, options)
    log.info("Read %s.", read_as)
    opener.warn_of_idle_options()
    if len(stream) < 2:
        raise UserError(
            f"{', '.join(inputs)} has under two tokens, so there is nothing to predict."
        )
    return HeldOut([stream], min(seq_len, len(stream) - 1))


def _passes(
    decoder: Decoder, text: HeldOut | Choices, eos: int | None
) -> Iterator[tuple[Microbatch, float, np.ndarray]]:
    """Yield each batch with its summed loss, and that of each of its rows."""
    weight = decoder.tok_embeddings.weight
    kernels = pytorch_kernels(weight.device, weight.dtype)
    batch_rows = max(1, BATCH_TOKENS // text.longest)
    console = rich.console.Console(stderr=True)
    starts = range(0, text.rows, batch_rows)
    for first in rich.progress.track(
        starts, "Evaluating", console=console, transient=True, disable=not console.is_terminal
    ):
        batch = text.microbatch(range(first, min(first + batch_rows, text.rows)), eos)
        tokens, labels, positions, documents = batch.to(weight.device)
        context = ForwardContext(kernels, positions, documents)
        nats = decoder(tokens, labels, context).item()
        assert context.outputs.token_losses is not None
        yield batch, nats, context.outputs.token_losses.sum(1, dtype=torch.float64).cpu().numpy()


def _loss(decoder: Decoder, text: HeldOut, opener: Opener, eos: int | None) -> dict[str, Any]:
    nats, text_bytes, tokens = 0.0, 0, 0
    for batch, of_batch, _ in _passes(decoder, text, eos):
        labels = batch.labels[batch.labels >= 0].numpy()
        nats, tokens = nats + of_batch, tokens + len(labels)
        text_bytes += opener.tokenizer.byte_count(labels)
    if not tokens:
        raise UserError(f"no answer starts within {text.seq_len} tokens. Raise --seq-len.")
    knows_bytes = text_bytes and not opener.foreign
    return {
        "loss": nats / tokens,
        "perplexity": math.exp(min(nats / tokens, 700)),
        "bits_per_byte": nats / math.log(2) / text_bytes if knows_bytes else None,
        "tokens": tokens,
        "seq_len": text.seq_len,
    }


def _lines(result: dict[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in result.items():
        if name == "tasks":
            for task, scores in value.items():
                yield f"{task}:"
                yield from _lines(scores, "  ")
        else:
            shown = f"{value:.4f}" if isinstance(value, float) else value
            yield f"{indent}{name.replace('_', ' ')}: {shown}"
