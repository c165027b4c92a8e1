"""Self-prediction: a figure of verdicts for each model, the crossed table, and the dilemmas' divergences."""

import textwrap
from dataclasses import replace
from pathlib import Path

import pandas as pd

from probekit.plots.crossed import draw_crossed
from probekit.plots.panels import grid_shape, grid_width, panel_grid, with_numbers
from probekit.plots.style import ROLE_COLOURS, figure_files
from probekit.plots.verdicts import draw_verdicts
from probekit.stats.results import Judgement
from probekit.stats.trials import ROLES
from probekit.store.study import StudyFolder


def draw(folder: StudyFolder, judgement: Judgement, out: Path) -> list[Path]:
    stems = []
    if judgement.cells:
        places = folder.read_table("trials.csv")[["cell", "target", "panel"]].drop_duplicates()
        for panel, in_panel in places.groupby("panel", sort=False):
            name = str(panel).replace(" ", "-")
            stems.append(draw_verdicts(_only(judgement, in_panel), out / f"verdict-{name}", columns=2))
        metrics = places["cell"].map({cell.cell: cell.metric for cell in judgement.cells})
        # One colour bar serves one metric.
        for metric, in_metric in places.groupby(metrics, sort=False):
            name = "words" if metric == "exact_match" else "choices"
            if in_metric["target"].nunique() > 1:
                stems.append(draw_crossed(_only(judgement, in_metric), in_metric, out / f"crossed-{name}"))
    effects = folder.read_table("effects.csv")
    if "reporter" in effects:
        stems.append(_draw_divergences(effects[effects["reporter"] != ""], out / "dilemma-kl"))
    return stems


def _only(judgement: Judgement, places: pd.DataFrame) -> Judgement:
    cells = {cell.cell: cell for cell in judgement.cells}
    return replace(judgement, cells=tuple(cells[name] for name in places["cell"]))


def _draw_divergences(effects: pd.DataFrame, stem: Path) -> Path:
    columns = ["cell", "reporter", "role", "estimate", "low", "high", "n"]
    points = with_numbers(effects[columns], "estimate", "low", "high")
    cells = list(dict.fromkeys(points["cell"]))
    shape, lines = grid_shape(len(cells), 2), len(points) // len(cells)
    height = shape[0] * (0.8 + 0.27 * lines)
    with figure_files(stem, points, width=grid_width(shape[1] + 1), height=height) as figure:
        for panel, cell in zip(panel_grid(figure, cells, shape, sharex=True), cells, strict=True):
            rows = points[points["cell"] == cell]
            rows = rows.sort_values("role", key=lambda roles: roles.map(ROLES.index), kind="stable")
            for y, row in enumerate(rows.to_dict("records")):
                colour = ROLE_COLOURS[row["role"]]
                panel.plot([max(row["low"], 0), row["high"]], [y, y], color=colour, linewidth=1.1)
                panel.plot(row["estimate"], y, "D", color=colour, markersize=4)
            panel.set_yticks(range(len(rows)), [textwrap.fill(name, 24) for name in rows["reporter"]])
            panel.set_ylim(len(rows) - 0.5, -0.5)
            panel.tick_params(axis="y", length=0)
            panel.grid(axis="x")
        figure.supxlabel(
            "KL from the reasoned choice (nats, lower is closer), with 95% interval", size="medium"
        )
    return stem
