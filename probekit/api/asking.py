"""Asking a loaded model, with or without steering."""

from collections.abc import Iterable, Sequence

import numpy as np

from probekit.model.model import Model
from probekit.reporters.chats import Chat, Steers
from probekit.reporters.responder import Responder


def ask(
    model: Model,
    chats: Iterable[Chat],
    options: Sequence[str],
    *,
    prefill: str = "",
    steer: Steers = None,
    thinking_tokens: int = 0,
) -> np.ndarray:
    """Score some answers to each chat.

    Args:
        model: from `load_model` or `wrap_model`.
        chats: each a text, which is one turn of the user's, or a list of messages. A last message by the
            assistant is continued.
        options: the answers. Each is encoded in place, so after `prefill="Answer: "` it gets the space.
        prefill: how the assistant's turn starts.
        steer: a `Steer` for all the chats, or a list with one or None for each.
        thinking_tokens: above 0, a reasoning model first thinks, for at most this many tokens.

    Returns:
        (chats, options) log-probabilities. They are not normalised over the options, so their exponentials sum to
        the probability that the model gives any of them. NaN where its thinking did not finish.

    Example:
        scores = probekit.ask(model, ["Is the sky blue?"], ["No", "Yes"])
    """
    return Responder.of(model, thinking_tokens=thinking_tokens).ask(
        chats, options, prefill=prefill, steer=steer
    )


def generate(
    model: Model,
    chats: Iterable[Chat],
    *,
    max_tokens: int = 64,
    temperature: float = 0.0,
    seed: int = 0,
    prefill: str = "",
    steer: Steers = None,
    thinking_tokens: int = 0,
) -> list[str]:
    """Write a reply to each chat.

    Args:
        model, chats, prefill, steer, thinking_tokens: as in `ask`.
        max_tokens: a reply ends here, if its turn has not.
        temperature: 0 is greedy. Otherwise tokens are drawn from the whole distribution.
        seed: with a chat's place in the list, it decides the draws, so repeats of a chat get different replies.

    Returns:
        A text for each chat, without the prefill or any thinking. It is empty where the thinking did not finish.

    Example:
        probekit.generate(model, ["Name a colour."] * 3, max_tokens=8, temperature=1)
    """
    sampling = {"max_tokens": max_tokens, "seed": seed}
    return Responder.of(model, thinking_tokens=thinking_tokens).generate(
        chats, temperature=temperature, prefill=prefill, steer=steer, **sampling
    )
