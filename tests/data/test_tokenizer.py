import base64
import json
import textwrap
from pathlib import Path

import numpy as np
import pytest
import tiktoken
import tokenizers
import transformers
from huggingface_hub import hf_hub_download

from tests.data.corpora import TEXTS, jsonl, opened_ids, run_prepare, shard_ids, write
from titanlite.data import pieces
from titanlite.data.tokenizer import load_tokenizer
from titanlite.data.tokenizer_json import hugging_face_files
from titanlite.errors import UserError

PLAIN = [text.replace("<|endoftext|>", "") for text in TEXTS]
LONG = "".join(PLAIN) * 40 + Path(textwrap.__file__).read_text()
RANKS = {bytes([n]): n for n in range(256)} | {b"34": 256, b"12": 257, b"123": 258, b"'S": 259}


@pytest.fixture(scope="module", params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def pair(request):
    """Our tokenizer, and the library's own."""
    own = tokenizers.Tokenizer.from_file(hf_hub_download(request.param, "tokenizer.json"))
    return load_tokenizer(request.param), own


@pytest.fixture
def model_file(tmp_path):
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in RANKS.items()]
    write(tmp_path / "tokenizer_config.json", b'{"pat_str": "llama3"}')
    return write(tmp_path / "tokenizer.model", b"".join(lines))


def test_ids_are_the_tokenizers_own_with_one_boundary_a_document(pair, tmp_path):
    ours, own = pair
    eos = own.token_to_id("<|endoftext|>")
    assert ours.eos == eos
    ids = opened_ids(write(tmp_path / "a.jsonl", jsonl(PLAIN)), tokenizer=ours)
    assert ids == [token for text in PLAIN for token in (*own.encode(text).ids, eos)]
    assert ours.byte_count(np.array(ids)) == len("".join(PLAIN).encode())


def test_a_special_tokens_name_is_ordinary_text(pair):
    ids = pair[0].encode("a<|endoftext|>b")
    assert pair[0].eos not in ids and pair[1].decode(ids) == "a<|endoftext|>b"


def test_a_document_in_pieces_has_the_ids_of_the_whole(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_CHARS", 600)
    ids = opened_ids(write(tmp_path / "a.txt", LONG.encode()), tokenizer=pair[0])
    assert ids == [*pair[1].encode(LONG).ids, pair[0].eos]


@pytest.mark.parametrize("special", [True, False])
def test_a_sentencepiece_style_tokenizer_marks_each_end_once(tmp_path, monkeypatch, special):
    own = tokenizers.Tokenizer(tokenizers.models.BPE())
    own.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    own.train_from_iterator([LONG], tokenizers.trainers.BpeTrainer(vocab_size=500))
    text = f"{LONG} <s> </s>"
    expected = own.encode(text).ids
    (own.add_special_tokens if special else own.add_tokens)(["<s>", "</s>"])
    own.post_processor = tokenizers.processors.BertProcessing(("</s>", 501), ("<s>", 500))
    own.enable_truncation(8)
    own.save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setattr(pieces, "PIECE_CHARS", 600)
    file, out = write(tmp_path / "a.txt", text.encode()), tmp_path / "out"
    assert run_prepare(file, out, f"--tokenizer={tmp_path}") == 0
    saved = load_tokenizer(str(out / "tokenizer"))
    assert opened_ids(out, tokenizer=saved) == [500, *expected, 501]


def test_the_name_llama3_gives_its_pattern_and_special_tokens(model_file, tmp_path):
    file, out = write(tmp_path / "a.txt", b"1234'S<|end_of_text|>"), tmp_path / "out"
    assert run_prepare(file, out, f"--tokenizer={model_file}") == 0
    # Digits split in threes, so "34" does not merge although it ranks first.
    assert shard_ids(out) == [260, 258, *b"4", 259, *b"<|end_of_text|>", 261]
    saved = load_tokenizer(str(out / "tokenizer"))
    assert opened_ids(out, tokenizer=saved) == shard_ids(out)
    assert (saved.vocab_size, saved.decode([260 + 9])) == (260 + 256, "<|eot_id|>")


def test_a_named_encoding_keeps_its_own_pattern(monkeypatch):
    own = tiktoken.Encoding(
        "local", pat_str=r"\S+|\s+", mergeable_ranks=RANKS, special_tokens={"<|endoftext|>": 300}
    )
    monkeypatch.setattr(tiktoken, "get_encoding", {"cl100k_base": own}.__getitem__)
    ours, text = load_tokenizer("cl100k_base"), "".join(TEXTS)
    assert (ours.encode(text), ours.eos) == (own.encode_ordinary(text), 300)


@pytest.mark.parametrize(
    ("name", "data", "why"),
    [
        ("tokenizer.model", b"YQ== 0\n\x0e\x01", "line 2"),
        ("tokenizer.model", b"YQ== 0\n", "cut off"),
        ("tokenizer.json", json.dumps({"model": 1}).encode(), "not a tokenizer.json"),
        ("vocab.txt", b"", "neither"),
    ],
)
def test_a_bad_tokenizer_is_named(tmp_path, name, data, why):
    with pytest.raises(UserError, match=f"{tmp_path}.*{why}"):
        load_tokenizer(str(write(tmp_path / name, data).parent))


def test_exported_settings_are_spelled_as_transformers_4_reads_them(tmp_path):
    own = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=own, eos_token="</s>", extra_special_tokens=["<x>"]
    ).save_pretrained(tmp_path)
    for name in ("bytes", str(tmp_path)):
        settings = json.loads(hugging_face_files(load_tokenizer(name))["tokenizer_config.json"])
        assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
        assert settings["model_input_names"] == ["input_ids", "attention_mask"]
        assert "extra_special_tokens" not in settings
    assert settings["additional_special_tokens"] == ["<x>"]
