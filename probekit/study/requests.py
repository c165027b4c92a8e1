"""Fixed lists of questions and texts, which every model of a study is asked."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from probekit.model.prompts import Question
from probekit.reporters.responder import Responder
from probekit.study.steps import all_of

# By name, a list of questions or a list of texts.
Requests = Mapping[str, Sequence[Question] | Sequence[str]]


def answer_requests(responder: Responder, requests: Requests) -> dict[str, list[Any]]:
    """By name, each question's log-probability of every option, or each text's log-probability."""

    def answer(asked: Sequence[Any]) -> list[Any]:
        scores = responder.logprob(asked) if isinstance(asked[0], str) else responder.score(asked)
        return [one.tolist() for one in scores]

    return dict(zip(requests, all_of(partial(answer, asked) for asked in requests.values()), strict=True))


def first_prompts(responder: Responder, requests: Requests) -> str:
    """The first question of each list, as the model reads it."""
    firsts = {name: asked[0] for name, asked in requests.items()}
    return "\n\n".join(
        f"[{name}]\n{responder.shown(one)}" for name, one in firsts.items() if isinstance(one, Question)
    )
