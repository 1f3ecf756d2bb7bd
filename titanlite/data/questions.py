"""Reads multiple-choice questions from files or a Hub dataset, under the usual names of their fields."""

import itertools
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from titanlite.config.schema import Task
from titanlite.data.example_tokens import parsed_cell
from titanlite.data.formats import ReadOptions
from titanlite.data.hub_dataset import HubDataset
from titanlite.data.inputs import find_files, with_records
from titanlite.data.readers import Skipped, has_fields, read_records
from titanlite.data.tables import BadRecord, find_field
from titanlite.errors import UserError

FIELD = re.compile(r"\{([^{}]+)\}")
LETTERS = tuple("ABCDEFGHIJ")
USUAL_QUESTIONS = ("question", "ctx", "goal", "query", "prompt")
USUAL_CHOICES = (("choices",), ("endings",), ("options",), ("sol1", "sol2"), LETTERS[:2])
USUAL_ANSWERS = ("answer", "answerKey", "label", "gold")

log = logging.getLogger(__name__)


class Question(NamedTuple):
    prompt: str
    choices: list[str]
    answer: int


class _Form(NamedTuple):
    prompt: str
    choice_fields: Sequence[str]
    answer_field: str


def read_questions(task: Task, options: ReadOptions, cache: Path) -> list[Question]:
    questions, skipped = [], 0
    records = (each for file in _files(task, options, cache) for each in _read(file, task, options))
    for each in records:
        if isinstance(each, Skipped):
            skipped += 1
        else:
            questions.append(each)
        if len(questions) == task.limit:
            break
    if skipped:
        log.warning("%d bad line(s) of the task %s were skipped.", skipped, task.name)
    if not questions:
        raise UserError(f"the task {task.name} has no question. Check its files.")
    return questions


def _files(task: Task, options: ReadOptions, cache: Path) -> Iterator[Path]:
    if task.dataset_path:
        yield from with_records(find_files([task.dataset_path], options))
        return
    assert task.dataset is not None
    if "/" not in task.dataset:
        raise UserError(
            f"there is no task {task.dataset!r}. Give a file, or a Hub name such as owner/name:subset."
        )
    cache.mkdir(parents=True, exist_ok=True)
    dataset = HubDataset(task.dataset, "validation", cache)
    yield from map(dataset.download, dataset.files)


def _read(file: Path, task: Task, options: ReadOptions) -> Iterator[Question | Skipped]:
    def usual(key: str, candidates: Sequence[Sequence[str]]) -> Sequence[str]:
        if found := next((each for each in candidates if has_fields(file, options, each)), None):
            return found
        names = ", ".join(" and ".join(each) for each in candidates)
        raise UserError(
            f"{file} has none of the fields {names}. Set the task's {key} (--{key.replace('_', '-')})."
        )

    form = _Form(
        task.prompt or "{{{}}}".format(*usual("prompt", [[name] for name in USUAL_QUESTIONS])),
        task.choice_fields or usual("choice_fields", USUAL_CHOICES),
        task.answer_field or usual("answer_field", [[name] for name in USUAL_ANSWERS])[0],
    )
    if not task.choice_fields and form.choice_fields == LETTERS[:2]:
        present = itertools.takewhile(lambda name: has_fields(file, options, [name]), LETTERS)
        form = form._replace(choice_fields=tuple(present))
    if not FIELD.search(form.prompt):
        raise UserError(f"the prompt of {task.name} names no field. Write one as {{question}}.")
    fields = [*dict.fromkeys([form.answer_field, *form.choice_fields, *FIELD.findall(form.prompt)])]
    if absent := [field for field in fields if not has_fields(file, options, [field])]:
        raise UserError(f"{file} has no field {absent[0]!r}. Check the settings of {task.name}.")
    return read_records(file, options, fields, [], lambda record: _question(record, form))


def _question(record: Mapping[str, Any], form: _Form) -> Question:
    def value(field: str) -> Any:
        try:
            return record[find_field(record, field)]
        except BadRecord:
            raise BadRecord(f"it lacks {field!r}") from None

    prompt = FIELD.sub(lambda found: _text(found[1], value(found[1])), form.prompt)
    choices, labels = [value(field) for field in form.choice_fields], list(form.choice_fields)
    if len(choices) == 1:
        choices, labels = parsed_cell(choices[0]), []
    if isinstance(choices, dict):  # As in ARC, or by their labels.
        pair = choices.get("text"), choices.get("label") or []
        choices, labels = pair if "text" in choices else (list(choices.values()), list(choices))
    while len(form.choice_fields) > 2 and len(choices) > 2 and choices[-1] in ("", None):
        choices.pop()  # A table has a column for the most choices that any question has.
    if not isinstance(choices, list) or not isinstance(labels, list) or len(choices) < 2:
        raise BadRecord(f"{form.choice_fields[0]!r} is not a list of two or more choices")
    texts = [_text(form.choice_fields[0], choice) for choice in choices]
    if not all(text.strip() for text in (prompt, *texts)):
        raise BadRecord("the question or a choice is empty")
    return Question(prompt, texts, _answer(value(form.answer_field), texts, labels))


def _text(field: str, value: Any) -> str:
    if isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str) or re.search("[\ud800-\udfff]", value):
        raise BadRecord(f"{field!r} has {repr(value)[:30]}, which is not text")
    return value


def _answer(given: Any, choices: list[str], labels: Sequence[Any]) -> int:
    """It is one of the record's own labels, or else an index from 0, a letter, or a choice's text."""
    word, own = str(given).strip(), [str(label).lower() for label in labels]
    if word.lower() in own[: len(choices)]:
        return own.index(word.lower())
    if type(given) is int and 0 <= given < len(choices):
        return given
    meant = {
        number
        for number, choice in enumerate(choices)
        if word.lower() in (str(number), chr(ord("a") + number)) or given == choice
    }
    if len(meant) != 1:
        problem = "could mean several choices" if meant else "is none of the choices"
        raise BadRecord(f"the answer {given!r} {problem}. As a JSON number it is an index from 0")
    return meant.pop()
