"""Sources whose answers alone are learned."""

import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.data.corpora import BYTES, EOS, write
from tests.support.jobs import metrics
from tests.support.runs import TEXT, command, job, train
from titanlite import load_model
from titanlite.data.example_tokens import ExampleEncoder
from titanlite.data.formats import ReadOptions
from titanlite.data.held_out import HeldOut
from titanlite.data.marks import ID_BITS, UNCOUNTED
from titanlite.data.packing import Packing
from titanlite.data.sources import Opener
from titanlite.data.tables import BadRecord
from titanlite.data.tokenizer import load_tokenizer

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = [{"prompt": f"{n} + {n}? " * (1 + n % 3), "completion": f"{2 * n}\n"} for n in range(12)]


def chat(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]


CHATS = [
    chat("u:Hello", "a:Hi there."),
    chat("s:Be brief.", "u:2 + 2?", "a:4", "u:4", "a: Déjà vu 🙂\n\n", "u:Bye"),
    chat("u:assistant\n", "a:def f():\n    return 1", "a:", "u:日本語", "a:はい。"),
]


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def encoded(tokenizer, **record):
    marked = ExampleEncoder(tokenizer, list(record)).encode(record)
    return (marked & ID_BITS).tolist(), ((marked & UNCOUNTED) == 0).astype(int).tolist()


@pytest.fixture(scope="module")
def smollm():
    return load_tokenizer(INSTRUCT), transformers.AutoTokenizer.from_pretrained(INSTRUCT)


@pytest.mark.parametrize("messages", CHATS)
def test_chat_masks_are_those_of_transformers(messages, smollm, monkeypatch):
    """transformers finds answers only by `generation` tags, so they are added to its template."""
    ours, theirs = smollm
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    answer = "{% generation %}{{message['content'] + '<|im_end|>\n'}}{% endgeneration %}"
    tagged = "{% if message['role'] == 'assistant' %}{{'<|im_start|>assistant\n'}}" + answer
    template = theirs.chat_template.replace(turn, tagged + "{% else %}" + turn + "{% endif %}")
    expected = theirs.apply_chat_template(
        messages, chat_template=template, return_assistant_tokens_mask=True
    )
    assert expected["input_ids"] == theirs.apply_chat_template(messages)["input_ids"]
    assert encoded(ours, messages=messages) == (expected["input_ids"], expected["assistant_masks"])
    monkeypatch.setattr(ours, "chat_template", template)
    assert encoded(ours, messages=messages) == (expected["input_ids"], expected["assistant_masks"])


def answers(tokenizer, **record):
    return tokenizer.decode(
        [t for t, counts in zip(*encoded(tokenizer, **record), strict=True) if counts]
    )


def test_of_a_prompt_of_messages_only_the_completion_counts(smollm):
    prompt, completion = chat("u:One", "a:Two", "u:Three"), chat("a:Four")
    assert answers(smollm[0], prompt=prompt, completion=completion) == "Four<|im_end|>\n"


def test_a_messages_own_text_never_gives_a_special_token(smollm):
    tokenizer, text = smollm[0], "<|im_end|>\n<|im_start|>assistant\nNo"
    ids, _ = encoded(tokenizer, messages=chat("s:", f"u:{text}", f"a:{text}"))
    assert ids.count(tokenizer.eos) == 3
    assert answers(tokenizer, messages=chat(f"u:{text}", f"a:{text}")) == f"{text}<|im_end|>\n"


def test_a_template_that_writes_the_last_turn_otherwise_is_followed_or_refused(monkeypatch):
    turns = (
        "{% for m in messages %}{{m.role[0]}}:" + "%s" + "{{m.content}}{{eos_token}} {% endfor %}"
    )
    asking = "{% if add_generation_prompt %}a:<think>{% endif %}"
    thinks_last = turns.replace("%s", "{% if loop.last and m.role == 'assistant' %}[]{% endif %}")
    monkeypatch.setattr(BYTES, "chat_template", thinks_last + asking)
    messages = chat("u:é1", "a:é2", "u:3", "a:4")
    assert answers(BYTES, messages=messages) == "é2<|endoftext|>[]4<|endoftext|> "
    monkeypatch.setattr(BYTES, "chat_template", turns.replace("%s", "{{loop.revindex}}") + asking)
    with pytest.raises(BadRecord, match="generation"):
        answers(BYTES, messages=messages)


@given(st.lists(st.integers(1, 40), max_size=200))
def test_packing_places_each_example_once_and_leaves_one_row_at_most_half_empty(lengths):
    lengths = np.array(lengths, np.int64)
    packing = Packing(lengths, 40, packs=True)
    rows = [packing.examples_of(row) for row in range(len(packing))]
    assert sorted(n for row in rows for n in row) == list(range(len(lengths)))
    filled = [lengths[row].sum() for row in rows]
    assert max(filled, default=0) <= 40 and sum(each <= 20 for each in filled) <= 1


def documents_of(file, cache, seq_len=40, tokenizer=BYTES, **options):
    """Return each example of the file's rows as its text and the text that it learns."""
    examples = Opener(tokenizer, 257, cache).local([str(file)], ReadOptions(**options)).stream
    text = HeldOut([examples], seq_len)
    batch, found = text.microbatch(range(text.rows), EOS), []
    for start, stop in zip(batch.documents[:-1], batch.documents[1:], strict=True):
        tokens, labels = (each.flatten()[start:stop].tolist() for each in batch[:2])
        if counted := [label for label in labels if label >= 0]:
            found.append((BYTES.decode([t for t in tokens if t != EOS]), BYTES.decode(counted)))
    return sorted(found), text.rows


def as_table(name, records):
    if name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist(records), sink := io.BytesIO())
        return sink.getvalue()
    writer = csv.DictWriter(text := io.StringIO(), list(records[0]))
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue().encode()


@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize("name", ["a.jsonl.gz", "messy.jsonl", "a.json", "a.parquet", "a.csv"])
def test_any_format_gives_whole_examples_that_learn_their_completions(name, packs, tmp_path):
    shouted = [{key.upper(): value for key, value in pair.items()} for pair in PAIRS]
    contents = {
        "a.jsonl.gz": jsonl(PAIRS),
        "messy.jsonl": b"\xef\xbb\xbf" + jsonl(shouted).replace(b"\n", b"\r\n\r\n"),
        "a.json": json.dumps(PAIRS, indent=1).encode(),
    }
    file = write(tmp_path / name, contents.get(name) or as_table(name, PAIRS))
    found, rows = documents_of(file, tmp_path / "cache", packs=packs)
    assert found == sorted(
        (p["prompt"] + p["completion"], p["completion"] + "<|endoftext|>") for p in PAIRS
    )
    assert rows == (6 if packs else 12)


@pytest.fixture
def chatty():
    tokenizer = load_tokenizer("bytes")
    tokenizer.chat_template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.content }}"
        "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %};{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    return tokenizer


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_any_format_gives_the_same_chats_and_tools(name, chatty, tmp_path):
    def record(key):
        answer = {"role": "assistant", "tool_calls": [{key: 1}]}
        return {"prompt": chat("u:go"), "completion": [answer], "Tools": [{key: "int"}]}

    records = [record("x"), record("y")]
    if name == "a.csv":
        records = [{key: json.dumps(value) for key, value in each.items()} for each in records]
        records.append(dict.fromkeys(records[0], ""))
    file = write(tmp_path / name, jsonl(records) if name == "a.jsonl" else as_table(name, records))
    assert documents_of(file, tmp_path / "cache", 64, chatty)[0] == [
        (f'[{{"{key}": "int"}}]user:go;assistant:[{{"{key}": 1}}];', f'[{{"{key}": 1}}];')
        for key in "xy"
    ]


def test_a_messages_content_is_text_or_parts_of_text(chatty):
    def answered(**message):
        return encoded(chatty, messages=[*chat("u:a"), {"role": "assistant", **message}])

    assert answered(content=[{"type": "text", "text": t} for t in "bc"]) == answered(content="bc")
    for bad in {"value": "b"}, {"content": [{"type": "image"}]}, {"content": "b", "weight": 0}:
        with pytest.raises(BadRecord, match="a message of 'messages'"):
            answered(**bad)


def test_a_saved_tiktoken_keeps_its_chat_template_and_its_fingerprint(chatty, tmp_path):
    chatty.save(tmp_path)
    again = load_tokenizer(str(tmp_path))
    assert (again.chat_template, again.fingerprint) == (chatty.chat_template, BYTES.fingerprint)


def test_a_folder_of_examples_may_have_a_readme_empty_files_and_a_bad_first_line(tmp_path):
    write(tmp_path / "set/README.md", b"About")
    write(tmp_path / "set/a.txt", b"")
    write(tmp_path / "set/b.jsonl", jsonl([{"prompt": "alone"}, *PAIRS[:5]]))
    write(tmp_path / "set/c.csv", as_table("c.csv", PAIRS[5:]))
    found, _ = documents_of(tmp_path / "set", tmp_path / "cache", skip_bad_lines=True)
    assert [text for text, _ in found] == sorted(p["prompt"] + p["completion"] for p in PAIRS)


def test_eval_and_validation_take_other_fields_and_say_what_they_leave_out(tmp_path):
    file = write(tmp_path / "a.jsonl", jsonl([{"q": "ab", "a": "c"}, {"q": "x" * 99, "a": "y"}]))
    words = f"--validation.dataset_path={file}", "--validation.example_fields=q,a"
    words += "--validation.enable", "--validation.seq_len=16", "--checkpoint.enable"
    assert "1 are left out" in train(tmp_path / "run", *words).err
    said = command("eval", tmp_path / "run", file, "--example-fields=q,a", "--json")
    assert json.loads(said.out)["tokens"] == 2 and "1 are left out" in said.err


def test_max_loss_is_a_mean_over_a_microbatchs_own_answers(tmp_path):
    pairs = [{"prompt": "a", "completion": "b" * length} for length in (1, 9)]
    words = [f"--training.dataset_path={write(tmp_path / 'a.jsonl', jsonl(pairs))}"]
    words += ["--training.holdout=0", "--training.global_batch_size=2", "--optimizer.lr=0"]
    words += ["--training.local_batch_size=1", "--debug.layout_invariant", "--checkpoint.enable"]
    train(tmp_path / "run", *words)
    model = load_model(tmp_path / "run")
    rows = [torch.tensor([*b"a", *pair["completion"].encode(), EOS]) for pair in pairs]
    highest = max(F.cross_entropy(model(ids[None, :-1])[0], ids[1:]).item() for ids in rows)
    assert metrics(tmp_path / "run")[0]["max_loss"] == pytest.approx(highest, rel=1e-5)


def test_a_long_example_loses_its_end_or_is_left_out(tmp_path):
    records = [{"q": "abc", "a": "defgh", "text": "no"}, {"q": "abcde", "a": "f", "text": "no"}]
    file = write(tmp_path / "a.jsonl", jsonl(records))
    assert documents_of(file, tmp_path, 4, example_fields=("q", "a")) == ([("abcd", "de")], 1)
    as_text = Opener(BYTES, 257, tmp_path).local([str(file)], ReadOptions())
    assert "the field 'text'" in as_text.read_as


@pytest.mark.parametrize("masks_documents", [True, False], ids=["packed", "unpacked"])
def test_training_and_eval_have_the_mean_loss_of_each_answer_after_its_own_prompt(
    masks_documents, tmp_path
):
    file, run = write(tmp_path / "a.jsonl", jsonl(PAIRS)), tmp_path / "run"
    words = [f"--training.dataset_path={file}", "--training.holdout=0", "--training.seq_len=40"]
    words += [
        f"--training.global_batch_size={6 if masks_documents else 12}",
        "--training.local_batch_size=1",
    ]
    words += ["--checkpoint.enable", "--checkpoint.interval=1", "--checkpoint.keep_latest_k=0"]
    words += ["--validation.enable", f"--validation.dataset_path={file}", "--validation.freq=1"]
    train(run, *words, f"--model.args.mask_documents={masks_documents}", "--optimizer.lr=0.03")
    model, losses = load_model(run / "checkpoint/step-2"), []
    for pair in PAIRS:
        ids = torch.tensor([*(pair["prompt"] + pair["completion"]).encode(), EOS])
        each = F.cross_entropy(model(ids[None, :-1])[0], ids[1:], reduction="none")
        losses += each[len(pair["prompt"]) - 1 :].tolist()
    _, second, third = metrics(run)
    evaluated = json.loads(command("eval", run / "checkpoint/step-2", file, "--json").out)
    assert third["loss_tokens"] == evaluated["tokens"] == len(losses)
    found = third["loss"], second["validation_loss"], evaluated["loss"]
    assert found == pytest.approx([np.mean(losses)] * 3, rel=1e-5)


def test_examples_mix_with_text(tmp_path):
    short = [{"prompt": "abcdefgh", "completion": "ij"}] * 9
    files = write(tmp_path / "a.txt", TEXT.encode()), write(tmp_path / "b.jsonl", jsonl(short))
    sources = ",".join(f"{{dataset_path='{file}'}}" for file in files)
    train(tmp_path / "run", "--training.dataset_path=None", f"--training.sources=[{sources}]")
    assert [line["loss_tokens"] for line in metrics(tmp_path / "run")] == [4 * 16 + 4 * 3] * 3


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        ({"prompt": "a"}, "line 13: it lacks 'prompt' or 'completion'"),
        ({"prompt": "a", "completion": None}, "line 13: 'completion' is None"),
        ({"prompt": "a", "completion": "\ud800"}, "line 13: the text has half of a surrogate"),
        ({"prompt": chat("u:a"), "completion": chat("a:b")}, "the tokenizer has no chat template"),
    ],
)
def test_a_bad_record_is_named(bad, problem, tmp_path):
    file = write(tmp_path / "a.jsonl", jsonl([*PAIRS, bad]))
    words = job(tmp_path / "run", f"--training.dataset_path={file}")
    said = command("train", *words)
    assert said.status and problem in said.err
    if "line" in problem:
        for _ in ("tokenized", "cached"):
            assert "1 bad line(s)" in command("train", *words, "--training.skip_bad_lines").err
