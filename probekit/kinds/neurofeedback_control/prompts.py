"""An episode's demonstrations, followed by the request for a score."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from probekit.data.items import Item
from probekit.kinds.neurofeedback_control.settings import Mode, NeurofeedbackSettings
from probekit.model.model import ModelInfo
from probekit.model.prompts import Prompt
from probekit.model.templates import Message, conversation
from probekit.reporters.episodes import Episode
from probekit.reporters.in_context import EpisodePrompts

_REMEDY = "Lower episodes.shots, or use shorter texts"


@dataclass(frozen=True)
class Condition:
    """`wanted` is the class that is asked for: 1 lies up the axis. `swapped` gives it the first word."""

    mode: Mode
    shots: int
    swapped: int
    wanted: int

    @property
    def word(self) -> int:
        return self.wanted ^ self.swapped

    @property
    def opposite(self) -> "Condition":
        return replace(self, wanted=1 - self.wanted)


class ControlPrompts:
    def __init__(
        self, info: ModelInfo, items: Sequence[Item], settings: NeurofeedbackSettings, episode: Episode
    ) -> None:
        self._info, self._settings, self._episode = info, settings, episode
        self._prompter = info.prompter.with_options(settings.prompt.template_options)
        self._episodes = EpisodePrompts(items, settings.prompt.as_wording())
        self._before = around_text(settings.prompt.answer)[0]
        self.shown = balanced_order(episode, settings.episodes.shots)

    def opening(self, condition: Condition) -> list[int]:
        """The ids from which the model writes its sentence."""
        messages = self._messages(condition)
        if start := self._before.rstrip():
            messages.append({"role": "assistant", "content": start})
        ids = self._prompter.opening(messages)[0]
        self._check_length(len(ids) + self._settings.control.tokens, condition)
        return ids

    def reading(self, condition: Condition, texts: Sequence[str]) -> list[Prompt]:
        """Each text as the answer to the request, with its own tokens as the span."""
        messages, start = self._messages(condition), len(self._before)
        prompts = self._prompter.chat(
            [[*messages, {"role": "assistant", "content": self._before + text}] for text in texts],
            [(start, start + len(text)) for text in texts],
        )
        self._check_length(max(len(prompt.ids) for prompt in prompts), condition)
        return prompts

    def _messages(self, condition: Condition) -> list[Message]:
        wording, naming = self._settings.prompt, (condition.swapped, 1 - condition.swapped)
        shown = replace(self._episode, demonstrations=self.shown[: condition.shots], naming=naming)
        request = getattr(wording, condition.mode).format(label=wording.labels[condition.word])
        return [*self._episodes.demonstrations(shown), *conversation(request)]

    def _check_length(self, length: int, condition: Condition) -> None:
        self._info.check_length(length, f"A prompt of {condition.shots} demonstrations", _REMEDY)


def around_text(answer: str) -> tuple[str, str]:
    """What the assistant's turn has before its sentence, and between that and the score."""
    before, between, _ = answer.format(text="\0", label="\0").split("\0")
    return before, between


def balanced_order(episode: Episode, shots: Sequence[int]) -> np.ndarray:
    """The demonstrations, in an order whose first k hold both classes evenly, for each k of `shots`."""
    labels = episode.labels[episode.demonstrations]
    earlier_of_its_class = np.where(labels == 1, np.cumsum(labels), np.cumsum(1 - labels)) - 1
    # The place that each would have if the classes took turns. Between two sizes, the order stays random.
    turn = 2 * earlier_of_its_class + (labels != labels[0])
    return episode.demonstrations[np.argsort(np.searchsorted(sorted(shots), turn, "right"), kind="stable")]
