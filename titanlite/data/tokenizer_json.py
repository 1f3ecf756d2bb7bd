"""Converts any of our tokenizers to the files that transformers reads."""

import json
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from titanlite.data.tokenizer import Tiktoken, Tokenizer


def hugging_face_files(tokenizer: Tokenizer) -> dict[str, str]:
    files = tokenizer.files()
    if isinstance(tokenizer, Tiktoken):
        names = {rank: name for name, rank in tokenizer.added.items()}
        settings = {
            "bos_token": None if tokenizer.bos is None else names[tokenizer.bos],
            "eos_token": names[tokenizer.eos],
            "clean_up_tokenization_spaces": False,
        }
        files["tokenizer.json"] = _as_bpe(tokenizer).to_str()
    else:
        settings = json.loads(files["tokenizer_config.json"])
    return files | {"tokenizer_config.json": json.dumps(_portable(settings), indent=2)}


def _portable(settings: dict[str, Any]) -> dict[str, Any]:
    """Spell the settings in the way that both transformers 4.57 and 5 read."""
    # By default 4.57 also returns token_type_ids, which `generate` refuses.
    settings = settings | {"model_input_names": ["input_ids", "attention_mask"]}
    settings.pop("auto_map", None)  # An export holds no Python.
    # Any other class may split text in its own way, and not as tokenizer.json did in training.
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        listed = settings.pop("extra_special_tokens")
        settings["additional_special_tokens"] = listed or settings.get(
            "additional_special_tokens", []
        )
    return settings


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

    bpe = tokenizers.Tokenizer(models.BPE(vocab | tokenizer.added, merges, ignore_merges=True))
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
    bpe.add_tokens([tokenizers.AddedToken(n, normalized=False) for n in sorted(tokenizer.in_text)])
    for bos in tokenizer.opening:
        name = bpe.id_to_token(bos)
        bpe.post_processor = processors.TemplateProcessing(
            single=f"{name} $A", special_tokens=[(name, bos)]
        )
    return bpe
