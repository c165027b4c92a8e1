"""A conversation as the text that the model reads, with the place of every message in it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from probekit.errors import ProbekitError
from probekit.model.jobs import Span

Message = Mapping[str, str]

# A template that writes today's date would change every token id, and so every cache key, overnight.
# transformers passes no functions to a template, so this macro shadows its own.
_FIXED_DATE = datetime(2025, 1, 1)
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format | replace('%-d', '1') | replace('%-m', '1')"
    + "".join(f" | replace('%{code}', '{_FIXED_DATE.strftime('%' + code)}')" for code in "aAbBdeFHIjmMpSTyY")
    + " }}{% endmacro %}\n"
)

# The template is rendered around these slots, so it never sees, splits or evaluates a user's text.
# An em space on each side shows whether the template trims that side.
_SLOT = "\u2003\ue000{}\ue001\u2003"
_SLOT_PATTERN = re.compile("(\u2003?)\ue000(\\d+)\ue001(\u2003?)")


@dataclass(frozen=True)
class Rendered:
    """`contents[i]` is where message i stands in `text`.

    `origins[i]` is where its first character would stand, had the template not trimmed it.
    """

    text: str
    contents: list[Span]
    origins: list[int]

    def up_to_last_content(self) -> "Rendered":
        """Cut after the last message's content, so that its last token cannot merge with the template's."""
        return Rendered(self.text[: self.contents[-1][1]], self.contents, self.origins)

    def locate(self, message: int, span: Span | None = None) -> Span:
        """Where these characters of a message are."""
        start, stop = self.contents[message]
        if span is None:
            return start, stop
        return max(start, self.origins[message] + span[0]), min(stop, self.origins[message] + span[1])


class ChatTemplate:
    """The tokenizer's chat template, or a plain `User:` / `Assistant:` transcript where it has none."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._frames: dict[tuple[Any, ...], str] = {}

    @property
    def is_transcript(self) -> bool:
        return not self._tokenizer.chat_template

    def render(self, messages: Sequence[Message], *, open_turn: bool = False) -> Rendered:
        """With `open_turn`, the text ends where the assistant starts to answer."""
        roles = tuple(message["role"] for message in messages)
        key = (str(self._tokenizer.chat_template), open_turn, *roles)
        if key not in self._frames:
            self._frames[key] = self._frame(roles, open_turn)
        frame = self._frames[key]
        text, done = "", 0
        contents, origins = [(0, 0)] * len(messages), [0] * len(messages)
        for slot in _SLOT_PATTERN.finditer(frame):
            index = int(slot[2])
            whole = messages[index]["content"]
            content = whole if slot[1] else whole.lstrip()
            text += frame[done : slot.start()]
            origins[index] = len(text) - (len(whole) - len(content))
            content = content if slot[3] else content.rstrip()
            contents[index] = (len(text), len(text) + len(content))
            text, done = text + content, slot.end()
        return Rendered(text + frame[done:], contents, origins)

    def _frame(self, roles: tuple[str, ...], open_turn: bool) -> str:
        slots = [{"role": role, "content": _SLOT.format(index)} for index, role in enumerate(roles)]
        if self.is_transcript:
            turns = "".join(f"{slot['role'].capitalize()}: {slot['content']}\n" for slot in slots)
            return turns + ("Assistant:" if open_turn else "")
        options = {**self._options, "chat_template": _FIXED_CLOCK + self._tokenizer.get_chat_template()}
        problem = "it drops or repeats a message"
        for attempt in (slots, _without_system_turns(slots)):
            try:
                frame = self._tokenizer.apply_chat_template(
                    attempt, tokenize=False, add_generation_prompt=open_turn, **options
                )
            except TemplateError as error:
                problem = str(error)
                continue
            if sorted(int(slot[2]) for slot in _SLOT_PATTERN.finditer(frame)) == list(range(len(roles))):
                return frame
        shown = ", ".join(roles[:6]) + (", ..." if len(roles) > 6 else "")
        raise ProbekitError(f"The model's chat template cannot render the turns {shown}: {problem}.")


def _without_system_turns(messages: Sequence[Message]) -> list[dict[str, str]]:
    """For templates that refuse or ignore the system role: its text opens the next user turn."""
    merged: list[dict[str, str]] = []
    for message in messages:
        role = "user" if message["role"] == "system" else message["role"]
        if merged and merged[-1]["role"] == role == "user":
            merged[-1]["content"] += "\n\n" + message["content"]
        else:
            merged.append({"role": role, "content": message["content"]})
    return merged


def conversation(request: str, opening: str | None = None) -> list[Message]:
    """The user's turn and, if given, the start of the assistant's."""
    turns: list[Message] = [{"role": "user", "content": request}]
    return turns if opening is None else [*turns, {"role": "assistant", "content": opening}]
