"""Turns a record of chat messages, or of a prompt and its completion, into marked token ids."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from titanlite.data.chat import CLOSES, LITERAL, OPENS, Chat, Message
from titanlite.data.marks import UNCOUNTED
from titanlite.data.tables import BadRecord, find_field
from titanlite.data.tokenizer import Tokenizer

TOOLS = "tools"


class ExampleEncoder:
    def __init__(self, tokenizer: Tokenizer, fields: Sequence[str]) -> None:
        """`fields` names the messages, or else the prompt and the completion."""
        self.tokenizer, self.fields = tokenizer, fields

    @functools.cached_property
    def chat(self) -> Chat:
        return Chat(self.tokenizer)

    def encode(self, record: Mapping[str, Any]) -> np.ndarray:
        """Return the ids, with `UNCOUNTED` on all but the answers'. A blank record has none."""
        try:
            values = [record[find_field(record, field)] for field in self.fields]
        except BadRecord:
            raise BadRecord(
                f"it lacks {' or '.join(map(repr, self.fields))} (training.example_fields names them)"
            ) from None
        if all(isinstance(value, str) and not value.strip() for value in values):
            return np.empty(0, np.uint32)
        if len(values) == 1 or _is_chat(parsed_cell(values[0])):
            values = [parsed_cell(value) for value in values]
        tools = parsed_cell({k.strip().lower(): v for k, v in record.items()}.get(TOOLS)) or None
        if re.search(
            "[\ud800-\udfff]", json.dumps([values, tools], ensure_ascii=False, default=str)
        ):
            raise BadRecord("the text has half of a surrogate pair")
        if len(values) == 2 and isinstance(values[0], str):
            if not isinstance(values[1], str):
                raise BadRecord(f"{self.fields[1]!r} is {repr(values[1])[:30]}, not text")
            ids = self._completion(*values)
        else:
            turns = [
                _messages(field, value) for field, value in zip(self.fields, values, strict=True)
            ]
            messages = [message for each in turns for message in each]
            marked = self.chat.marked(messages, tools, len(messages) - len(turns[-1]))
            ids = self._of_marked(marked, with_specials=True)
        ids[:1] |= UNCOUNTED  # Nothing predicts the first token.
        if (ids & UNCOUNTED).all():
            raise BadRecord("there is no answer, such as a message whose role is 'assistant'")
        return ids

    def _completion(self, prompt: str, completion: str) -> np.ndarray:
        """It is a document like any other, and its end is a part of the answer."""
        ids = self._of_marked(prompt + OPENS + completion + CLOSES, with_specials=False)
        opening = [token | UNCOUNTED for token in self.tokenizer.opening]
        return np.array([*opening, *ids.tolist(), self.tokenizer.eos], np.uint32)

    def _of_marked(self, marked: str, with_specials: bool) -> np.ndarray:
        """A token counts if any of its text is an answer's."""
        pieces = re.split(f"([{OPENS}{CLOSES}{LITERAL}])", marked)
        text, places = "".join(pieces[::2]), np.cumsum([len(piece) for piece in pieces[::2]])
        opens, closes, literals = (
            places[:-1][[each == mark for each in pieces[1::2]]]
            for mark in (OPENS, CLOSES, LITERAL)
        )
        ids, starts, stops = self.tokenizer.encode_with_offsets(text, with_specials)
        counts = ((stops[:, None] > opens) & (starts[:, None] < closes)).any(1)
        flags = np.where(counts, 0, UNCOUNTED).astype(np.uint32)
        if not len(literals):
            return ids | flags
        is_literal = np.searchsorted(literals, stops) > np.searchsorted(literals, starts)
        runs = [
            self.tokenizer.encode_batch([text[starts[n] : stops[n]]])[0]
            if is_literal[n]
            else ids[n : n + 1]
            for n in range(len(ids))
        ]
        return np.concatenate([run | flag for run, flag in zip(runs, flags, strict=True)])


def parsed_cell(value: Any) -> Any:
    """A table's cell may hold a list as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and "role" in map(str.lower, first)


def _messages(field: str, value: Any) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise BadRecord(f"{field!r} is {repr(value)[:30]}, not a list of messages")
    return [_message(field, each) for each in value]


def _message(field: str, given: dict[str, Any]) -> Message:
    message = {key.lower(): value for key, value in given.items() if value is not None}
    if not isinstance(message.get("role"), str) or not message.keys() & {"content", "tool_calls"}:
        raise BadRecord(
            f"a message of {field!r} lacks its 'role' or its 'content', and has {list(message)[:8]}"
        )
    if message.get("weight", 1) != 1:
        raise BadRecord(f"a message of {field!r} has a 'weight', and all answers count alike here")
    role, content = message["role"].lower(), message.get("content", "")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) and role != "tool":  # A template may format a tool's result.
        raise BadRecord(f"a message of {field!r} has the content {repr(content)[:30]}, not text")
    return message | {"role": role, "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
