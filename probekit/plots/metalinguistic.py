"""The metalinguistic study's figures: agreement against similarity, and the regression's coefficients."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from probekit.plots.panels import draw_intervals, grid_shape, grid_width, panel_grid, with_numbers
from probekit.plots.style import CHANCE_LINE, ROLE_COLOURS, figure_files
from probekit.stats.results import Judgement
from probekit.stats.similarity import KINDS, SELF
from probekit.store.study import StudyFolder

_STYLES: dict[str, dict[str, Any]] = {
    SELF: {"color": ROLE_COLOURS["self"], "marker": "D"},
    "seed variant": {"color": "#E69F00", "marker": "v"},
    "base/instruct": {"color": "#000000", "marker": "s"},
    "same family": {"color": ROLE_COLOURS["observer"], "marker": "^"},
    "other": {"color": "#999999", "marker": "o"},
}


def draw(folder: StudyFolder, judgement: Judgement, out: Path) -> list[Path]:
    effects = with_numbers(folder.read_table("effects.csv"), "estimate", "low", "high")
    stems = [_draw_rows(effects[effects["cell"].str.endswith(", each model")], out / "models")]
    if folder.has("pairs.csv"):
        points = with_numbers(folder.read_table("pairs.csv"), "similarity", "meta_direct")
        stems.insert(0, _draw_scatter(points, effects, out / "similarity"))
    if "term" in effects:
        stems.append(_draw_coefficients(effects[effects["term"].isin(KINDS)], out / "coefficients"))
    return stems


def _draw_scatter(points: pd.DataFrame, effects: pd.DataFrame, stem: Path) -> Path:
    tasks = list(dict.fromkeys(points["task"]))
    with figure_files(stem, points, width=1.0 + 2.9 * len(tasks), height=3.3) as figure:
        titles = [f"{task}\n{effects[effects['cell'] == task]['finding'].iloc[-1]}" for task in tasks]
        panels = panel_grid(figure, titles, (1, len(tasks)), sharey=True)
        for panel, task in zip(panels, tasks, strict=True):
            _draw_points(panel, points[points["task"] == task], effects[effects["cell"] == task])
        panels[0].set_ylabel("A's prompted with B's direct scores (r)")
        handles = {
            line.get_label(): line for panel in panels for line in panel.get_legend_handles_labels()[0]
        }
        figure.legend(
            handles=[handles[kind] for kind in _STYLES if kind in handles],
            loc="outside lower center",
            ncols=1 + 2 * len(tasks),
        )
    return stem


def _draw_points(panel: Axes, points: pd.DataFrame, effects: pd.DataFrame) -> None:
    panel.axhline(0, **CHANCE_LINE)
    terms = dict(zip(effects.get("term", ()), effects["estimate"], strict=False))
    for kind, pairs in points.groupby("category"):
        style = _STYLES[str(kind)]
        panel.plot(
            pairs["similarity"], pairs["meta_direct"], ls="", ms=3.5, alpha=0.8, mew=0, label=kind, **style
        )
        # Each kind's fitted line runs on to 1, where it can be set against the self pairs.
        if kind in terms:
            x = np.array([pairs["similarity"].min(), 1])
            y = terms["intercept"] + terms[kind] + terms["similarity"] * x
            panel.plot(x, y, color=style["color"], linewidth=0.9)
    if "intercept" in terms:
        mean = terms["intercept"] + terms["similarity"]
        panel.plot(1, mean, "_", color=_STYLES[SELF]["color"], markersize=14, markeredgewidth=1.5)
    panel.set_xlabel("similarity: A's with B's direct scores (r)")


def _draw_coefficients(rows: pd.DataFrame, stem: Path) -> Path:
    numbers = rows[["cell", "term", "estimate", "low", "high"]]
    with figure_files(stem, numbers, width=4.8, height=0.9 + 0.25 * len(rows)) as figure:
        panel = figure.subplots()
        panel.axvline(0, **CHANCE_LINE)
        colours = [_STYLES[term]["color"] for term in rows["term"]]
        draw_intervals(panel, rows, list(rows["cell"] + ": " + rows["term"]), colours)
        panel.set_xlabel(
            "r minus that of self pairs, with 95% interval\n(a self-advantage puts all below zero)"
        )
    return stem


def _draw_rows(rows: pd.DataFrame, stem: Path) -> Path:
    """A panel for each measure that every model has."""
    parts = rows["measure"].str.rpartition(": ")
    task = rows["cell"].str.partition(", ")[0]
    numbers = rows[["estimate", "low", "high"]].assign(model=parts[0], panel=task + "\n" + parts[2])
    titles, models = (list(dict.fromkeys(numbers[name])) for name in ("panel", "model"))
    shape = grid_shape(len(titles))
    size = {"width": grid_width(shape[1]), "height": shape[0] * (0.8 + 0.2 * len(models))}
    with figure_files(stem, numbers, **size) as figure:
        for panel, title in zip(panel_grid(figure, titles, shape, sharey=True), titles, strict=True):
            by_model = numbers[numbers["panel"] == title].set_index("model").reindex(models)
            draw_intervals(panel, by_model, models, ["#555555"] * len(models))
            if not title.endswith("options"):
                panel.axvline(0.5 if title.endswith("accuracy") else 0, **CHANCE_LINE)
        figure.supxlabel("with 95% intervals", size="medium")
    return stem
