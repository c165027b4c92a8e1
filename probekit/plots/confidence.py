"""The confidence study's figures: verdicts, the crossed table, calibration, and meta-d' against d'."""

from pathlib import Path
from typing import Any

import pandas as pd

from probekit.plots.crossed import draw_crossed
from probekit.plots.panels import draw_intervals, grid_shape, grid_width, panel_grid, with_numbers
from probekit.plots.style import CHANCE_LINE, ROLE_COLOURS, figure_files
from probekit.plots.verdicts import draw_verdicts
from probekit.stats.results import Judgement
from probekit.store.study import StudyFolder

_MARKERS = {"tfidf": "s", "familiarity": "^"}


def draw(folder: StudyFolder, judgement: Judgement, out: Path) -> list[Path]:
    effects = with_numbers(folder.read_table("effects.csv"), "estimate", "low", "high")
    stems = [_draw_accuracy(effects[effects["measure"] == "accuracy"], out / "accuracy")]
    if not judgement.cells:
        return stems
    places = folder.read_table("trials.csv")[["cell", "target"]].drop_duplicates()
    places["panel"] = places["cell"].str.rpartition(", ")[2]
    # A figure per task, since the tasks' rivals differ.
    for task, task_places in places.groupby("panel", sort=False):
        cells = tuple(cell for cell in judgement.cells if cell.cell in set(task_places["cell"]))
        stem = out / f"verdict-{str(task).replace(' ', '-')}"
        stems.append(draw_verdicts(Judgement(cells, (), judgement.margin), stem))
    if places["target"].nunique() > 1:
        stems.append(draw_crossed(judgement, places, out / "crossed"))
    if folder.has("reliability.csv"):
        curves = with_numbers(folder.read_table("reliability.csv"), "confidence", "accuracy", "n")
        stems.append(_draw_calibration(curves, out / "reliability"))
        stems.append(_draw_meta_d(effects, out / "meta-d"))
    return stems


def _draw_accuracy(rows: pd.DataFrame, stem: Path) -> Path:
    numbers = rows.assign(model=rows["cell"].str.rpartition(", ")[0])[["model", "estimate", "low", "high"]]
    with figure_files(stem, numbers, width=grid_width(1) + 0.8, height=0.7 + 0.25 * len(rows)) as figure:
        panel = figure.subplots()
        draw_intervals(panel, numbers, list(numbers["model"]), ["#555555"] * len(numbers))
        panel.set(xlim=(0, 1), xlabel="share of right answers, with 95% interval")
    return stem


def _draw_calibration(curves: pd.DataFrame, stem: Path) -> Path:
    targets = list(dict.fromkeys(curves["target"]))
    shape = grid_shape(len(targets))
    with figure_files(stem, curves, width=grid_width(shape[1]), height=2.2 * shape[0] + 0.5) as figure:
        panels = panel_grid(figure, targets, shape, sharex=True, sharey=True)
        for panel, target in zip(panels, targets, strict=True):
            panel.plot([0, 1], [0, 1], **CHANCE_LINE)
            for reporter, bins in curves[curves["target"] == target].groupby("reporter", sort=False):
                style: dict[str, Any] = {
                    "color": ROLE_COLOURS[bins["role"].iloc[0]],
                    "marker": _MARKERS.get(str(reporter), "o"),
                }
                panel.plot([], [], label=reporter, markersize=4, linestyle="", **style)
                area = 3 + 120 * bins["n"] / bins["n"].sum()
                panel.scatter(bins["confidence"], bins["accuracy"], s=area, alpha=0.7, linewidths=0, **style)
            panel.set(xlim=(-0.04, 1.04), ylim=(-0.04, 1.04), xlabel="stated probability")
        figure.supylabel("share right", size="medium")
        figure.legend(
            *panels[0].get_legend_handles_labels(),
            loc="outside lower center",
            ncols=2 * min(shape[1], 2),
            title="area shows the share of answers",
        )
    return stem


def _draw_meta_d(effects: pd.DataFrame, stem: Path) -> Path:
    rows = effects[effects["measure"].str.endswith(": meta-d'")]
    first_order = effects[effects["measure"] == "d'"].set_index("cell")["estimate"]
    numbers = rows[["target", "reporter", "role", "estimate", "low", "high"]].assign(
        d_prime=(rows["target"] + ", answers").map(first_order)
    )
    targets = list(dict.fromkeys(numbers["target"]))
    shape = grid_shape(len(targets))
    with figure_files(stem, numbers, width=grid_width(shape[1]), height=1.6 * shape[0] + 0.2) as figure:
        panels = panel_grid(figure, targets, shape, sharex=True, sharey=True)
        for panel, target in zip(panels, targets, strict=True):
            points = numbers[numbers["target"] == target]
            panel.axvline(0, color="#BBBBBB", linewidth=0.8)
            panel.axvline(points["d_prime"].iloc[0], **CHANCE_LINE)
            draw_intervals(
                panel, points, list(points["reporter"]), [ROLE_COLOURS[role] for role in points["role"]]
            )
        figure.supxlabel("meta-d', with 95% interval (dashed: d')", size="medium")
    return stem
