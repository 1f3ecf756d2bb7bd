"""What a folder says beside the vocabulary, and whether a tokenizer is the one that weights learned."""

import base64
import json
import shutil
from pathlib import Path

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers
from transformers import AutoTokenizer

from tests.data.corpora import opened_ids, shard_ids, write
from tests.support.jobs import metrics
from tests.support.runs import command, job, train
from titanlite.data.tokenizer import load_tokenizer
from titanlite.data.tokenizer_json import hugging_face_files
from titanlite.data.tokenizer_match import difference
from titanlite.errors import UserError

CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
TEXT = "a<note>b <own> <pad> <x> <y></s><img>"
MERGED = [b"12", b"34", b"123", b"lC", b"\xadA"]
FIRST = 256 + len(MERGED)
RELEASED = Path(__file__).parents[1] / "fixtures" / "v1_tokenizers"


def listed(content, special=True, **flags):
    return {"content": content, "special": special, "normalized": False} | flags


def folder_with(folder, files):
    for name, value in files.items():
        write(folder / name, json.dumps(value).encode())
    return str(folder)


def json_folder(folder, files, merges=()):
    vocab = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    own = tokenizers.Tokenizer(models.BPE({t: n for n, t in enumerate(vocab)}, list(merges)))
    own.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.decoder = decoders.ByteLevel()
    own.add_special_tokens(["</s>"])
    own.add_tokens(["<own>"])
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    config |= files.get(CONFIG, {})
    return folder_with(folder, files | {CONFIG: config, "tokenizer.json": json.loads(own.to_str())})


def tiktoken_folder(folder, config=None, name="tokenizer.model", merged=MERGED):
    tokens = [*(bytes([n]) for n in range(256)), *merged]
    lines = [b"%s %d\n" % (base64.b64encode(token), n) for n, token in enumerate(tokens)]
    write(folder / name, b"".join(lines))
    return folder_with(folder, {CONFIG: config} if config else {})


def exported(tokenizer, folder):
    """Write only what transformers reads."""
    files = hugging_face_files(tokenizer)
    return folder_with(folder, {n: json.loads(files[n]) for n in ("tokenizer.json", CONFIG)})


DECLARING = {
    "ids that are not the real ones": {
        CONFIG: {
            "bos_token": "<b>",
            "eos_token": "<e>",
            "added_tokens_decoder": {
                "1000": listed("<e>"),
                "999": listed("<b>", special=False),
                "1001": listed("<note>", special=False),
            },
        }
    },
    "only names": {
        CONFIG: {
            "additional_special_tokens": ["<y>", "<x>"],
            "extra_special_tokens": {"audio_token": "<aud>"},
            "image_token": "<img>",
            "pad_token": {"__type": "AddedToken", "content": "<pad>"},
            "bos_token": "<b>",
            "unk_token": "a",
        }
    },
    "the older files": {
        CONFIG: {"bos_token": "<lost>"},
        MAP: {"bos_token": {"content": "<b>"}, "eos_token": "<e>", "pad_token": "<pad>"},
        ADDED: {"<note>": 259, "<pad>": 258, "<own>": 257},
    },
    "a table that replaces the older files": {
        CONFIG: {"added_tokens_decoder": {"258": listed("<x>")}, "extra_special_tokens": ["<y>"]},
        MAP: {"eos_token": "<e>", "pad_token": "<pad>"},
        ADDED: {"<note>": 259},
    },
    "tokens of the model's own": {CONFIG: {"model_specific_special_tokens": {"a_token": "<x>"}}},
    "other flags": {CONFIG: {"added_tokens_decoder": {"257": listed("<own>", False, lstrip=True)}}},
}


@pytest.mark.parametrize("case", DECLARING)
def test_declared_tokens_have_the_ids_of_transformers_also_once_saved(tmp_path, case):
    folder = json_folder(tmp_path / "given", DECLARING[case])
    ours = load_tokenizer(folder)
    ours.save(tmp_path / "saved")
    assert load_tokenizer(str(tmp_path / "saved")).fingerprint == ours.fingerprint
    for each in (folder, exported(ours, tmp_path / "exported")):
        theirs = AutoTokenizer.from_pretrained(each, split_special_tokens=True)
        assert ours.inner.get_vocab() == theirs.get_vocab() and ours.vocab_size == len(theirs)
        assert (ours.bos, ours.eos) == (theirs.bos_token_id, theirs.eos_token_id)
        assert ours.encode(TEXT) == theirs.encode(TEXT, add_special_tokens=False)


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_a_folder_of_vocabulary_and_merges_is_split_as_its_class_does(tmp_path, kind):
    vocab = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "12", "(a", "<|endoftext|>"]
    files = {"vocab.json": {token: n for n, token in enumerate(vocab)}, ADDED: {"<note>": 259}}
    write(tmp_path / "merges.txt", b"#version: 0.2\n1 2\n( a\n")
    with pytest.raises(UserError, match="tokenizer_class"):
        load_tokenizer(folder_with(tmp_path, files))
    ours = load_tokenizer(folder_with(tmp_path, {CONFIG: {"tokenizer_class": kind}}))
    text = "12(a e\u0301<note>"
    for folder in (tmp_path, exported(ours, tmp_path / "exported")):
        theirs = AutoTokenizer.from_pretrained(folder)
        assert (ours.encode(text), ours.eos) == (theirs.encode(text), theirs.eos_token_id)


@pytest.mark.parametrize(
    "files",
    [
        {CONFIG: {"added_tokens_decoder": ["<x>"]}},
        {CONFIG: {"added_tokens_decoder": {"one": listed("<x>")}}},
        {CONFIG: {"eos_token": 7}},
        {CONFIG: {"additional_special_tokens": "<x>"}},
        {ADDED: {"<x>": None}},
    ],
)
def test_a_wrong_declaration_is_named(tmp_path, files):
    with pytest.raises(UserError, match=f"{next(iter(files))} declares a token wrongly"):
        load_tokenizer(json_folder(tmp_path, files))


@pytest.mark.parametrize(
    ("config", "why"),
    [
        (None, '{"pat_str": "llama3"}'),
        ({"pat_str": 3}, '{"pat_str": "llama3"}'),
        ({"pat_str": "lama3", "eos_token": "<e>"}, "leaves out some text"),
        ({"pat_str": r"\d*|[\s\S]", "eos_token": "<e>"}, "matches nothing at all"),
        ({"pat_str": "(", "eos_token": "<e>"}, "pat_str cannot split text"),
        ({"pat_str": r"\S+|\s+"}, "eos_token"),
        ({"pat_str": "kimi", "added_tokens_decoder": {"5": listed("<e>")}}, "start at 261"),
    ],
)
def test_a_tiktoken_files_pattern_is_never_guessed(tmp_path, config, why):
    with pytest.raises(UserError, match=why):
        load_tokenizer(tiktoken_folder(tmp_path, config))


def test_a_given_pattern_splits_the_text(tmp_path):
    ours = load_tokenizer(tiktoken_folder(tmp_path, {"pat_str": r"\S+|\s+", "eos_token": "<e>"}))
    assert (ours.encode("1234"), ours.bos, ours.eos) == ([256, 257], None, FIRST)


def test_llama_3s_file_is_known_by_its_ranks(tmp_path):
    merged = [b"\0%d" % rank for rank in range(256, 128_000)]
    with pytest.raises(UserError, match="pat_str"):
        load_tokenizer(tiktoken_folder(tmp_path, merged=merged))
    merged[100_000:100_003] = b" \xd9", b"\xd8\xa7\xd9", b"\xe0\xb8\xb2\xe0\xb8"
    merged[-1] = "锦".encode()
    ours = load_tokenizer(tiktoken_folder(tmp_path, merged=merged))
    assert (ours.bos, ours.eos, ours.vocab_size) == (128_000, 128_001, 128_256)


@pytest.mark.parametrize("module", ["tokenization_kimi", "tokenization_moonshot"])
def test_kimis_folder_works_as_it_is_and_its_python_is_not_run(module, tmp_path):
    table = {0: listed("[BOS]"), 1: listed("[EOS]"), 2: listed("<|im_end|>")}
    table |= {22: listed("<think>", special=False)}
    config = {
        "auto_map": {"AutoTokenizer": [f"{module}.TikTokenTokenizer", None]},
        "added_tokens_decoder": {FIRST + n: token for n, token in table.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    write(tmp_path / "kimi" / f"{module}.py", b"raise SystemExit")
    ours = load_tokenizer(tiktoken_folder(tmp_path / "kimi", config, "tiktoken.model"))
    assert (ours.bos, ours.eos, ours.vocab_size) == (FIRST, FIRST + 1, FIRST + 256)
    assert ours.decode([FIRST + 3]) == f"<|reserved_token_{FIRST + 3}|>"
    # Unlike Llama 3's, this pattern splits before a capital and after Han, so nothing merges there.
    text, ids = "camelCase中A<think>1234", [*"camelCase中A".encode(), FIRST + 22, 258, *b"4"]
    assert ours.encode(text + "[EOS]") == [*ids, *b"[EOS]"]
    ours.save(tmp_path / "saved")
    assert load_tokenizer(str(tmp_path / "saved")).fingerprint == ours.fingerprint
    theirs = AutoTokenizer.from_pretrained(exported(ours, tmp_path / "exported"))
    assert theirs.encode(text) == [FIRST, *ids] and theirs.eos_token_id == FIRST + 1
    assert difference(ours, load_tokenizer(str(tmp_path / "exported"))) is None


@pytest.mark.parametrize("kind", ["declared", "tiktoken"])
def test_what_the_first_release_made_with_its_reading_opens_and_resumes(
    tmp_path, monkeypatch, kind
):
    """tests/fixtures/v1_tokenizers/README.md says how these were made."""
    monkeypatch.chdir(shutil.copytree(RELEASED / kind, tmp_path / kind))
    stored = shard_ids(Path("shards"))
    assert opened_ids("shards", tokenizer=load_tokenizer("shards/tokenizer")) == stored
    if kind == "declared":
        assert opened_ids("shards", tokenizer=load_tokenizer("given")) == stored
    said = command("eval", "run", "text.txt", "--json")
    assert json.loads(said.out)["tokens"] == len(stored) - 1
    for steps in (2, 3):  # The second launch resumes what this release saved.
        said = command("train", "job.toml", f"--training.steps={steps}", "--job.sample_prompt=None")
        assert said.status == 0 and "is read as it was" in said.out + said.err
    losses = [record["loss"] for record in metrics(Path("run")) if record["step"] > 1]
    assert losses == pytest.approx(json.loads(Path("losses.json").read_text())[1:], rel=1e-5)
    saved = load_tokenizer("run/checkpoint/step-3/tokenizer")
    assert load_tokenizer(exported(saved, Path("exported"))).encode(TEXT) == saved.encode(TEXT)


def test_tokenizers_are_compared_by_what_they_do(tmp_path):
    def load(name, merges, **config):
        return load_tokenizer(json_folder(tmp_path / name, {CONFIG: config}, merges))

    merges = [("q", "r"), ("Q", "R")]
    theirs = load("theirs", merges)
    assert difference(theirs, load("more", merges, pad_token="<pad>", eos_token="<e>")) is None
    assert "was the ids" in difference(theirs, load("swapped", merges[::-1]))
    two = load("two", merges, bos_token="<b>", eos_token="<e>")
    table = {"0": listed("<e>"), "1": listed("<b>")}
    moved = load("moved", merges, bos_token="<b>", eos_token="<e>", added_tokens_decoder=table)
    assert difference(two, moved) == "<e> was the id 261 and is 260"
    xy, yx = (
        load(a + b, merges, extra_special_tokens=[f"<{a}>", f"<{b}>"]) for a, b in ("xy", "yx")
    )
    assert difference(xy, yx) == "<y> was the id 261 and is 260"
    llama, kimi = (tiktoken_folder(tmp_path / n, {"pat_str": n}) for n in ("llama3", "kimi"))
    assert "was the ids" in difference(load_tokenizer(llama), load_tokenizer(kimi))


def test_weights_are_not_started_from_with_another_tokenizer_unless_that_is_accepted(tmp_path):
    own = f"--model.hf_assets_path={json_folder(tmp_path / 'own', {})}"
    size = "--model.args.vocab_size=300"
    train(tmp_path / "first", own, size, "--checkpoint.enable", "--training.steps=1")
    assert command("export", tmp_path / "first", tmp_path / "hf").status == 0
    for weights in ("first", "hf"):
        flags = [size, "--training.steps=1", f"--checkpoint.initial_load_path={tmp_path / weights}"]
        said = command("train", *job(tmp_path / "refused", *flags, "--model.hf_assets_path=bytes"))
        assert said.status == 2 and "learned another tokenizer" in said.err
        remedies = [word.rstrip(".,") for word in said.err.split() if word.startswith("--")]
        assert len(remedies) == 2
    for number, remedy in enumerate(remedies):
        said = train(tmp_path / f"run{number}", *flags, "--model.hf_assets_path=bytes", remedy)
        assert ("learned another tokenizer" in said.out + said.err) == ("allow" in remedy)
    flags = [size, "--checkpoint.enable", "--checkpoint.allow_new_data"]
    said = command("train", *job(tmp_path / "first", *flags, "--model.hf_assets_path=bytes"))
    assert said.status == 2 and "learned another tokenizer" in said.err


@pytest.mark.parametrize("special", [True, False])
def test_a_declared_token_past_the_models_last_is_refused_if_text_can_give_it(tmp_path, special):
    table = {"258": listed("<img>", special)}
    folder = json_folder(tmp_path / "own", {CONFIG: {"added_tokens_decoder": table}})
    flags = f"--model.hf_assets_path={folder}", "--model.args.vocab_size=258", "--training.steps=1"
    said = command("train", *job(tmp_path / "run", *flags))
    assert said.status == (0 if special else 2) and "the model only 258" in said.err


def test_a_prefix_space_in_the_config_applies_also_once_exported(tmp_path):
    config = {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}
    ours = load_tokenizer(json_folder(tmp_path / "given", {CONFIG: config}))
    for folder in tmp_path / "given", exported(ours, tmp_path / "exported"):
        theirs = AutoTokenizer.from_pretrained(folder)
        assert ours.encode("ab") == theirs.encode("ab", add_special_tokens=False) != ours.encode("")
    assert len(ours.encode("ab")) == 3


def test_an_undeclared_end_is_the_usual_name_that_is_marked_special(tmp_path):
    json_folder(tmp_path, {}, [])
    described = json.loads((tmp_path / "tokenizer.json").read_text())
    described["model"]["vocab"] |= {"</s>": 256, "<own>": 257, "<|endoftext|>": 258}
    assert (
        load_tokenizer(folder_with(tmp_path, {CONFIG: {}, "tokenizer.json": described})).eos == 256
    )
