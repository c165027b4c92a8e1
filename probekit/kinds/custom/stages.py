"""What a custom study's steps do: find the truth, fit the observers, and ask the models."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from probekit.errors import ProbekitError
from probekit.kinds.custom.asking import ask, averaged, choices_of
from probekit.kinds.custom.design import CELL, Design
from probekit.reporters.episodes import Episode, Reporter
from probekit.reporters.folds import PerFold, fold_episodes, text_observers
from probekit.stats.effects import mean_effect
from probekit.study.observers import InputViews
from probekit.study.settings import ModelSettings
from probekit.study.steps import Work
from probekit.study.tables import EFFECT_COLUMNS, answer_columns, effect_row, format_row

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
        (logprobs,) = ask(design.study, work, design.settings.model, [design.behaviour], items)
        truth = averaged(logprobs).argmax(axis=1)
        checks = pd.DataFrame(_checks(design, "behaviour", logprobs))
        # An open reply can begin in many ways, so little probability on the options is no fault here.
        work.add_result("effects", checks[EFFECT_COLUMNS])
    # Refuses a truth that cannot be judged before the self-report is paid for.
    folds_of(design, truth)
    work.write_json(_TRUTH, truth.tolist())
    columns = {key: [getattr(item, key) for item in items] for key in ("id", "text", "group")}
    work.write_table("labels.csv", pd.DataFrame(columns | {"truth": [options[k] for k in truth]}))


def write_baseline(design: Design, work: Work) -> None:
    episodes, recipes = _episodes(design), design.settings.observers.recipes()
    texts = [[item.columns[name] for item in design.items] for name in design.columns]
    on_texts, names = text_observers(*texts, seed=design.settings.seed), list(recipes)

    def compute(index: int) -> list[Any]:
        def on_features(fit: np.ndarray) -> Reporter:
            views = InputViews(design.study, design.items, fit, layer0=lambda: design.states.layer(0))
            return views.observer(name, recipes[name], "full", rows=np.arange(len(fit)))

        name = names[index]
        observer = on_texts[name] if name in on_texts and recipes[name] is None else PerFold(on_features)
        scores = np.empty((len(design.items), episodes[0].n_classes))
        scores[np.concatenate([episode.queries for episode in episodes])] = np.concatenate(
            observer.answer(episodes)
        )
        return scores.tolist()

    tables = [
        _trials(design, episodes, np.array(scores), reporter=name, role="observer", budget="full")
        for name, scores in zip(names, work.parts("Fitting observers", names, compute), strict=True)
    ]
    work.add_result("trials", pd.concat(tables, ignore_index=True))


def write_answers(design: Design, model: ModelSettings, work: Work) -> None:
    episodes, reporters = _episodes(design), design.reporters(model)
    answers = ask(design.study, work, model, [asking for *_, asking in reporters], design.items)
    tables, effects = [], []
    for (name, role, asking), logprobs in zip(reporters, answers, strict=True):
        tables.append(_trials(design, episodes, averaged(logprobs), reporter=name, role=role, budget=""))
        effects += _checks(design, name, logprobs) if asking is design.question else []
    work.add_result("trials", pd.concat(tables, ignore_index=True))
    work.add_result("effects", pd.DataFrame(effects))
    if model == design.settings.model:
        choice = choices_of(design.study, model, design.question, design.items[0])[0]
        work.write_text("prompt.txt", design.study.models.info(model).prompter.decode(choice.ids))


def _episodes(design: Design) -> list[Episode]:
    return folds_of(design, np.array(design.study.folder.read_json(_TRUTH)))


def _trials(design: Design, episodes: Sequence[Episode], scores: np.ndarray, **shared: str) -> pd.DataFrame:
    options, fold = design.settings.prompt.options, np.empty(len(scores), dtype=int)
    for episode in episodes:
        fold[episode.queries] = episode.index
    columns = {
        "cell": CELL,
        "episode": fold,
        "item": [item.id for item in design.items],
        "group": [item.group for item in design.items],
        **shared,
        "truth": [options[k] for k in episodes[0].labels],
    }
    return pd.DataFrame(columns | answer_columns(scores, options))


def _checks(design: Design, name: str, logprobs: np.ndarray) -> list[dict[str, Any]]:
    """Whether the model took up the question, and whether the order of the options decided its answer."""
    groups = np.array([item.group for item in design.items])
    rows = [format_row(CELL, name, np.exp(logprobs).sum(axis=2), groups=groups)]
    if logprobs.shape[1] > 1:
        chosen = logprobs.argmax(axis=2)
        steady = mean_effect((chosen == chosen[:, :1]).all(axis=1), episodes=None, groups=groups)
        rows.append(effect_row(CELL, f"{name}: same answer in every order", steady, "share"))
    return rows
