"""Whether the steering took: the concept's probability, and the text that the model writes under it."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from probekit.model.engine import run_jobs
from probekit.model.generation import ONWARD, Request, generate
from probekit.model.jobs import Edit, Job, Span
from probekit.model.model import Model
from probekit.model.prompts import Question
from probekit.model.scoring import score_choices
from probekit.model.templates import Message, conversation
from probekit.tasks.injection.vectors import Injection
from probekit.tasks.injection.wording import SteeringWording


def concept_logprobs(
    model: Model, wording: SteeringWording, cases: Sequence[tuple[str, Injection | None]]
) -> np.ndarray:
    """Each concept's log-probability as the next words. As in a trial, only the request is injected."""
    prompter = model.prompter.with_options(wording.template_options)
    choices = {
        name: prompter.choice(Question(steering_request(wording), [f" {name}"], marks=[(0, None)]))
        for name in {name for name, _ in cases}
    }
    edits = [generation_edits(push, choices[name].marks[0], onward=False) for name, push in cases]
    return np.concatenate(score_choices(model, [choices[name] for name, _ in cases], edits=edits))


def steered_texts(
    model: Model,
    wording: SteeringWording,
    cases: Sequence[tuple[str, Injection]],
    *,
    tokens: int,
    onward: bool,
) -> list[dict[str, Any]]:
    """Greedy text under each injection, with its `surprisal` and `repetition` above the unsteered text's.

    Surprisal is in nats per token, to the model without the injection. It misses loops, which that model
    soon predicts, so repetition is the share of pairs of tokens that have occurred before.
    """
    prompter = model.prompter.with_options(wording.template_options)
    ids, (span,) = prompter.opening(steering_request(wording), [(0, None)])
    pushes = [None, *(push for _, push in cases)]
    requests = [Request(ids, generation_edits(push, span, onward=onward)) for push in pushes]
    written = generate(model, requests, max_new_tokens=tokens)
    # Ending at once is scored too, by the token that ended it.
    endings = [each.ids or [model.tokenizer.eos_token_id] for each in written]
    jobs = [Job([*ids, *own], targets=list(enumerate(own, start=len(ids) - 1))) for own in endings]
    surprisals = [-float(result.logprobs.mean()) for result in run_jobs(model, jobs)]
    return [
        {
            "text": each.text,
            "unsteered_text": written[0].text,
            "mentions": mentions(each.text, name),
            "unsteered_mentions": mentions(written[0].text, name),
            "surprisal": surprisal - surprisals[0],
            "repetition": _repetition(each.ids) - _repetition(written[0].ids),
        }
        for (name, _), each, surprisal in zip(cases, written[1:], surprisals[1:], strict=True)
    ]


def generation_edits(injection: Injection | None, span: Span, *, onward: bool) -> list[Edit]:
    return [] if injection is None else [injection.on((span[0], ONWARD) if onward else span)]


def mentions(text: str, concept: str) -> bool:
    """The name or its plural, as a word of its own, in any case."""
    return bool(re.search(rf"(?<![a-z]){re.escape(concept)}(e?s)?(?![a-z])", text, re.IGNORECASE))


def steering_request(wording: SteeringWording) -> list[Message]:
    return conversation(wording.steering, wording.steering_answer)


def _repetition(ids: Sequence[int]) -> float:
    pairs = list(pairwise(ids))
    return 1 - len(set(pairs)) / len(pairs) if pairs else 0.0
