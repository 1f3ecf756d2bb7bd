"""`titanlite generate`: continue a prompt, with a key-value cache of fixed size."""

import itertools
import logging
import math
import os
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from titanlite import torch_private
from titanlite.checkpoint.metadata import read_metadata
from titanlite.data.tokenizer import Tokenizer, load_tokenizer
from titanlite.errors import UserError
from titanlite.nn.context import ForwardContext
from titanlite.nn.decoder import Decoder
from titanlite.nn.sharding import declared
from titanlite.ops.backends import Target, pytorch_kernels
from titanlite.ops.compiler import check_compiler
from titanlite.ops.devices import capability_of, use_gpu
from titanlite.tools.model import load_for_inference, open_source

log = logging.getLogger(__name__)

PREFILL_TOKENS = 128
CACHE_MULTIPLE = 512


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
        # Drop each token for which the likelier ones already add up to top_p.
        probs[1:] *= probs.cumsum(-1)[:-1] < self.top_p
        return int(tokens[torch.multinomial(probs, 1, generator=random)])


class Generator:
    """Continues one prompt at a time, up to `length` tokens in all.

    Prompts are read eagerly, and only the step for one new token is compiled. So it compiles once,
    here, for any prompt, and holds the same memory from its first call on.
    """

    def __init__(
        self, model: Decoder, length: int, backend: str | None = None, cuda_graphs: bool = False
    ) -> None:
        weight = model.tok_embeddings.weight
        self.model, self.length, self.device = model, length, weight.device
        self.kernels = pytorch_kernels(weight.device, weight.dtype)
        mixers = [block.attention for block in model.blocks.values()]
        self.text = torch.zeros(1, length, dtype=torch.int64, device=self.device)
        self.cache = []
        if all(declared(type(mixer), "new_cache") for mixer in mixers):
            self.cache = [mixer.new_cache(length, weight.detach()) for mixer in mixers]
        else:
            log.info("A mixer has no new_cache, so each new token reads the whole text again.")
        self.step: Callable[[Tensor, Tensor], Tensor] = self._logits
        if backend is not None:
            self._compile(backend, cuda_graphs)

    def _compile(self, backend: str, cuda_graphs: bool) -> None:
        if cuda_graphs:  # A graph may write only to tensors that never move.
            for tensor in itertools.chain([self.text], *self.cache):
                torch_private.mark_static_address(tensor)
        options: Any = {"mode": "reduce-overhead"} if cuda_graphs else {}
        self.step = torch.compile(
            self._logits, backend=backend, fullgraph=True, dynamic=False, **options
        )
        self._feed([0], 0, self.step)
        if cuda_graphs:
            # The graphs are recorded in the second call and first replayed in the third.
            for _ in range(2):
                self._feed([0], 0, self.step)
            # Recording empties the allocator's cache, so the total may even fall. Count their pool.
            segments = torch.cuda.memory_snapshot()
            pool = sum(each["total_size"] for each in segments if any(each["segment_pool_id"]))
            log.info(
                "CUDA graphs are warm. They hold %d MiB of the %d MiB that are reserved.",
                pool >> 20,
                torch.cuda.memory_reserved(self.device) >> 20,
            )

    def _logits(self, tokens: Tensor, positions: Tensor) -> Tensor:
        if not self.cache:  # The rest of `text` is padding, which no earlier position sees.
            self.text[:, positions[0]] = tokens
            return self.model(self.text)[0, positions[0, -1:]][0]
        return self.model(tokens, None, ForwardContext(self.kernels, positions), self.cache)[0, -1]

    @torch.no_grad()
    def _feed(self, tokens: Sequence[int], start: int, run: Callable[..., Tensor]) -> Tensor:
        positions = torch.arange(start, start + len(tokens), device=self.device)[None]
        return run(torch.tensor([tokens], device=self.device), positions)

    def tokens(
        self, prompt: Sequence[int], count: int, sampling: Sampling, vocab_size: int
    ) -> Iterator[int]:
        """Yield `count` new tokens. Ids from `vocab_size` on only pad the model, and are never picked."""
        assert prompt and len(prompt) + count <= self.length
        random = torch.Generator()
        random.manual_seed(random.seed() if sampling.seed is None else sampling.seed % 2**64)
        for start in range(0, len(prompt) - 1, PREFILL_TOKENS):
            self._feed(prompt[:-1][start : start + PREFILL_TOKENS], start, self._logits)
        token = prompt[-1]
        for position in range(len(prompt) - 1, len(prompt) - 1 + count):
            token = sampling.pick(self._feed([token], position, self.step)[:vocab_size], random)
            yield token


def stream_text(
    tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int], stop_ids: Container[int] = ()
) -> Iterator[str]:
    """Yield text as it becomes whole, up to a stop id or the end of the document.

    A character may span tokens.
    """
    context, waiting = prompt[-4:], []
    for token in tokens:
        if token == tokenizer.eos or token in stop_ids:
            break
        waiting.append(token)
        text = tokenizer.decode(context + waiting)
        if not text.endswith("\ufffd"):
            yield text[len(tokenizer.decode(context)) :]
            context, waiting = waiting, []
    yield tokenizer.decode(waiting)


def generate(
    model: str,
    prompt: str,
    count: int,
    sampling: Sampling,
    dtype: str | None = None,
    compiled: bool = False,
    cuda_graphs: bool = False,
    base: str | None = None,
) -> None:
    device = torch.device("cuda" if use_gpu() else "cpu")
    if cuda_graphs and device.type != "cuda":
        raise UserError("--cuda-graphs needs a GPU. Use --compile alone.")
    if compiled := compiled or cuda_graphs:
        check_compiler("inductor", device, "--compile")
    source = open_source(model, base)
    tokenizer = load_tokenizer(str(source.tokenizer_path))
    stop_ids = read_metadata(source).stop_ids
    prompt = os.fsencode(prompt).decode(errors="replace")  # An argument may be any bytes.
    ids = (tokenizer.opening + tokenizer.encode(prompt)) or [tokenizer.eos]
    if max(ids) >= source.config.vocab_size:
        raise UserError(
            f"the prompt has the token {max(ids)}, but the model's vocabulary is "
            f"{source.config.vocab_size}. Put the model's own tokenizer in {source.tokenizer_path}."
        )
    decoder, length = load_for_inference(source, dtype), len(ids) + count
    target = Target(capability_of(device), decoder.tok_embeddings.weight.dtype)
    if cuda_graphs and decoder.routers and not target.has_native_grouped_mm:
        raise UserError(
            "--cuda-graphs with experts needs bfloat16 on Hopper or Blackwell. Use --compile alone."
        )
    if compiled:  # With few distinct lengths, the next command finds its code in PyTorch's cache.
        length = math.ceil(length / CACHE_MULTIPLE) * CACHE_MULTIPLE
    generator = Generator(decoder, length, "inductor" if compiled else None, cuda_graphs)
    tokens = generator.tokens(ids, count, sampling, tokenizer.vocab_size)
    for text in stream_text(tokenizer, ids, tokens, stop_ids):
        print(text, end="", flush=True)
    print()
