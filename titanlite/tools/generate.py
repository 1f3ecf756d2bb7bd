"""`titanlite generate`: continue a prompt, with a key-value cache of fixed size."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from titanlite.data.tokenizer import Tokenizer, load_tokenizer
from titanlite.errors import UserError
from titanlite.nn.cache import new_cache
from titanlite.nn.context import Context
from titanlite.nn.decoder import Decoder
from titanlite.ops.kernels import choose_kernels
from titanlite.tools.model import load_for_inference, open_stored

PREFILL_TOKENS = 128


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.8
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None

    def pick(self, logits: Tensor, random: torch.Generator) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        values, tokens = logits.float().cpu().topk(min(self.top_k or len(logits), len(logits)))
        probs = ((values - values[0]).double() / self.temperature).softmax(-1)
        probs[1:] *= probs.cumsum(-1)[:-1] < self.top_p
        return int(tokens[torch.multinomial(probs, 1, generator=random)])


class Generator:
    """Continues one prompt at a time, up to `length` tokens in all."""

    def __init__(self, model: Decoder, length: int) -> None:
        weight = model.norm.weight
        self.model, self.length, self.device = model, length, weight.device
        self.kernels = choose_kernels(weight.device, weight.dtype, None)
        self.cache = new_cache(model.shape, length, weight.detach())

    def _logits(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.model(tokens, None, Context(self.kernels, positions), self.cache)[0, -1]

    @torch.no_grad()
    def _feed(self, tokens: Sequence[int], start: int) -> Tensor:
        positions = torch.arange(start, start + len(tokens), device=self.device)[None]
        return self._logits(torch.tensor([tokens], device=self.device), positions)

    def tokens(
        self, prompt: Sequence[int], count: int, sampling: Sampling, vocab_size: int
    ) -> Iterator[int]:
        """Yield `count` new tokens. Ids from `vocab_size` on only pad the model, and are never picked."""
        assert prompt and len(prompt) + count <= self.length
        random = torch.Generator()
        random.manual_seed(random.seed() if sampling.seed is None else sampling.seed % 2**64)
        for start in range(0, len(prompt) - 1, PREFILL_TOKENS):
            self._feed(prompt[:-1][start : start + PREFILL_TOKENS], start)
        token = prompt[-1]
        for position in range(len(prompt) - 1, len(prompt) - 1 + count):
            token = sampling.pick(self._feed([token], position)[:vocab_size], random)
            yield token


def stream_text(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """Yield text as it becomes whole, until the end of the document. A character may span tokens."""
    context, waiting = prompt[-4:], []
    for token in tokens:
        if token == tokenizer.eos:
            break
        waiting.append(token)
        text = tokenizer.decode(context + waiting)
        if not text.endswith("\ufffd"):
            yield text[len(tokenizer.decode(context)) :]
            context, waiting = waiting, []
    yield tokenizer.decode(waiting)


def generate(
    model: str, prompt: str, count: int, sampling: Sampling, dtype: str | None = None
) -> None:
    stored = open_stored(model)
    tokenizer = load_tokenizer(str(stored.tokenizer_path))
    prompt = os.fsencode(prompt).decode(errors="replace")  # An argument may be any bytes.
    ids = tokenizer.opening + tokenizer.encode(prompt) or [tokenizer.eos]
    if max(ids) >= stored.shape.vocab_size:
        raise UserError(
            f"the prompt has the token {max(ids)}, but the model's vocabulary is "
            f"{stored.shape.vocab_size}. Put the model's own tokenizer in {stored.tokenizer_path}."
        )
    generator = Generator(load_for_inference(stored, dtype), len(ids) + count)
    for text in stream_text(
        tokenizer, ids, generator.tokens(ids, count, sampling, tokenizer.vocab_size)
    ):
        print(text, end="", flush=True)
    print()
