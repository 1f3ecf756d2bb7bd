"""Converts any of our tokenizers to the files that transformers reads."""

import json

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from titanlite.data.tokenizer import Tiktoken, Tokenizer


def hugging_face_files(tokenizer: Tokenizer) -> dict[str, str]:
    if not isinstance(tokenizer, Tiktoken):
        return tokenizer.files()
    names = {rank: name for name, rank in tokenizer.specials.items()}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": None if tokenizer.bos is None else names[tokenizer.bos],
        "eos_token": names[tokenizer.eos],
        "clean_up_tokenization_spaces": False,
    }
    converted = {
        "tokenizer.json": _as_bpe(tokenizer).to_str(),
        "tokenizer_config.json": json.dumps(settings, indent=2),
    }
    return tokenizer.files() | converted


def _as_bpe(tokenizer: Tiktoken) -> tokenizers.Tokenizer:
    """Convert the ranks to BPE merges.

    tiktoken merges the pair whose join has the lowest rank, so every split of a token is a merge.
    """
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    letters = {byte: chr(256 + n) for n, byte in enumerate(others)}  # GPT-2's alphabet for bytes
    vocab = {
        token.decode("latin-1").translate(letters): rank for token, rank in tokenizer.ranks.items()
    }
    splits = (
        (token[:n], token[n:])
        for token in sorted(vocab, key=vocab.__getitem__)
        for n in range(1, len(token))
    )
    merges = [(left, right) for left, right in splits if left in vocab and right in vocab]

    bpe = tokenizers.Tokenizer(models.BPE(vocab | tokenizer.specials, merges, ignore_merges=True))
    # In this library's dialect $ is the end of a line, and a + after {m,n} repeats it.
    pattern = tokenizer.pattern.replace("$", r"\z").replace("{1,3}+", "{1,3}")
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    bpe.decoder = decoders.ByteLevel()
    bpe.add_special_tokens(list(tokenizer.specials))
    for bos in tokenizer.opening:
        name = bpe.id_to_token(bos)
        bpe.post_processor = processors.TemplateProcessing(
            single=f"{name} $A", special_tokens=[(name, bos)]
        )
    return bpe
