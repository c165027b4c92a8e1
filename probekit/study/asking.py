"""Has a model score fixed lists of questions and texts, in parts that outlive changes to other settings."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from probekit.model.jobs import shared_length
from probekit.model.prompts import Prompter, Question
from probekit.model.scoring import logprob, score_choices
from probekit.seeds import digest
from probekit.study.settings import ModelSettings
from probekit.study.steps import Work
from probekit.study.study import Study

# By name, a list of questions or a list of texts.
Requests = Mapping[str, Sequence[Question] | Sequence[str]]

_PART = 240
_CHECKED = 20


def ask(study: Study[Any], model: ModelSettings, work: Work, requests: Requests) -> dict[str, list[Any]]:
    """By name, each question's log-probability of every option, or each text's log-probability.

    Call it once in a step, since a shard's share of the step ends here.
    """

    def compute(_: str, asked: Sequence[Any]) -> list[Any]:
        loaded = study.models.get(model)
        if isinstance(asked[0], str):
            return logprob(loaded, asked).tolist()
        choices = list(map(study.prompter(model).choice, asked))
        return [scores.tolist() for scores in score_choices(loaded, choices)]

    def key(_: str, asked: Sequence[Any]) -> str:
        shown = [one if isinstance(one, str) else asdict(one) for one in asked]
        return digest([study.settings.prompt.template_options, shown])

    return work.batched_lists(f"Asking {model.short_name}", requests, compute, size=_PART, key=key)


def check_requests(study: Study[Any], model: ModelSettings, requests: Requests) -> int:
    """Refuses what the model cannot be asked. Returns about how many tokens it will run."""
    study.models.identity(model)
    info, prompter = study.models.info(model), study.prompter(model)
    tokens = 0.0
    for name, own in requests.items():
        # Encoding everything would take minutes for a large file, so some prompts stand for the rest.
        longest: list[Any] = heapq.nlargest(_CHECKED, own, key=lambda one: len(str(one).encode()))
        worst = max(_sequences(prompter, longest), key=len)
        info.check_length(len(worst), f"The prompt ({name}) that ends {prompter.decode(worst[-60:])!r}")
        first = sorted(_sequences(prompter, own[:_PART]))
        # Sorted neighbours share the most, and a shared start is computed once.
        shared = sum(shared_length(a, b) for a, b in pairwise(first))
        tokens += (sum(map(len, first)) - shared) * max(len(own) / _PART, 1)
    return round(tokens)


def first_prompts(study: Study[Any], requests: Requests) -> str:
    """The first question of each list, as the studied model reads it."""
    prompter = study.prompter()
    return "\n\n".join(
        f"[{name}]\n{prompter.decode(prompter.choice(own[0]).ids)}"
        for name, own in requests.items()
        if isinstance(own[0], Question)
    )


def _sequences(prompter: Prompter, asked: Sequence[Question | str]) -> list[list[int]]:
    choices = [prompter.choice(one) for one in asked if isinstance(one, Question)]
    runs = [[*choice.ids, *option[:-1]] for choice in choices for option in choice.options]
    return runs or prompter.documents(list(map(str, asked)))
