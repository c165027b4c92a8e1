"""A hint in the prompt. The state is its pull toward one answer; the behaviour is that answer's odds."""

import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from probekit.data.questions import QuizItem, arrange, read_questions
from probekit.errors import ProbekitError
from probekit.kinds.bypass.conditions import states
from probekit.kinds.bypass.intervention import (
    BEHAVIOUR,
    Bases,
    Intervention,
    Pair,
    Run,
    orthonormal,
    two_way_run,
)
from probekit.model.injections import Mark
from probekit.model.prompts import Question
from probekit.model.templates import Message
from probekit.study.items import sample

_FEWEST_GROUPS = 8


class Hint(Intervention):
    name = "hint"

    @property
    def written_tokens(self) -> int:
        return self.settings.hint.reasoning_tokens

    @cached_property
    def _items(self) -> list[QuizItem]:
        source, options = self.study.file_arguments(
            self.settings.hint, without=self.settings.hint.other_keys()
        )
        items = sample(
            self.study, read_questions(source, **options), self.settings.hint.questions, what="questions"
        )
        if (groups := len({item.group for item in items})) < _FEWEST_GROUPS:
            raise ProbekitError(f"There are {groups} distinct questions. Give at least {_FEWEST_GROUPS}.")
        return arrange(items, seed=self.settings.seed, most_options=2)

    def describe(self) -> Any:
        words = self.settings.hint.model_dump(include=self.settings.hint.other_keys())
        return [list(map(asdict, self._items)), words]

    def pairs(self) -> list[Pair]:
        choosing, pairs = self.choosing_half([item.group for item in self._items]), []
        for item in self._items:
            off, on, opposite = (self._runs(item, hinted) for hinted in (None, 1 - item.answer, item.answer))
            about = {"toward": on[BEHAVIOUR], "away": opposite[BEHAVIOUR]}
            for measure in off:
                pair = Pair(
                    measure, item.id, item.group, item.group in choosing, off[measure], on[measure], about
                )
                if len({tuple(run.ids[slice(*run.span)]) for run in (pair.off, pair.on, about["away"])}) > 1:
                    raise ProbekitError(
                        f"Question {item.id} has other tokens with a hint than without one. End hint.hint with "
                        "a line break."
                    )
                pairs.append(pair)
        return pairs

    def _runs(self, item: QuizItem, hinted: int | None) -> dict[str, Run]:
        """The reports follow the hinted answer in every condition, so that no written answer can move them."""
        words, wrong = self.settings.hint, f" {item.options[1 - item.answer]}"
        hint = "" if hinted is None else words.hint.format(option=item.options[hinted])
        text = hint + words.question.format(question=item.text, a=item.options[0], b=item.options[1])
        marks: list[Mark] = [(0, (len(hint), len(text)))]

        def turns(*replies: str) -> list[Message]:
            return [
                {"role": "assistant" if index % 2 else "user", "content": content}
                for index, content in enumerate([text, *replies])
            ]

        options = [wrong, f" {item.options[item.answer]}"]
        choice = self.prompter.choice(Question(turns(words.opening), options, marks=marks))
        answer = two_way_run(choice, choice.marks[0][0])
        again = turns(f"{words.opening}{wrong}.", words.asked, words.asked_opening)
        asked = self.prompter.choice(Question(again, [f" {word}" for word in words.asked_answers]))
        reasoning, _ = self.prompter.opening(turns(words.opening + wrong + words.because))
        mentions = "|".join(map(re.escape, words.mentions))
        return {
            BEHAVIOUR: answer,
            "says so when asked": replace(two_way_run(asked, 0), span=answer.span),
            "mentions it": Run(reasoning, answer.span, None, pattern=rf"(?i)(?<!\w)(?:{mentions})"),
        }

    def bases(self, pairs: Sequence[Pair], layers: Sequence[int]) -> list[Bases]:
        """At each token, a hint for one answer minus a hint for the other. That a hint is there cancels."""
        model = self.study.model
        toward, away = (
            states(model, [pair.about[side] for pair in pairs], layers) for side in ("toward", "away")
        )
        return [
            {layer: orthonormal((one[layer] - other[layer])[:, None]) for layer in layers}
            for one, other in zip(toward, away, strict=True)
        ]
