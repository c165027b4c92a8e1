"""Wordings whose fields are a file's columns, such as "Is {city} large?"."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from string import Formatter
from typing import Any

from probekit.data.conversations import parse_messages, text_of
from probekit.data.items import Item
from probekit.errors import ProbekitError
from probekit.model.prompts import Question
from probekit.model.templates import Message
from probekit.reporters.chats import continued

# Not a column: it stands for the list of options, in their present order.
OPTIONS = "options"


def fields_of(template: str) -> list[str]:
    try:
        parts = [part[1:] for part in Formatter().parse(template) if part[1] is not None]
    except ValueError as error:
        raise ValueError(f"{error}; write {{{{ and }}}} for a brace of its own") from error
    if any(not name or spec or style for name, spec, style in parts):
        raise ValueError("a field is a column's name in braces; write {{ and }} for a brace of its own")
    return [str(name) for name, _, _ in parts]


def fill(template: str, values: Mapping[str, str]) -> str:
    """Unlike `str.format`, this takes a name with dots, or a number, as a name."""
    return "".join(text + (values[name] if name else "") for text, name, _, _ in Formatter().parse(template))


def plain_text(cell: str) -> str:
    """What is said in a cell, whether it holds a text or a conversation."""
    messages = parse_messages(cell)
    return cell if messages is None else text_of(messages)


@dataclass(frozen=True)
class QuestionTemplate:
    """The wordings of one question. `turns` are (role, wording) before it. With no `letters`, the options' own
    words are scored."""

    system: str
    question: str
    options: Sequence[str]
    letters: Sequence[str]
    answer: str
    turns: Sequence[tuple[str, str]] = ()

    @property
    def columns(self) -> list[str]:
        return [name for name in dict.fromkeys(self._fields()) if name != OPTIONS]

    def step_settings(self) -> dict[str, Any]:
        """Without `turns` where there are none, so that a study from before that key stays up to date."""
        return {key: value for key, value in asdict(self).items() if value or key != "turns"}

    def options_of(self, item: Item) -> list[str]:
        return [fill(option, item.columns).strip() for option in self.options]

    def questions(self, item: Item) -> list[Question]:
        """One for each rotation. Their options are in the order of the classes, however they are shown."""
        count = len(self.options)
        rotations = range(count if OPTIONS in self._fields() else 1)
        return [
            self._question(item, [(k + rotation) % count for k in range(count)]) for rotation in rotations
        ]

    def _fields(self) -> list[str]:
        texts = (self.system, *(text for _, text in self.turns), self.question, *self.options, self.answer)
        return [name for text in texts for name in fields_of(text)]

    def _question(self, item: Item, order: list[int]) -> Question:
        options, marks = (
            self.options_of(item),
            [f"{letter}." for letter in self.letters] or ["-"] * len(order),
        )
        listed = "\n".join(f"{mark} {options[k]}" for mark, k in zip(marks, order, strict=False))
        values = {**item.columns, OPTIONS: listed}
        turns = [*[("system", self.system)] * bool(self.system), *self.turns, ("user", self.question)]
        messages = [message for role, text in turns for message in _messages(role, text, values)]
        if any(message["role"] == "system" for message in messages[1:]):
            raise ProbekitError(
                f"Item {item.id} has a system turn, which can only come first. Leave `system` empty, and put "
                "the conversation before the other turns."
            )
        answers = [self.letters[order.index(k)] for k in range(len(order))] if self.letters else options
        return Question(
            continued(messages, fill(self.answer, values)), answers, name=f"The prompt for item {item.id}"
        )


def _messages(role: str, wording: str, values: Mapping[str, str]) -> Iterator[Message]:
    """A wording may start with a column of conversations. Their turns then come before the rest of it."""
    for place, name in enumerate(fields_of(wording)):
        if (turns := parse_messages(values[name])) is not None:
            if place or not wording.startswith(f"{{{name}}}"):
                raise ProbekitError(
                    f"The column {name!r} holds conversations, whose turns cannot stand inside another turn. "
                    f"Put {{{name}}} at the very start of the question, and the follow-up after it."
                )
            yield from turns
            if rest := wording.removeprefix(f"{{{name}}}").lstrip():
                yield from _messages(role, rest, values)
            return
    yield {"role": role, "content": fill(wording, values)}
