"""Builds a tokenizer.json from the vocab.json and merges.txt that transformers' slow classes save."""

from pathlib import Path

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from titanlite.data.declared_tokens import CONFIG, read_optional
from titanlite.data.tiktoken_file import PATTERNS
from titanlite.errors import UserError

VOCAB, MERGES = "vocab.json", "merges.txt"
QWEN2_PATTERN = PATTERNS["llama3"].replace(r"\p{N}{1,3}", r"\p{N}")
CONVERSION = (
    "transformers writes a tokenizer.json from other forms: "
    "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)."
)


def as_tokenizer_json(vocab: Path) -> str:
    """The two files do not say how text is split. The class that the folder names does."""
    settings = read_optional(vocab.with_name(CONFIG))
    kind = str(settings.get("tokenizer_class")).removesuffix("Fast")
    if kind not in ("GPT2Tokenizer", "Qwen2Tokenizer"):
        raise UserError(
            f"{vocab} is read only if the tokenizer_class in a {CONFIG} beside it is GPT2Tokenizer "
            f"or Qwen2Tokenizer. {CONVERSION}"
        )
    try:
        bpe = tokenizers.Tokenizer(models.BPE.from_file(str(vocab), str(vocab.with_name(MERGES))))
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(
            f"cannot read {vocab} with the {MERGES} beside it ({error}). Fetch both again."
        ) from None
    is_gpt2, spaced = kind == "GPT2Tokenizer", bool(settings.get("add_prefix_space"))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=spaced, use_regex=is_gpt2)
    if is_gpt2:
        bpe.pre_tokenizer = to_bytes
    else:
        split = pre_tokenizers.Split(tokenizers.Regex(QWEN2_PATTERN), "isolated")
        bpe.normalizer = normalizers.NFC()
        bpe.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    bpe.decoder = decoders.ByteLevel()
    return bpe.to_str()
