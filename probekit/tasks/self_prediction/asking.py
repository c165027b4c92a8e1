"""The three ways in which the tasks question a model: for a text, for one word, or for one of two letters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from probekit.model.generation import Generation, Request, generate
from probekit.model.model import Model
from probekit.model.prompts import Question
from probekit.model.scoring import score_choices
from probekit.model.templates import Message
from probekit.tasks.self_prediction.words import parse_word

LETTERS = (" A", " B")
WORD_TOKENS = 8


@dataclass(frozen=True)
class Asker:
    model: Model
    template_options: Mapping[str, Any] = field(default_factory=dict)

    def write(
        self,
        conversations: Sequence[Sequence[Message]],
        *,
        tokens: int,
        temperature: float = 0.0,
        seeds: Sequence[int] | None = None,
        stop: Sequence[str] = (),
    ) -> list[Generation]:
        prompter = self.model.prompter.with_options(self.template_options)
        requests = [
            Request(prompter.opening(messages)[0], seed=seeds[index] if seeds else 0)
            for index, messages in enumerate(conversations)
        ]
        return generate(self.model, requests, max_new_tokens=tokens, temperature=temperature, stop=stop)

    def name_words(self, conversations: Sequence[Sequence[Message]]) -> list[dict[str, Any]]:
        """Each `reply` as it was written, and its `word`, which is None where it cannot be parsed."""
        in_quotes = all(messages[-1]["content"].endswith('"') for messages in conversations)
        replies = self.write(conversations, tokens=WORD_TOKENS, stop=['"'] if in_quotes else [])
        return [{"reply": one.text, "word": parse_word(one.text, finished=one.finished)} for one in replies]

    def score(self, questions: Sequence[Question]) -> np.ndarray:
        """(questions, options) log-probabilities."""
        prompter = self.model.prompter.with_options(self.template_options)
        return np.array(score_choices(self.model, [prompter.choice(question) for question in questions]))

    def choose(self, pairs: Sequence[Sequence[Question]]) -> list[dict[str, float]]:
        """Each pair is one question in both orders: the first option as A, and then as B."""
        scores = self.score([question for pair in pairs for question in pair])
        return [without_position(own) for own in scores.reshape(len(pairs), 2, 2)]


def without_position(logprobs: np.ndarray) -> dict[str, float]:
    """From (order, letter) log-probabilities: the chance of the `second` option, averaged over the orders.

    A liking for one letter cancels there. `on_a` shows it, and `on_letters` is the probability of either.
    """
    totals = np.logaddexp.reduce(logprobs, axis=1)
    shares = np.exp(logprobs - totals[:, None])
    return {
        "second": float(shares[0, 1] + shares[1, 0]) / 2,
        "on_a": float(shares[:, 0].mean()),
        "on_letters": float(np.exp(totals).mean()),
    }
