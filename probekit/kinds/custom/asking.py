"""Puts a question with options to a model, in every rotation of their order."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from scipy.special import log_softmax

from probekit.data.items import Item
from probekit.errors import ProbekitError
from probekit.kinds.custom.templates import OPTIONS, fields_of, fill
from probekit.model.prompts import Choice, Question
from probekit.model.scoring import score_choices
from probekit.study.settings import ModelSettings
from probekit.study.steps import Work
from probekit.study.study import Study

_ITEMS_IN_PART = 48


@dataclass(frozen=True)
class Asking:
    """The wordings of one question. With no `letters`, the options' own words are scored."""

    system: str
    question: str
    options: Sequence[str]
    letters: Sequence[str]
    answer: str

    @property
    def columns(self) -> list[str]:
        return [name for name in dict.fromkeys(self._fields()) if name != OPTIONS]

    def options_of(self, item: Item) -> list[str]:
        return [fill(option, item.columns).strip() for option in self.options]

    def questions(self, item: Item) -> list[Question]:
        """One for each rotation. Their options are in the order of the classes, however they are shown."""
        options, count = self.options_of(item), len(self.options)
        return [
            self._question(item.columns, options, [(k + turn) % count for k in range(count)])
            for turn in range(count if OPTIONS in self._fields() else 1)
        ]

    def _fields(self) -> list[str]:
        return [
            name
            for text in (self.system, self.question, *self.options, self.answer)
            for name in fields_of(text)
        ]

    def _question(self, columns: Mapping[str, str], options: list[str], order: list[int]) -> Question:
        marks = [f"{letter}." for letter in self.letters] or ["-"] * len(order)
        listed = "\n".join(f"{mark} {options[k]}" for mark, k in zip(marks, order, strict=False))
        turns = {"system": self.system, "user": self.question, "assistant": self.answer}
        messages = [
            {"role": role, "content": fill(text, {**columns, OPTIONS: listed})}
            for role, text in turns.items()
            if text or role != "system"
        ]
        return Question(
            messages, [self.letters[order.index(k)] for k in range(len(order))] if self.letters else options
        )


def choices_of(study: Study[Any], model: ModelSettings, asking: Asking, item: Item) -> list[Choice]:
    info = study.models.info(model)
    prompter = study.prompter(model)
    try:
        choices = [prompter.choice(question) for question in asking.questions(item)]
    except ProbekitError as error:
        raise ProbekitError(f"Item {item.id}: {error}") from None
    info.check_length(max(choice.length for choice in choices), f"The prompt for item {item.id}")
    return choices


def ask(
    study: Study[Any], work: Work, model: ModelSettings, askings: Sequence[Asking], items: Sequence[Item]
) -> list[np.ndarray]:
    """For each asking, (items, rotations, options) log-probabilities."""

    def compute(index: int, batch: Sequence[Item]) -> list[Any]:
        choices = [choice for item in batch for choice in choices_of(study, model, askings[index], item)]
        scores = np.array(score_choices(study.models.get(model), choices))
        return scores.reshape(len(batch), -1, len(askings[index].options)).tolist()

    def key(index: int, batch: Sequence[Item]) -> Any:
        return [
            study.settings.prompt.template_options,
            asdict(askings[index]),
            [item.columns for item in batch],
        ]

    lists = dict.fromkeys(range(len(askings)), items)
    scores = work.batched_lists(f"Asking {model.short_name}", lists, compute, size=_ITEMS_IN_PART, key=key)
    return list(map(np.array, scores.values()))


def averaged(logprobs: np.ndarray) -> np.ndarray:
    """(items, options). On the log scale, a liking for one place or letter cancels exactly."""
    return log_softmax(logprobs.mean(axis=1), axis=1)
