"""What can be refused before the long work starts, and what a dry run shows."""

import logging
from collections.abc import Sequence

import numpy as np

from probekit.errors import ProbekitError
from probekit.kinds.mechanism.design import Design
from probekit.kinds.mechanism.framings import FRAMINGS, equal_looks, framed
from probekit.model.architecture import count_heads
from probekit.model.inspection_requests import InspectionRequest
from probekit.model.jobs import shared_length
from probekit.study.settings import ModelSettings
from probekit.study.study import Preview

log = logging.getLogger(__name__)

_LEAST_QUESTIONS = 40


def check(design: Design) -> Preview:
    settings, tokens = design.settings, 0.0
    for model in (settings.model, *(design.checkpoints if "heads" in settings.analyses else ())):
        design.study.models.identity(model)
        count_heads(design.study.models.info(model).config, model.short_name)
    if "attention" in settings.analyses:
        tokens += _check_attention(design)
    if settings.analyses != ["attention"]:
        tokens += _check_quiz(design)
    look = next(iter(first_looks(design).values()))
    decode = design.study.prompter().decode
    return Preview(first_prompts(design), decode(look.ids[-look.last :]), int(tokens), 0)


def first_looks(design: Design) -> dict[str, InspectionRequest]:
    """The first prompt of each sort. A rating is shown for the first option."""
    settings, looks = design.settings, {}
    if settings.analyses != ["attention"]:
        (looks["task"],) = design.task_looks(settings.model, [0], last=settings.ablation.tokens)
        (looks["report"],) = design.report_looks([0], np.zeros(1))
    if "attention" in settings.analyses:
        own = equal_looks(design.study.prompter(), settings.attention, [design.dilemmas[0].texts])[0]
        looks |= {f"attention, {name}": look for name, look in zip(FRAMINGS, own, strict=True)}
    return looks


def first_prompts(design: Design) -> str:
    decode = design.study.prompter().decode
    return "\n\n".join(f"[{name}]\n{decode(look.ids)}" for name, look in first_looks(design).items())


def _check_attention(design: Design) -> float:
    model, settings = design.settings.model, design.settings.attention
    blocks, prompter = design.study.models.info(model).n_layers, design.study.prompter(model)
    if (settings.layer or 1) > blocks:
        raise ProbekitError(f"{model.short_name} has no block {settings.layer}. Choose from 1 to {blocks}.")
    groups = np.array([row.group for row in design.dilemmas])
    if settings.layer is None and len(set(groups[~design.split(np.repeat(groups, 2).tolist())[::2]])) < 2:
        raise ProbekitError("Too few dilemmas to choose a block on some and test it on others. Add more.")
    lengths = [len(look.ids) for look in framed(prompter, settings, design.dilemmas[0].texts)[0]]
    if len(set(lengths)) > 1:
        log.warning(
            "The attention prompts (%s) have %s tokens, so the shorter ones are padded with %r. Filler draws "
            "attention too: wordings of equal length are better.",
            *(", ".join(FRAMINGS), ", ".join(map(str, lengths)), settings.filler),
        )
    looks = equal_looks(prompter, settings, [row.texts for row in design.dilemmas])
    per_prompt = _own_tokens(design, model, [own[0] for own in looks], "A dilemma")
    return len(looks) * (3 * per_prompt + blocks + 1)


def _check_quiz(design: Design) -> float:
    settings, rows = design.settings, range(len(design.items))
    if len(rows) < _LEAST_QUESTIONS:
        raise ProbekitError(f"There are {len(rows)} questions. Give at least {_LEAST_QUESTIONS}.")
    if any(len(set(design.keys[side])) < 2 for side in (design.choosing, ~design.choosing)):
        raise ProbekitError("In one split, the same option is always right. Add true and false statements.")
    looks = design.task_looks(settings.model, rows)
    rated = [look for side in (-1, 1) for look in design.report_looks(rows, np.full(len(rows), side))]
    ablation, shortest = settings.ablation, min(len(look.ids) for look in (*looks, *rated))
    if ablation.tokens > shortest:
        raise ProbekitError(f"ablation.tokens is more than the shortest prompt's {shortest}. Lower it.")
    task, report = (_own_tokens(design, settings.model, own, "A question") for own in (looks, rated))
    choosing, confirming = design.choosing.sum(), (~design.choosing).sum()
    tokens = len(rows) * (task + report)
    if "heads" in settings.analyses:
        _own_tokens(
            design, settings.model, design.report_looks(rows, design.keys, about="other"), "A question"
        )
        for model in design.checkpoints:
            tokens += len(rows) * _own_tokens(design, model, design.task_looks(model, rows), "A question")
        tokens += len(rows) * task + confirming * report
    if "ablation" in settings.analyses:
        confirmed = ablation.chosen + 1 + 3 * ablation.random
        runs = ablation.screen * len(design.components()) + 2 * (
            choosing * ablation.shortlist + confirming * confirmed
        )
        tokens += len(rows) * (task + report) + runs * ablation.tokens
    return tokens


def _own_tokens(design: Design, model: ModelSettings, looks: Sequence[InspectionRequest], what: str) -> float:
    """The mean length after the start that all share. Refuses a prompt beyond the context."""
    info, longest = design.study.models.info(model), max(looks, key=lambda look: len(look.ids))
    shared = shared_length(*(look.ids for look in looks))
    info.check_length(len(longest.ids), f"{what} ({info.prompter.decode(longest.ids[shared:])[:40]!r})")
    return float(np.mean([len(look.ids) for look in looks])) - shared
