"""A tiktoken model file holds only ranks. This finds the pattern and special tokens that go with it."""

import base64
from pathlib import Path
from typing import Any

import tiktoken

from titanlite.data.declared_tokens import CONFIG, Declared
from titanlite.errors import UserError

_NOT_HAN = r"&&[^\p{Han}]"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}" + _NOT_HAN + "]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}" + _NOT_HAN + "]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_NOT_WORDS = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {
    "llama3": "|".join([_CONTRACTION, _LEAD + r"\p{L}+", _NOT_WORDS]),
    "kimi": "|".join(
        [
            r"[\p{Han}]+",
            f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?",
            f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?",
            _NOT_WORDS,
        ]
    ),
}
KIMI_MODULES = ("tokenization_kimi.", "tokenization_moonshot.")
"""Kimi-K2's and Moonlight's folders name these. Both split text alike."""
RESERVED = 256
"""How many special tokens follow the ranks, in both of these."""
LLAMA3_SPECIALS = [
    f"<|{name}|>"
    for name in (
        *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
        *("finetune_right_pad_id", "reserved_special_token_2", "start_header_id", "end_header_id"),
        *("eom_id", "eot_id", "python_tag"),
        *(f"reserved_special_token_{n}" for n in range(3, 248)),
    )
]
LLAMA3_SIZE = 128_000
LLAMA3_MARKS = {"INk=": 100_256, "2KfZ": 100_257, "4Liy4Lg=": 100_258, "6ZSm": 127_999}
"""Some of the ranks that Llama 3 added to those of cl100k_base."""


def read_ranks(file: Path) -> dict[bytes, int]:
    ranks = {}
    for number, line in enumerate(file.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines(), 1):
        if not line.strip():
            continue
        try:
            token, rank = line.split()
            ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError:
            raise UserError(
                f"{file}, line {number}: not a line of a tiktoken model (base64, a space, a rank). "
                "For a SentencePiece model, give its tokenizer.json."
            ) from None
    if any(bytes([n]) not in ranks for n in range(256)) or len(set(ranks.values())) < len(ranks):
        raise UserError(
            f"{file} lacks single bytes or repeats a rank. Is it cut off? Fetch it again."
        )
    return ranks


def find_pattern(file: Path, ranks: dict[bytes, int], settings: dict[str, Any]) -> str:
    """Return a regular expression, or the name of one in `PATTERNS`."""
    given = settings.get("pat_str")
    if isinstance(given, str) and given:
        return given.lower() if given.lower() in PATTERNS else given
    if given is None and any(module in str(settings.get("auto_map")) for module in KIMI_MODULES):
        return "kimi"
    marked = all(ranks.get(base64.b64decode(token)) == n for token, n in LLAMA3_MARKS.items())
    if given is None and len(ranks) == LLAMA3_SIZE and marked:
        return "llama3"
    raise UserError(
        f"{file} holds tiktoken ranks, which do not say how text is split before them. Say it in "
        f'{file.with_name(CONFIG)}, as {{"pat_str": "llama3"}}, {{"pat_str": "kimi"}} or '
        '{"pat_str": "A REGULAR EXPRESSION", "eos_token": "<|endoftext|>"}.'
    )


def find_specials(
    file: Path, ranks: dict[bytes, int], pattern: str, declared: Declared
) -> dict[str, int]:
    """Return the tokens after the ranks: the named pattern's own, and over them the declared ones."""
    first = max(ranks.values()) + 1
    usual = []
    if pattern == "llama3":
        usual = LLAMA3_SPECIALS
    elif pattern == "kimi":
        reserved = range(first + 2, first + RESERVED)
        usual = ["[BOS]", "[EOS]", *(f"<|reserved_token_{index}|>" for index in reserved)]
    listed = {token.content: index for index, token in declared.numbered.items()}
    taken = set(ranks.values())
    for name, index in listed.items():
        if index in taken or not 0 <= index < first + 2**20:
            raise UserError(
                f"{file.with_name(CONFIG)} gives {name} the id {index}, but the ids that follow "
                f"{file.name} start at {first}. Use the files of one tokenizer."
            )
    specials = {name: i for i, name in enumerate(usual, first) if i not in declared.numbered}
    specials |= listed
    for name in declared.named:
        specials.setdefault(name, max([first - 1, *specials.values()]) + 1)
    return specials


def check_pattern(file: Path, pattern: str, text: str) -> None:
    """tiktoken drops whatever its pattern does not match, so a mistyped name would lose text."""
    # The empty token is there because tiktoken panics on an empty match that has no rank.
    ranks = {bytes([n]): n for n in range(256)} | {b"": 256}
    try:
        encoding = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        if encoding.encode_ordinary(text) == list(text.encode()):
            return
        problem = "it leaves out some text, or matches nothing at all"
    except ValueError as error:
        problem = str(error).splitlines()[0][:120]
    raise UserError(
        f"{file.with_name(CONFIG)}: pat_str cannot split text ({problem}). Give the tokenizer's "
        f"regular expression, or one of the names {' and '.join(PATTERNS)}."
    )
