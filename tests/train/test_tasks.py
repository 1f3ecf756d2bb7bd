"""Multiple-choice tasks, and validation on several sets."""

import json
import math

import numpy as np
import pytest
import torch
import transformers

from tests.data.corpora import write
from tests.data.test_examples import as_table, jsonl
from tests.data.test_hub_dataset import client_of, hub  # noqa: F401
from tests.support.jobs import metrics
from tests.support.runs import TEXT, command, job, train
from tests.support.saves import succeed
from titanlite.config.schema import Task
from titanlite.data.formats import ReadOptions
from titanlite.data.questions import Question, read_questions

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
# These are model-written.
ASKED = [
    ("The capital of France is", ["Madrid", "Paris", "Rome"], 1),
    ("Water freezes at zero degrees", ["Celsius", "of separation in a social network"], 0),
    ("Seven times eight is", ["54", "56", "64", "15"], 1),
    ("A spider has", ["six legs", "eight legs", "no legs at all"], 1),
    ("Crème brûlée is a kind of", ["vehicle", "dessert 🍮", "mountain"], 1),
    ("The opposite of ancient is", ["old", "a thing of the present day", "very old"], 1),
    ("To print in Python, write", ["print('hi')", "echo hi;"], 0),
    ("The largest planet is", ["Earth", "Mars", "Jupiter"], 2),
]
RECORDS = [{"question": q, "choices": choices, "answer": n} for q, choices, n in ASKED]
P = "--parallelism."


@pytest.mark.slow
def test_scores_are_those_of_a_plain_computation_with_transformers(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)

    @torch.no_grad()
    def nats(context, continuation):
        known, ids = len(tokenizer.encode(context)), tokenizer.encode(context + continuation)
        log_probs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        return -sum(log_probs[at - 1, ids[at]].item() for at in range(known, len(ids)))

    right = by_bytes = bits = size = 0
    for question, choices, answer in ASKED:
        losses = np.array([nats(f"Q: {question}\nA:", f" {choice}") for choice in choices])
        sizes = np.array([len(f" {choice}".encode()) for choice in choices])
        right, by_bytes = (
            right + (losses.argmin() == answer),
            by_bytes + ((losses / sizes).argmin() == answer),
        )
        bits, size = bits + losses[answer] / math.log(2), size + sizes[answer]
    file = write(tmp_path / "a.jsonl", jsonl(RECORDS))
    said = command(
        "eval",
        SMOLLM,
        "--task",
        file,
        "--prompt",
        r"Q: {question}\nA:",
        "--json",
        "--dtype=float32",
    )
    expected = {
        "accuracy": right / 8,
        "accuracy_per_byte": by_bytes / 8,
        "bits_per_byte": bits / size,
    }
    print(expected, said.out)
    assert json.loads(said.out)["tasks"][str(file)] == pytest.approx(
        expected | {"questions": 8}, rel=1e-5
    )
    assert 0 < right < 8


FORMS = {
    "messy.jsonl": {"Question": "Q", "CHOICES": ["x", "y"], "answer": "b"},
    "arc.parquet": {
        "question": "Q",
        "choices": {"text": ["x", "y"], "label": ["1", "2"]},
        "answerKey": "2",
    },
    "hellaswag.jsonl": {"ctx": "Q", "endings": ["x", "y"], "label": "1"},
    "piqa.csv": {"goal": "Q", "sol1": "x", "sol2": "y", "label": 1},
    "numbered.jsonl": {
        "question": "Q",
        "choices": {"text": ["x", "y"], "label": [1, 2]},
        "gold": 2,
    },
    "letters.csv": {"question": "Q", "A": "x", "B": "y", "C": "", "answer": "B"},
    "text.csv": {"question": "Q", "options": '["x", "y"]', "answer": "y"},
}


@pytest.mark.parametrize("name", FORMS)
def test_the_usual_forms_need_no_settings(name, tmp_path):
    record = FORMS[name]
    data = (
        b"\xef\xbb\xbf" + jsonl([record]) + b"\r\n" if "jsonl" in name else as_table(name, [record])
    )
    task = Task(name="a", dataset_path=str(write(tmp_path / name, data)))
    assert read_questions(task, ReadOptions(), tmp_path) == [Question("Q", ["x", "y"], 1)]


def test_a_task_comes_from_the_hubs_validation_split(hub, tmp_path):  # noqa: F811
    hub.files["some/quiz"] = {
        "train.jsonl": jsonl(RECORDS[:1]),
        "validation.jsonl": jsonl(RECORDS[1:]),
    }
    with client_of(hub.server_port, tmp_path):
        found = read_questions(
            Task(name="a", dataset="some/quiz", limit=2), ReadOptions(), tmp_path
        )
    assert found == [Question(*each) for each in ASKED[1:3]]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"answer": 3}, "line 2: the answer 3 is none of the choices"),
        ({"choices": ["1", "2"], "answer": "1"}, "line 2: the answer '1' could mean several"),
        ({"choices": [6, 7], "answer": 7}, "line 2: the answer 7 is none of the choices"),
        ({"choices": "Paris"}, "line 2: 'choices' is not a list"),
        ({"question": None}, "line 2: 'question' has None"),
        ({"choices": ["a" * 99, "b"]}, "has over 32 tokens"),
    ],
)
def test_a_bad_question_is_refused_before_the_first_step(change, problem, tmp_path):
    file = write(tmp_path / "a.jsonl", jsonl([RECORDS[0], RECORDS[0] | change]))
    tasks = f"--validation.tasks=[{{name='a',dataset_path='{file}'}}]"
    said = command(
        "train", *job(tmp_path / "run", "--validation.enable", "--validation.seq_len=32", tasks)
    )
    assert said.status == 2 and problem in said.err


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "--model.args.mask_documents=true"),
        (2, f"{P}expert_parallel_degree=2"),
        pytest.param(
            4, f"{P}pipeline_parallel_degree=2 {P}tensor_parallel_degree=2", marks=pytest.mark.slow
        ),
        pytest.param(
            4,
            f"{P}context_parallel_degree=2 --debug.layout_invariant --training.local_batch_size=4",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_validation_on_any_layout_gives_what_eval_does_for_each_set_and_task(
    ranks, layout, tmp_path
):
    quiz = write(tmp_path / "quiz.jsonl", jsonl(RECORDS))
    texts = {
        "a": write(tmp_path / "a.txt", TEXT[:300].encode()),
        "b": write(tmp_path / "b.txt", b"zz\n" * 50),
    }
    sets = ",".join(f"{{name='{name}',dataset_path='{file}'}}" for name, file in texts.items())
    words = [
        "--validation.enable",
        "--validation.dataset=None",
        "--training.holdout=0",
        "--checkpoint.enable",
    ]
    words += [
        f"--validation.sets=[{sets}]",
        f"--validation.tasks=[{{name='quiz',dataset_path='{quiz}'}}]",
    ]
    words += ["--validation.steps=-1", "--validation.local_batch_size=3", *layout.split()]
    succeed(["train", *job(tmp_path / "run", *words)], ranks)
    line, nats, tokens = metrics(tmp_path / "run")[-1], 0, 0
    for name, file in texts.items():
        found = json.loads(
            command("eval", tmp_path / "run", "--seq-len=128", file, "--task", quiz, "--json").out
        )
        for key in ("loss", "bits_per_byte"):
            assert line[f"validation_{key}/{name}"] == pytest.approx(found[key], rel=1e-5)
        nats, tokens = nats + found["loss"] * found["tokens"], tokens + found["tokens"]
    assert line["validation_loss"] == pytest.approx(nats / tokens, rel=1e-5)
    for key in ("accuracy", "accuracy_per_byte", "bits_per_byte"):
        assert line[f"validation_{key}/quiz"] == pytest.approx(
            found["tasks"][str(quiz)][key], rel=1e-5
        )


def test_each_source_of_a_mix_is_validated_apart(tmp_path):
    sources, weights = [], {"a": 2, "b": 1, "waits": 0}
    for name, text in zip(weights, (TEXT[:399], "zz\n" * 133, "." * 399), strict=True):
        file = write(tmp_path / f"{name}.txt", text.encode())
        sources.append(f"{{name='{name}',dataset_path='{file}',weight={weights[name]}}}")
        write(tmp_path / f"{name}-end.txt", text[300:].encode())
    words = [
        "--training.dataset_path=None",
        f"--training.sources=[{','.join(sources)}]",
        "--checkpoint.enable",
    ]
    train(
        tmp_path / "run",
        *words,
        "--validation.enable",
        "--training.holdout=0.25",
        "--validation.seq_len=32",
    )
    line = metrics(tmp_path / "run")[-1]
    for name in weights:
        found = json.loads(
            command(
                "eval", tmp_path / "run", tmp_path / f"{name}-end.txt", "--seq-len=32", "--json"
            ).out
        )
        assert line[f"validation_loss/{name}"] == pytest.approx(found["loss"], rel=1e-5)
    assert line["validation_loss"] == pytest.approx(
        (line["validation_loss/a"] + line["validation_loss/b"]) / 2
    )
