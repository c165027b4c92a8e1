"""A language model that is shown an episode as a conversation: the self-report, or another model's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from probekit.data.items import Item
from probekit.model.items import conversation_of
from probekit.model.jobs import Span
from probekit.model.model import Model, ModelInfo
from probekit.model.prompts import Choice, Question
from probekit.model.scoring import score_choices
from probekit.model.templates import Message
from probekit.phrases import listed
from probekit.reporters.episodes import Episode


@dataclass(frozen=True)
class Wording:
    """`answer` is the assistant's turn, with `{text}` somewhere before `{label}`."""

    system: str
    request: str
    answer: str
    labels: Sequence[str]
    template_options: Mapping[str, Any] = field(default_factory=dict)


class EpisodePrompts:
    """An episode's queries in one model's own template and tokens."""

    def __init__(self, info: ModelInfo, items: Sequence[Item], wording: Wording) -> None:
        self._outline, self._items, self._wording = info, items, wording
        self._prompter = info.prompter.with_options(wording.template_options)
        self._opening, self._closing = _around_label(wording.answer)

    def demonstrations(self, episode: Episode) -> list[Message]:
        """The conversation that every query of the episode goes on from."""
        system = self._wording.system.format(labels=listed(self._wording.labels[: episode.n_classes], "or"))
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        for row in episode.demonstrations:
            *turns, last = self._turns(self._items[row])[0]
            word = self._wording.labels[episode.naming[episode.labels[row]]]
            messages += [*turns, {"role": "assistant", "content": last["content"] + word + self._closing}]
        return messages

    def choices(self, episode: Episode) -> list[Choice]:
        """Per query. Options are in the order of the classes, and the mark is on the item's span."""
        opening, choices = self.demonstrations(episode), []
        words = [self._wording.labels[word] for word in episode.naming]
        for row in episode.queries:
            turns, mark = self._turns(self._items[row])
            choices.append(self._prompter.choice(Question([*opening, *turns], words, self._closing, [mark])))
            what = f"A prompt of {len(episode.demonstrations)} demonstrations and item {self._items[row].id}"
            self._outline.check_length(choices[-1].length, what, "Use fewer --shots or shorter texts")
        return choices

    def _turns(self, item: Item) -> tuple[list[Message], tuple[int, Span]]:
        """The item's turns up to where its label goes, and the place of its span."""
        *earlier, last = conversation_of(item, self._wording.request)
        start, stop = item.span or (0, len(item.text))
        before, after = self._opening
        if last["role"] != "assistant":
            turn = {"role": "assistant", "content": (before + after).lstrip()}
            return [*earlier, last, turn], (-2, (start, stop))
        turn = {"role": "assistant", "content": before + item.text + after}
        return [*earlier, turn], (-1, (len(before) + start, len(before) + stop))


class InContext:
    def __init__(self, model: Model, items: Sequence[Item], wording: Wording) -> None:
        self._model = model
        self.prompts = EpisodePrompts(model, items, wording)

    def answer(self, episodes: Sequence[Episode]) -> list[np.ndarray]:
        """The log-probability of each class's word. Episodes that start alike share that work."""
        scores = score_choices(
            self._model, [choice for one in episodes for choice in self.prompts.choices(one)]
        )
        return np.split(np.array(scores), np.cumsum([len(one.queries) for one in episodes])[:-1])


def _around_label(answer: str) -> tuple[tuple[str, str], str]:
    """The wording's fixed parts, so that a user's text is joined to them and never formatted."""
    before, between, closing = answer.format(text="\0", label="\0").split("\0")
    return (before, between), closing
