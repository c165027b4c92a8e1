"""Causal bypassing: the share of each report that passes through the state, and the choice of layers."""

import textwrap
from pathlib import Path

import pandas as pd

from probekit.plots.panels import grid_shape, grid_width, line_with_band, panel_grid, with_numbers
from probekit.plots.style import CHANCE_LINE, ROLE_COLOURS, figure_files
from probekit.stats.results import Judgement
from probekit.store.study import StudyFolder

_NUMBERS = ("estimate", "low", "high")
# Each measure's offset from its line, its marker's face, and its name in the legend.
_SHARES = {
    "share through the state": (-0.14, ROLE_COLOURS["self"], "lost when the state is undone"),
    "share that the state alone gives": (0.14, "white", "given by the state alone"),
}


def draw(folder: StudyFolder, judgement: Judgement, out: Path) -> list[Path]:
    effects = with_numbers(folder.read_table("effects.csv"), *_NUMBERS)
    shares = effects[effects["measure"].isin(list(_SHARES))][["cell", "measure", *_NUMBERS, "n"]]
    sweep = with_numbers(folder.read_table("sweep.csv"), "layer", "tolerance", *_NUMBERS)
    return [_draw_shares(shares, out / "shares"), _draw_sweep(sweep, out / "sweep")]


def _draw_shares(shares: pd.DataFrame, stem: Path) -> Path:
    cells, colour = list(dict.fromkeys(shares["cell"])), ROLE_COLOURS["self"]
    with figure_files(stem, shares, width=5.2, height=1.0 + 0.36 * len(cells)) as figure:
        panel = figure.subplots()
        for x in (0, 1):
            panel.axvline(x, **CHANCE_LINE)
        for measure, (offset, face, label) in _SHARES.items():
            points = shares[shares["measure"] == measure]
            y = [cells.index(cell) + offset for cell in points["cell"]]
            panel.hlines(y, points["low"], points["high"], color=colour, linewidth=1.1)
            panel.plot(
                points["estimate"], y, "o", color=colour, markerfacecolor=face, markersize=4, label=label
            )
        for cell in shares["cell"][shares["estimate"].isna()]:
            panel.text(0.5, cells.index(cell), "does not apply", color="#555555", ha="center", va="center")
        panel.set_yticks(range(len(cells)), [textwrap.fill(cell, 38) for cell in cells])
        panel.set_ylim(len(cells) - 0.5, -0.5)
        panel.tick_params(axis="y", length=0)
        panel.set_xlabel("share of the effect on the report, with 95% interval")
        figure.legend(loc="outside lower center", ncols=2)
    return stem


def _draw_sweep(sweep: pd.DataFrame, stem: Path) -> Path:
    names = list(dict.fromkeys(sweep["intervention"]))
    shape, colour = grid_shape(len(names), 2), ROLE_COLOURS["ceiling"]
    with figure_files(stem, sweep, width=grid_width(shape[1]), height=0.5 + 1.6 * shape[0]) as figure:
        for panel, name in zip(panel_grid(figure, names, shape, sharex=True), names, strict=True):
            points = sweep[sweep["intervention"] == name]
            tolerance, chosen = points["tolerance"].iloc[0], points[points["chosen"].astype(str) == "True"]
            panel.axhspan(1 - tolerance, 1 + tolerance, color="#EEEEEE", zorder=0)
            panel.axhline(0, **CHANCE_LINE)
            line_with_band(panel, points, "layer", "estimate", color=colour)
            panel.plot(
                chosen["layer"], chosen["estimate"], "o", color="black", fillstyle="none", markersize=8
            )
            if points["estimate"].isna().all():
                panel.text(0.5, 0.25, "no effect to remove", transform=panel.transAxes, ha="center")
        figure.supxlabel(
            "layer where the state is undone\n(circled: chosen; grey: counts as removed)", size="small"
        )
        figure.supylabel("share of the behaviour removed", size="medium")
    return stem
