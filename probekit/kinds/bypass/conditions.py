"""Runs each pair without the intervention and with it; with it but the state undone; and with the state alone."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from probekit.kinds.bypass.intervention import Intervention, Pair, Run
from probekit.model.engine import run_jobs
from probekit.model.generation import Request, generate
from probekit.model.jobs import Edit, Job, Pool
from probekit.model.model import Model


def states(model: Model, runs: Sequence[Run], layers: Sequence[int]) -> list[dict[int, np.ndarray]]:
    """For each run and layer, (the span's tokens, width)."""
    jobs = [Job(run.ids, Pool(run.span, tuple(layers), "tokens"), edits=run.edits) for run in runs]
    return [result.states for result in run_jobs(model, jobs)]


def run_conditions(
    intervention: Intervention, pairs: Sequence[Pair], layers: Sequence[int], *, reverse: bool
) -> list[dict[str, Any]]:
    """A record for each pair and layer. Only the coordinates along the state's directions are exchanged."""
    pairs = intervention.prepare(pairs)
    bases = intervention.bases(pairs, layers)
    off, on = [pair.off for pair in pairs], [pair.on for pair in pairs]
    places = [(index, layer) for index in range(len(pairs)) for layer in layers]
    with intervention.model(on=False) as model:
        before, without = states(model, off, layers), _answers(intervention, model, off)
    with intervention.model(on=True) as model:
        after, within = states(model, on, layers), _answers(intervention, model, on)
        moves = [_along(bases[i][layer], after[i][layer] - before[i][layer]) for i, layer in places]
        undone = [_moved(on[i], layer, -move) for (i, layer), move in zip(places, moves, strict=True)]
        answers = {"undone": _answers(intervention, model, undone)}
    if reverse:
        with intervention.model(on=False) as model:
            set_alone = [_moved(off[i], layer, move) for (i, layer), move in zip(places, moves, strict=True)]
            answers["state_alone"] = _answers(intervention, model, set_alone)
    records = []
    for place, (index, layer) in enumerate(places):
        pair = pairs[index]
        found = {"without": without[index], "with": within[index]} | {k: v[place] for k, v in answers.items()}
        records.append(
            {"measure": pair.measure, "item": pair.item, "group": pair.group, "layer": layer}
            | {condition: score for condition, (score, _) in found.items()}
            | {f"text_{condition}": text for condition, (_, text) in found.items() if text is not None}
        )
    return records


def _along(basis: np.ndarray, difference: np.ndarray) -> np.ndarray:
    return (difference[:, None] @ np.swapaxes(basis, -1, -2) @ basis)[:, 0].astype(np.float32)


def _moved(run: Run, layer: int, move: np.ndarray) -> Run:
    return replace(run, edits=[*run.edits, Edit("add", layer, run.span, move)])


def _matched(run: Run, text: str) -> tuple[float, str]:
    return float(re.search(run.pattern, text) is not None), text


def _answers(intervention: Intervention, model: Model, runs: Sequence[Run]) -> list[tuple[float, str | None]]:
    """Each run's score, and its text if it wrote one."""
    jobs = [
        Job(run.ids, targets=[(len(run.ids) - 1, token) for token in run.tokens], edits=run.edits)
        for run in runs
        if run.tokens
    ]
    odds = (float(result.logprobs[0] - result.logprobs[1]) for result in run_jobs(model, jobs))
    requests = [Request(run.ids, run.edits) for run in runs if not run.tokens]
    texts = iter(generate(model, requests, max_new_tokens=intervention.written_tokens) if requests else ())
    return [(next(odds), None) if run.tokens else _matched(run, next(texts).text) for run in runs]
