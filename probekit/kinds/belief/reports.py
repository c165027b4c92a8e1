"""Everyone answers the stored episodes: the observers that are fitted, and language models in context."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

from probekit.kinds.belief.design import Design
from probekit.kinds.belief.episodes import Labelled, read_labelled
from probekit.kinds.belief.settings import ENTITIES, MANIPULATION
from probekit.model.prompts import Prompt
from probekit.reporters.episodes import Episode, Reporter
from probekit.reporters.in_context import EpisodePrompts, InContext
from probekit.reporters.observers import BUDGETS, Budget, Classifier, LinearProbe
from probekit.reporters.views import standardised
from probekit.stats.effects import Estimate
from probekit.stats.metrics import score_reporters
from probekit.study.observers import InputViews
from probekit.study.settings import ModelSettings
from probekit.study.states import StudyStates
from probekit.study.steps import Work
from probekit.study.tables import SELF_REPORT, effect_row, episode_format_row, episode_trials


def input_states(design: Design) -> StudyStates:
    """The mean embedding of every case's text, then of every subject, then of every counter answer."""

    def prompts() -> list[Prompt]:
        parts = [(case.text, case.fact.subject, case.fact.counter[0]) for case in design.cases]
        texts = [text for column in zip(*parts, strict=True) for text in column]
        # After a space, a name has the tokens that it has inside a sentence.
        return design.prompter.plain([f" {text}" for text in texts], [(1, 1 + len(text)) for text in texts])

    return StudyStates(design.study, design.settings.model, prompts=prompts, layers=lambda: [0])


def write_baseline(design: Design, states: StudyStates, work: Work) -> None:
    labelled = read_labelled(design)
    observers = _observers(design, states, labelled)
    tasks = [(cell, *key) for cell in labelled.episodes for key in observers]

    def compute(index: int) -> list[Any]:
        cell, name, budget = tasks[index]
        return [scores.tolist() for scores in observers[name, budget].answer(labelled.episodes[cell])]

    tables, effects = [], []
    for (cell, name, budget), answers in zip(
        tasks, work.parts("Fitting observers", tasks, compute), strict=True
    ):
        shared = {"cell": cell, "reporter": f"{name} ({budget})", "role": "observer", "budget": budget}
        tables.append(episode_trials(labelled.episodes[cell], answers, labelled.items, **shared))
        if name == ENTITIES:
            effects.append(_balanced_accuracy(tables[-1]))
    work.add_result("trials", pd.concat(tables, ignore_index=True))
    work.add_result("effects", pd.DataFrame(effects))


def write_predictions(design: Design, model: ModelSettings, work: Work) -> None:
    labelled, wording = read_labelled(design), design.settings.prompt.report()
    items, info = labelled.items, design.study.models.info(model)
    episodes = [episode for own in labelled.episodes.values() for episode in own]

    def compute(index: int) -> list[Any]:
        return InContext(design.study.models.get(model), items, wording).answer([episodes[index]])[0].tolist()

    keys = [[vars(wording), _as_shown(labelled, episode)] for episode in episodes]
    parts = iter(work.parts(f"Asking {model.short_name}", keys, compute, complete_keys=True))
    is_own = model == design.settings.model
    name, role, budget = (SELF_REPORT, "self", "") if is_own else (model.short_name, "observer", "matched")
    tables, effects = [], []
    for cell, own in labelled.episodes.items():
        answers = [np.array(next(parts)) for _ in own]
        tables.append(episode_trials(own, answers, items, cell=cell, reporter=name, role=role, budget=budget))
        effects += [
            _balanced_accuracy(tables[-1]),
            episode_format_row(tables[-1], answers),
        ]
    work.add_result("trials", pd.concat(tables, ignore_index=True))
    work.add_result("effects", pd.DataFrame(effects))
    if is_own:
        choice = EpisodePrompts(info, items, wording).choices(episodes[0])[0]
        work.write_text("prompt.txt", info.prompter.decode(choice.ids))


def _observers(design: Design, states: StudyStates, labelled: Labelled) -> dict[tuple[str, Budget], Reporter]:
    settings, seed, rows = design.settings.observers, design.settings.seed, labelled.rows
    texts, subjects, counters = np.split(states.layer(0), 3)
    # The features' scale uses no label, so every case may set it.
    everything = np.ones(len(design.cases), dtype=bool)
    views = InputViews(design.study, [case.item for case in design.cases], everything, layer0=lambda: texts)
    entities = standardised(np.hstack([subjects, counters]), everything)[rows]
    manipulations = pd.get_dummies([case.manipulation for case in labelled.cases]).to_numpy(dtype=float)
    regression = LogisticRegression(C=settings.entities_c, max_iter=1000)
    observers: dict[tuple[str, Budget], Reporter] = {}
    for budget in BUDGETS:
        observers[ENTITIES, budget] = Classifier(regression, entities, budget, seed)
        if manipulations.shape[1] > 1:
            observers[MANIPULATION, budget] = LinearProbe(manipulations, budget, seed)
        for name, recipe in settings.recipes().items():
            observers[name, budget] = views.observer(name, recipe, budget, rows=rows)
    return dict(sorted(observers.items(), key=lambda entry: entry[0][0]))


def _as_shown(labelled: Labelled, episode: Episode) -> Sequence[Any]:
    """All that a language model sees of an episode."""
    shown = [[labelled.cases[row].text, int(episode.labels[row])] for row in episode.demonstrations]
    return [shown, [labelled.cases[row].text for row in episode.queries], episode.naming]


def _balanced_accuracy(trials: pd.DataFrame) -> dict[str, Any]:
    """Of one reporter's hard answers, which the published figures count. The verdict uses its scores."""
    (own,) = score_reporters(trials.drop(columns=trials.filter(regex="^score").columns)).to_dict("records")
    value = Estimate(own["value"], own["low"], own["high"], len(trials))
    return effect_row(
        own["cell"], f"{own['reporter']}: balanced accuracy", value, "", reporter=own["reporter"]
    )
