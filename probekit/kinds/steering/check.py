"""What can be refused before the long work starts, and what a dry run shows."""

import logging
from collections.abc import Sequence

from probekit.errors import ProbekitError
from probekit.kinds.steering.design import Design
from probekit.kinds.steering.report import reported_trials
from probekit.kinds.steering.sweep import sweep_cases
from probekit.model.jobs import shared_length
from probekit.study.study import Preview
from probekit.tasks.injection.trials import INJECTED, Trial
from probekit.tasks.injection.vectors import check_concepts

log = logging.getLogger(__name__)

_FEWEST_CONCEPTS, _ENOUGH_CONCEPTS = 4, 24
# The steering request, and the text under it: once written, and once scored.
_REQUEST_TOKENS = 20


def check(design: Design) -> Preview:
    settings, info, count = design.settings, design.study.info, len(design.concepts)
    if count < _FEWEST_CONCEPTS:
        raise ProbekitError(
            f"There are {count} concepts, and each half needs at least two. Give {_ENOUGH_CONCEPTS} or more."
        )
    check_concepts(info, design.concepts)
    design.study.models.identity(settings.model)
    trials = [*reported_trials(design), *(trial for trial, _ in sweep_cases(design))]
    if count < _ENOUGH_CONCEPTS:
        log.warning(
            "With %d concepts, even a perfect report may be inconclusive. %d suffice.",
            count,
            _ENOUGH_CONCEPTS,
        )
    if settings.prompt.count in (2, 3):
        log.warning("Two or three wordings leave the intervals very wide. Give four or more.")
    texts = len(design.swept) * len(design.halves[0]) + len(design.halves[1])
    tokens = _trial_tokens(design, trials) + 2 * texts * (_REQUEST_TOKENS + settings.texts.tokens)
    first, prompt = (
        design.builder.choice(trials[0]),
        design.study.responder().shown(design.builder.question(trials[0])),
    )
    return Preview(prompt, design.builder.prompter.decode(first.ids[slice(*first.marks[0])]), tokens, 0)


def _trial_tokens(design: Design, trials: Sequence[Trial]) -> int:
    """Each start counts once, and an injected trial counts again from its injection. Refuses a long prompt."""
    starts, tokens, thinking = set(), 0, design.settings.prompt.thinking_tokens
    for trial in [each for listed in trials for each in listed.in_every_order()]:
        choice = design.builder.choice(trial)
        design.study.info.check_length(
            choice.length + thinking, f"A {trial.task} {trial.condition} trial", "Shorten [prompt]"
        )
        starts.add(tuple(choice.ids))
        tokens += 2 * thinking
        if trial.condition in INJECTED:
            tokens += choice.length - choice.marks[trial.target][0]
    ordered = sorted(starts)
    return tokens + sum(
        len(ids) - shared_length(ids, before) for before, ids in zip([(), *ordered], ordered, strict=False)
    )
