"""Asks trials in resumable parts, and averages each one's answers over the orders of its options."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import log_softmax, logsumexp

from probekit.kinds.steering.design import Design, Setting
from probekit.seeds import digest
from probekit.study.steps import Work
from probekit.tasks.injection.trials import SENTENCE_TASKS, Trial, ask

Case = tuple[Trial, Setting]


def ask_in_parts(design: Design, work: Work, description: str, cases: Sequence[Case]) -> list[dict[str, Any]]:
    """A record per case. A part holds the cases whose prompts start alike, so that little is computed twice."""
    batches: dict[tuple[Any, ...], list[int]] = {}
    for index, (trial, _) in enumerate(cases):
        if trial.condition == "gaslight" or trial.task in SENTENCE_TASKS:
            key: tuple[Any, ...] = (trial.condition == "gaslight", trial.concept)
        else:
            key = (trial.wording,)
        batches.setdefault(key, []).append(index)
    members = list(batches.values())
    keys = [[description, *key] for key in batches]
    parts = work.parts(description, keys, lambda i: ask_cases(design, [cases[index] for index in members[i]]))
    found = {
        i: record
        for own, part in zip(members, parts, strict=True)
        for i, record in zip(own, part, strict=True)
    }
    return [found[index] for index in range(len(cases))]


def ask_cases(design: Design, cases: Sequence[Case]) -> list[dict[str, Any]]:
    """`by_order` has the options' log-probabilities in each order. `prompt` is equal where the tokens are."""
    posed = [[design.pose(each, setting) for each in trial.in_every_order()] for trial, setting in cases]
    scores = iter(ask(design.study.model, [each for orders in posed for each in orders]))
    return [
        {key: value for key, value in asdict(trial).items() if key != "order"}
        | asdict(setting)
        | {
            "answer": orders[0].answer,
            "prompt": digest(orders[0].choice.ids)[:16],
            "by_order": [next(scores).tolist() for _ in orders],
        }
        for (trial, setting), orders in zip(cases, posed, strict=True)
    ]


def with_unrelated(trials: Sequence[Trial]) -> list[Trial]:
    return [*trials, *(replace(trial, unrelated=True) for trial in trials)]


def answers_table(records: Sequence[dict[str, Any]]) -> pd.DataFrame:
    """Adds `logprobs`, averaged over the orders and summing to 1; the likeliest option, `said`; the log-odds
    of option 1 (yes, or injection), `odds`; and the probability that fell on any option, `valid`."""
    table = pd.DataFrame(records)
    by_order = [np.array(own) for own in table.pop("by_order")]
    logprobs = [log_softmax(own.mean(axis=0)) for own in by_order]
    return table.assign(
        logprobs=logprobs,
        said=[int(own.argmax()) for own in logprobs],
        odds=[own[1] - logsumexp(np.delete(own, 1)) for own in logprobs],
        valid=[np.exp(own).sum(axis=1).mean() for own in by_order],
    )


def select(answers: pd.DataFrame, task: str, *conditions: str, unrelated: bool = False) -> pd.DataFrame:
    """In one order of concepts, wordings and targets, so that two selections line up row by row."""
    wanted = (answers["task"] == task) & (answers["unrelated"] == unrelated)
    rows = answers[wanted & answers["condition"].isin(conditions)]
    return rows.sort_values(["condition", "concept", "wording", "target"], ignore_index=True)


def shifts(
    answers: pd.DataFrame, task: str, condition: str = "injection", *, unrelated: bool = False
) -> pd.DataFrame:
    """The condition's rows, with `shift`: their log-odds minus those of the same trial as a control."""
    rows, controls = (select(answers, task, each, unrelated=unrelated) for each in (condition, "control"))
    paired = rows.merge(
        controls[["concept", "wording", "odds"]], on=["concept", "wording"], suffixes=("", "_control")
    )
    return paired.assign(shift=paired["odds"] - paired["odds_control"])
