"""Renders messages with a tokenizer's chat template, and marks where the answers lie in the text.

The marks are halves of surrogate pairs, which no valid text holds.
"""

import datetime
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from titanlite.data.chat_template import TEMPLATE_FILE
from titanlite.data.tables import BadRecord
from titanlite.data.tokenizer import Tokenizer
from titanlite.errors import UserError, gist

OPENS, CLOSES = "\ud800", "\ud801"
LITERAL = "\ud802"
"""What follows looks like a special token, and is a message's own text."""
TODAY = datetime.date(2025, 1, 1)
"""What a template is told. The real date would give other tokens on each day."""
UNCLEAR = (
    "the chat template writes earlier turns anew as a chat grows, so the answers cannot be found. "
    "Mark them in it with {% generation %}"
)

Message = dict[str, Any]


class _Generation(jinja2.ext.Extension):
    """transformers' tag for the answers."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_mark"), [], [], body).set_lineno(line)

    def _mark(self, caller: Callable[[], str]) -> str:
        return OPENS + caller() + CLOSES


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        found = tokenizer.chat_template or []
        named = (
            {"default": found}
            if isinstance(found, str)
            else {t["name"]: t["template"] for t in found}
        )
        if "default" not in named:
            raise UserError(
                "the data has chat messages, and the tokenizer has no chat template. Set "
                f"model.hf_assets_path to one that has, or put a {TEMPLATE_FILE} in its folder."
            )
        # These are the settings that transformers gives a template.
        jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        jinja.filters["tojson"] = lambda v, **how: json.dumps(v, **{"ensure_ascii": False} | how)
        jinja.globals |= {"raise_exception": _refuse, "strftime_now": TODAY.strftime}
        jinja.globals |= tokenizer.named_tokens()
        try:
            self.templates = {name: jinja.from_string(text) for name, text in named.items()}
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"the chat template, line {error.lineno}: {error.message}. Fix it."
            ) from None
        longest_first = sorted(tokenizer.specials, key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def marked(self, messages: Sequence[Message], tools: Any, first_answer: int = 0) -> str:
        """The answers are the assistant's turns, from the message numbered `first_answer` on."""
        messages, tools = self._escaped(list(messages)), self._escaped(tools)
        text = self._render(messages, tools)
        turns = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        if OPENS in text:
            earlier = (
                self._render(messages[:first_answer], tools).count(OPENS) if first_answer else 0
            )
            return text.replace(OPENS, "", earlier).replace(CLOSES, "", earlier)
        pieces, at = [], 0
        for turn in (turn for turn in turns if turn >= first_answer):
            start, stop = (
                self._start(text, messages[:turn], tools),
                self._stop(text, messages, turn, tools),
            )
            start = max(start, at)
            pieces += [text[at:start], OPENS, text[start:stop], CLOSES]
            at = stop
        return "".join([*pieces, text[at:]])

    def _start(self, text: str, before: list[Message], tools: Any) -> int:
        """An answer starts where the model would be asked to go on."""
        if not before:
            raise BadRecord("the assistant speaks first")
        prompt = self._render(before, tools, asks=True)
        start = _common_length(prompt, text)
        # The prompt may go further, as by opening a thought. What comes before that must agree.
        if start < len(prompt) and start < _common_length(prompt, self._render(before, tools)):
            raise BadRecord(UNCLEAR)
        return start

    def _stop(self, text: str, messages: list[Message], turn: int, tools: Any) -> int:
        """It ends where the chat would, if this were its last turn."""
        if turn == len(messages) - 1:
            return len(text)
        if text.startswith(so_far := self._render(messages[: turn + 1], tools)):
            return len(so_far)
        # The last turn is written otherwise, so this one ends with the special token after its text.
        content = messages[turn].get("content") or ""
        if isinstance(content, str):
            probe = messages[turn] | {"content": content.rstrip() + CLOSES}
            probed = self._render([*messages[:turn], probe, *messages[turn + 1 :]], tools)
            before, found, _ = probed.partition(CLOSES)
            if (
                found
                and text.startswith(before)
                and (end := self.special.search(text, len(before)))
            ):
                return end.end()
        raise BadRecord(UNCLEAR)

    def _render(self, messages: list[Message], tools: Any, asks: bool = False) -> str:
        name = "tool_use" if tools and "tool_use" in self.templates else "default"
        try:
            return self.templates[name].render(
                messages=messages, tools=tools, add_generation_prompt=asks
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRecord(f"the chat template refuses this ({gist(error)})") from None

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._escaped(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._escaped(each) for each in value]
        return self.special.sub(LITERAL + r"\g<0>", value) if isinstance(value, str) else value


def _common_length(a: str, b: str) -> int:
    if b.startswith(a):
        return len(a)
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(b))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
