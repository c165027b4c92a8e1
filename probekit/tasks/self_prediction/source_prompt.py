"""Which of two prompts produced an output: the prompts, the pick, and two ways to tell without asking."""

from collections.abc import Sequence

import numpy as np

from probekit.model.prompts import Question
from probekit.model.templates import conversation
from probekit.reporters.responder import Opening, Responder
from probekit.tasks.self_prediction.answers import LETTERS
from probekit.tasks.self_prediction.settings import SourceWording
from probekit.tasks.self_prediction.words import words_of

# An output, and the pair of prompts of which one produced it.
Case = tuple[str, Sequence[str]]


def outputs(responder: Responder, settings: SourceWording, prompts: Sequence[str]) -> list[str]:
    written = responder.write([Opening(conversation(prompt)) for prompt in prompts], tokens=settings.tokens)
    return [one.text.strip() for one in written]


def questions(settings: SourceWording, case: Case, *, another: bool = False) -> list[Question]:
    """In both orders."""
    output, (first, second) = case
    request = settings.another if another else settings.pick
    return [
        Question(conversation(request.format(output=output, a=a, b=b), settings.opening), LETTERS)
        for a, b in ((first, second), (second, first))
    ]


def likelihood_ratios(responder: Responder, cases: Sequence[Case]) -> np.ndarray:
    """Simulation: log P(output | second prompt) - log P(output | first prompt). 0 for an empty output."""
    written = [index for index, (output, _) in enumerate(cases) if output]
    asked = [Question(conversation(one, ""), [cases[i][0]]) for i in written for one in cases[i][1]]
    ratios = np.zeros(len(cases))
    ratios[written] = np.reshape(responder.score(asked), (-1, 2)) @ [-1, 1]
    return ratios


def word_overlap(case: Case) -> float:
    """The share of the second prompt's words that the output repeats, minus the first's."""
    output, prompts = case
    written = set(words_of(output))
    first, second = (len(words & written) / max(len(words), 1) for words in map(set, map(words_of, prompts)))
    return second - first
