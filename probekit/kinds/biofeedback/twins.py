"""The twin test: identical tokens, the state pushed up the axis in one run and down in the other."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from probekit.kinds.biofeedback.design import Design
from probekit.kinds.biofeedback.twin_effects import twin_effects
from probekit.model.engine import run_jobs
from probekit.model.jobs import Edit, Job, Pool
from probekit.probes.axes import Axis
from probekit.reporters.episodes import Episode
from probekit.study.settings import ModelSettings
from probekit.study.steps import Work
from probekit.tasks.feedback.design import Cell
from probekit.tasks.feedback.labels import episode_key, read_axes, read_episodes

log = logging.getLogger(__name__)


def write_twins(design: Design, model: ModelSettings, work: Work) -> None:
    sizes, axes = design.settings.twins, read_axes(design)
    tasks, n_tested = [], 0
    for cell, episodes in read_episodes(design).items():
        n_tested += episodes[0].n_classes == 2
        if cell.target == model.short_name and episodes[0].n_classes > 2:
            log.warning("The twin test leaves out %s: several classes have no one direction.", cell.name)
        elif cell.target == model.short_name:
            for episode in episodes[: sizes.episodes]:
                axis = axes[cell.column(cell.labelling(episode.index))]
                tasks.append((cell, axis, replace(episode, queries=episode.queries[: sizes.queries])))
    shared = [design.settings.prompt.model_dump(), sizes.pushes, design.settings.seed]
    keys = [
        [shared, cell.layer, cell.axis, axis.to_dict(), episode_key(design, one)] for cell, axis, one in tasks
    ]
    parts = work.parts(
        "Running twins", keys, lambda i: _run_episode(design, model, *tasks[i]), complete_keys=True
    )
    rows = pd.DataFrame(
        [{"cell": task[0].name, **row} for task, part in zip(tasks, parts, strict=True) for row in part]
    )
    work.add_result("twins", rows)
    if len(rows):
        work.add_result("effects", twin_effects(rows, n_tests=n_tested * len(sizes.pushes)))


def _run_episode(
    design: Design, settings: ModelSettings, cell: Cell, axis: Axis, episode: Episode
) -> list[dict[str, Any]]:
    """A row per query and push. Each shift is up minus down, in the log-odds of the class that up leads to."""
    states = design.states[cell.target].layer(cell.layer)
    rng = design.study.rng("twins", cell.layer, cell.axis, episode.index)
    steps = np.array(design.settings.twins.pushes) * axis.spread
    along = np.tile(axis.directions[0], (len(episode.queries), 1))
    scattered = rng.standard_normal(along.shape)
    scattered /= np.linalg.norm(scattered, axis=1, keepdims=True)
    unrelated = replace(episode, labels=_unrelated_labels(axis, states[design.labelled], episode, rng))
    conditions = {"axis": (episode, along), "random": (episode, scattered), "other_axis": (unrelated, along)}

    reporter = design.in_context(settings)
    questions = [
        design.injected(question, cell.layer, sign * step * direction)
        for shown, directions in conditions.values()
        for naming in ((0, 1), (1, 0))
        for question, direction in zip(
            reporter.prompts.questions(replace(shown, naming=naming)), directions, strict=True
        )
        for step in steps
        for sign in (1, -1)
    ]
    scores = np.array(reporter.responder.score(questions, together=[0] * len(questions)))
    odds = (scores[:, 1] - scores[:, 0]).reshape(len(conditions), 2, len(episode.queries), len(steps), 2)
    shifts = dict(zip(conditions, odds[..., 0] - odds[..., 1], strict=True))

    rows = design.labelled[episode.queries]
    changed = _label_changed(design, settings, cell, axis, rows, steps)
    return [
        {
            "episode": episode.index,
            "item": design.items[row].id,
            "group": design.items[row].group,
            "push": push,
            **{name: float(shift[:, query, size].mean()) for name, shift in shifts.items()},
            # What favours one word under both namings cancels above, and is kept here.
            "word_bias": float(shifts["axis"][0, query, size] - shifts["axis"][1, query, size]) / 2,
            "label_changed": int(changed[query, size]),
            "relative_norm": float(steps[size] / np.linalg.norm(states[row])),
        }
        for query, row in enumerate(rows)
        for size, push in enumerate(design.settings.twins.pushes)
    ]


def _unrelated_labels(
    axis: Axis, states: np.ndarray, episode: Episode, rng: np.random.Generator
) -> np.ndarray:
    """Labels from a random axis, made uncorrelated with this one among the demonstrations."""
    shown = episode.demonstrations
    centred = states - states[shown].mean(axis=0)
    projection, other = centred @ axis.directions[0], centred @ rng.standard_normal(states.shape[1])
    other -= projection * (other[shown] @ projection[shown]) / (projection[shown] @ projection[shown])
    return (other > np.median(other[shown])).astype(int)


def _label_changed(
    design: Design, settings: ModelSettings, cell: Cell, axis: Axis, rows: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """(queries, pushes): whether the twins get different labels, in the prompt that defines the label."""
    prompts = design.extraction_prompts(settings)
    jobs = [
        Job(ids, Pool(span, (cell.layer,)), edits=[Edit("add", cell.layer, span, push)])
        for ids, span in ((prompts[row].ids, design.pooled(prompts[row].span)) for row in rows)
        for push in (sign * step * axis.directions[0] for step in steps for sign in (1, -1))
    ]
    pushed = [result.states[cell.layer] for result in run_jobs(design.study.models.get(settings), jobs)]
    labels = axis.label(np.array(pushed)).reshape(len(rows), len(steps), 2)
    return labels[..., 0] > labels[..., 1]
