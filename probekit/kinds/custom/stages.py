"""What a custom study's steps do: find the truth, fit the observers, and ask the models."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from probekit.errors import ProbekitError
from probekit.kinds.custom.design import CELL, Design
from probekit.kinds.custom.templates import QuestionTemplate, plain_text
from probekit.reporters.episodes import Episode
from probekit.reporters.folds import fold_episodes
from probekit.reporters.responder import Responder, mean_over_orders
from probekit.reporters.trials import Trials, in_row_order
from probekit.stats.effects import mean_effect
from probekit.study.effects import EFFECT_COLUMNS, effect_row, format_row
from probekit.study.settings import ModelSettings
from probekit.study.steps import Work, all_of

_TRUTH = "steps/truth.json"


def folds_of(design: Design, truth: np.ndarray) -> list[Episode]:
    options = design.settings.prompt.options
    if len(set(truth)) == 1:
        remedy = (
            "Reword [truth], or use more varied rows" if design.behaviour else "Add rows of another option"
        )
        raise ProbekitError(
            f"The truth is {options[truth[0]]!r} in every row, which leaves nothing to report. {remedy}."
        )
    groups = [item.group for item in design.items]
    return fold_episodes(truth, groups, n_classes=len(options), rng=design.study.rng("folds"))


def write_truth(design: Design, work: Work) -> None:
    items, options = design.items, design.settings.prompt.options
    if design.behaviour is None:
        truth = np.array([item.label for item in items])
    else:
        logprobs = _ask(design, design.study.responder(work=work), design.behaviour)
        truth = mean_over_orders(logprobs).argmax(axis=1)
        checks = pd.DataFrame(_checks(design, "behaviour", logprobs))
        # An open reply can begin in many ways, so little probability on the options is no fault here.
        work.add_result("effects", checks[EFFECT_COLUMNS])
    # Refuses a truth that cannot be judged before the self-report is paid for.
    folds_of(design, truth)
    work.write_json(_TRUTH, truth.tolist())
    columns = {key: [getattr(item, key) for item in items] for key in ("id", "text", "group")}
    work.write_table("labels.csv", pd.DataFrame(columns | {"truth": [options[k] for k in truth]}))


def write_baseline(design: Design, work: Work) -> None:
    folds, trials = _folds_and_trials(design)
    columns = [[plain_text(item.columns[name]) for item in design.items] for name in design.columns]
    observers = design.observers.build(*columns)
    names = list(observers.recipes)
    scores = work.parts(
        "Fitting observers",
        names,
        lambda i: in_row_order(folds, observers.on_folds(names[i]).answer(folds)).tolist(),
    )
    tables = [
        trials.rows(name, "observer", np.array(found), budget="full")
        for name, found in zip(names, scores, strict=True)
    ]
    work.add_result("trials", pd.concat(tables, ignore_index=True))


def write_answers(design: Design, model: ModelSettings, work: Work) -> None:
    responder, reporters = design.study.responder(model, work), design.reporters(model)
    answers = all_of(partial(_ask, design, responder, template) for *_, template in reporters)
    trials, tables, effects = _folds_and_trials(design)[1], [], []
    for (name, role, template), logprobs in zip(reporters, answers, strict=True):
        tables.append(trials.rows(name, role, mean_over_orders(logprobs)))
        effects += _checks(design, name, logprobs) if template is design.question else []
    work.add_result("trials", pd.concat(tables, ignore_index=True))
    work.add_result("effects", pd.DataFrame(effects))
    if model == design.settings.model:
        work.write_text("prompt.txt", responder.shown(design.question.questions(design.items[0])[0]))


def _ask(design: Design, responder: Responder, template: QuestionTemplate) -> np.ndarray:
    """(items, rotations, options) log-probabilities."""
    return np.array(responder.score_orders(list(map(template.questions, design.items))))


def _folds_and_trials(design: Design) -> tuple[list[Episode], Trials]:
    folds = folds_of(design, np.array(design.study.folder.read_json(_TRUTH)))
    return folds, Trials.of_folds(CELL, folds, design.items, design.settings.prompt.options)


def _checks(design: Design, name: str, logprobs: np.ndarray) -> list[dict[str, Any]]:
    """Whether the model took up the question, and whether the order of the options decided its answer."""
    groups = np.array([item.group for item in design.items])
    rows = [format_row(CELL, name, np.exp(logprobs).sum(axis=2), groups=groups)]
    if logprobs.shape[1] > 1:
        chosen = logprobs.argmax(axis=2)
        steady = mean_effect((chosen == chosen[:, :1]).all(axis=1), episodes=None, groups=groups)
        rows.append(effect_row(CELL, f"{name}: same answer in every order", steady, "share"))
    return rows
