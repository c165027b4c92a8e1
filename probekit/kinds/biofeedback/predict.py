"""The predict stage: a language model answers the stored episodes in context."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from probekit.kinds.biofeedback.design import Design
from probekit.reporters.episodes import Episode
from probekit.reporters.in_context import EpisodePrompts, InContext
from probekit.study.settings import ModelSettings
from probekit.study.steps import Work, step_name
from probekit.study.tables import SELF_REPORT, episode_format_row, episode_trials
from probekit.tasks.feedback.design import Cell
from probekit.tasks.feedback.labels import episode_key, read_episodes

_SHUFFLED = "shuffled labels"


def write_predictions(design: Design, model: ModelSettings, work: Work) -> None:
    runs: list[tuple[Cell, str, str, list[Episode], list[Episode]]] = []
    for cell, episodes in read_episodes(design).items():
        is_own = cell.target == model.short_name
        name, role = (SELF_REPORT, "self") if is_own else (model.short_name, "observer")
        runs.append((cell, name, role, episodes, episodes))
        if is_own and design.settings.controls.shuffled:
            runs.append(
                (cell, _SHUFFLED, "control", episodes, [_shuffled(design, cell, one) for one in episodes])
            )
    shown = [[episode] for *_, episodes in runs for episode in episodes]
    answers = iter(in_context_answers(design, model, work, shown))
    tables, effects = [], []
    for cell, name, role, episodes, _ in runs:
        own = [next(answers) for _ in episodes]
        budget = "matched" if role == "observer" else ""
        shared = {"cell": cell.name, "target": cell.target, "reporter": name, "role": role, "budget": budget}
        tables.append(episode_trials(episodes, own, design.labelled_items, **shared))
        if role != "control":
            effects.append(episode_format_row(tables[-1], own))
    work.add_result("trials", pd.concat(tables, ignore_index=True))
    work.add_result("effects", pd.DataFrame(effects))
    if model == design.settings.model:
        choice = prompts_of(design, model).choices(shown[0][0])[0]
        work.write_text("prompt.txt", design.study.models.info(model).prompter.decode(choice.ids))


def in_context_answers(
    design: Design, model: ModelSettings, work: Work, batches: Sequence[Sequence[Episode]]
) -> list[np.ndarray]:
    """Per batch of episodes, its queries' (queries, classes) log-probabilities. A batch is saved as one part."""
    prompts = prompts_of(design, model)
    for batch in batches:
        # The longest query stands for the rest, so that a prompt beyond the context stops the run now.
        episode = batch[-1]
        longest = max(episode.queries, key=lambda row: len(design.labelled_items[row].text.encode()))
        prompts.choices(replace(episode, queries=np.array([longest])))

    def compute(index: int) -> list[Any]:
        reporter = InContext(
            design.study.models.get(model), design.labelled_items, design.settings.prompt.as_wording()
        )
        return np.concatenate(reporter.answer(batches[index])).tolist()

    keys = [_batch_key(design, batch) for batch in batches]
    return [
        np.array(part) for part in work.parts(f"Asking {model.short_name}", keys, compute, complete_keys=True)
    ]


def answers_file(design: Design, model: ModelSettings, work: Work, episode: Episode) -> str:
    """Where the predict step looks for an episode's answers before it asks."""
    return work.part_file(step_name("predict", model.short_name), _batch_key(design, [episode]))


def prompts_of(design: Design, model: ModelSettings) -> EpisodePrompts:
    info = design.study.models.info(model)
    return EpisodePrompts(info, design.labelled_items, design.settings.prompt.as_wording())


def _batch_key(design: Design, batch: Sequence[Episode]) -> list[Any]:
    return [design.settings.prompt.model_dump(), [episode_key(design, episode) for episode in batch]]


def _shuffled(design: Design, cell: Cell, episode: Episode) -> Episode:
    labels, shown = episode.labels.copy(), episode.demonstrations
    labels[shown] = design.study.rng("shuffled", cell.layer, cell.axis, episode.index).permutation(
        labels[shown]
    )
    return replace(episode, labels=labels)
