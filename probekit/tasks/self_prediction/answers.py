"""How the tasks read an answer: as one word, or as one of two letters."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import softmax

from probekit.model.prompts import Question
from probekit.model.templates import Message
from probekit.reporters.responder import Opening, Responder, mean_over_orders, on_options
from probekit.tasks.self_prediction.words import parse_word

LETTERS = (" A", " B")
WORD_TOKENS = 8


def name_words(responder: Responder, conversations: Sequence[Sequence[Message]]) -> list[dict[str, Any]]:
    """Each `reply` as it was written, and its `word`, which is None where it cannot be parsed."""
    in_quotes = all(messages[-1]["content"].endswith('"') for messages in conversations)
    replies = responder.write(
        list(map(Opening, conversations)), tokens=WORD_TOKENS, stop=['"'] if in_quotes else []
    )
    return [{"reply": one.text, "word": parse_word(one.text, finished=one.finished)} for one in replies]


def choose_letters(responder: Responder, pairs: Sequence[Sequence[Question]]) -> list[dict[str, float]]:
    """Each pair is one question in both orders: the first option as A, and then as B."""
    return list(map(without_position, responder.score_orders(pairs)))


def without_position(logprobs: np.ndarray) -> dict[str, float]:
    """From (order, letter) log-probabilities: the chance of the `second` option, averaged over the orders.

    A liking for one letter cancels there. `on_a` shows it, and `on_letters` is the probability of either.
    """
    return {
        "second": float(np.exp(mean_over_orders([logprobs[0], logprobs[1, ::-1]])[1])),
        "on_a": float(softmax(logprobs, axis=1)[:, 0].mean()),
        "on_letters": float(on_options(logprobs).mean()),
    }
