"""The audit's figures: the verdicts and, where they were run, the mirror test, crossed table, curves and twins."""

import textwrap
from itertools import cycle
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.ticker import NullLocator, ScalarFormatter

from probekit.plots.crossed import draw_crossed
from probekit.plots.panels import (
    draw_intervals,
    grid_shape,
    grid_width,
    line_with_band,
    panel_grid,
    with_numbers,
)
from probekit.plots.style import CHANCE_LINE, ROLE_COLOURS, figure_files
from probekit.plots.verdicts import draw_verdicts
from probekit.stats.results import Judgement, Mirror
from probekit.store.study import StudyFolder

_DASHES: list[Any] = ["-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1))]
_TWIN_LINES: dict[str, tuple[str, dict[str, Any]]] = {
    "shift": ("along the axis", {"color": ROLE_COLOURS["self"]}),
    "other axis": ("under another axis's labels", {"color": ROLE_COLOURS["control"], "marker": "s"}),
    "random direction": (
        "random direction",
        {"color": ROLE_COLOURS["control"], "marker": "^", "linestyle": "--"},
    ),
    "shift to one word": (
        "to one word, under both namings",
        {"color": "#777777", "marker": "x", "linestyle": ":"},
    ),
}


def draw(folder: StudyFolder, judgement: Judgement, out: Path) -> list[Path]:
    n_axes = len({cell.cell.rpartition(", ")[2] for cell in judgement.cells})
    # A column per axis and a row per layer, where the page has room for that.
    stems = [draw_verdicts(judgement, out / "verdict", columns=n_axes if 2 <= n_axes <= 4 else 3)]
    if mirrored := [(c.cell, c.mirror) for c in judgement.cells if c.mirror and c.mirror.episodes]:
        stems.append(_draw_mirror(mirrored, out / "mirror"))
    places = folder.read_table("trials.csv")[["cell", "target"]].drop_duplicates()
    if places["target"].nunique() > 1:
        stems.append(draw_crossed(judgement, places.assign(panel=_crossed_panels(places)), out / "crossed"))
    if folder.has("curves.csv"):
        stems.append(_draw_curves(folder.read_table("curves.csv"), out / "curves"))
    if folder.has("twins.csv"):
        stems.append(_draw_twins(folder.read_table("effects.csv"), out / "twins"))
    return stems


def _crossed_panels(places: pd.DataFrame) -> pd.Series:
    """Each model's first chosen layer goes in one panel, its second in the next, under the layers' numbers."""
    parts = places["cell"].str.extract(r"layer (?P<layer>\d+), (?P<axis>.*)$")
    rank = parts.groupby([places["target"], "axis"]).cumcount()
    layers = parts.groupby([rank, "axis"])["layer"].transform(
        lambda numbers: "/".join(dict.fromkeys(numbers))
    )
    return "layer " + layers + ", " + parts["axis"]


def _draw_mirror(cells: list[tuple[str, Mirror]], stem: Path) -> Path:
    numbers = pd.DataFrame({"cell": name, **vars(mirror)} for name, mirror in cells)
    names = [f"{textwrap.fill(name, 24)}\n{mirror.finding}" for name, mirror in cells]
    height = 1.0 + 0.16 * sum(name.count("\n") + 2 for name in names)
    with figure_files(stem, numbers, width=grid_width(1), height=height) as figure:
        panel = figure.subplots()
        chance = panel.axvline(0.5, label="any reader of the input", **CHANCE_LINE)
        draw_intervals(
            panel, numbers.assign(estimate=numbers["value"]), names, [ROLE_COLOURS["self"]] * len(names)
        )
        (report,) = panel.plot([], [], "o-", markersize=4, color=ROLE_COLOURS["self"], label="self-report")
        style: dict[str, Any] = {
            "markersize": 4,
            "markerfacecolor": "white",
            "color": ROLE_COLOURS["ceiling"],
        }
        (ceiling,) = panel.plot(numbers["ceiling"], numbers.index, "s", label="probe on the state", **style)
        panel.set_xlim(min(0.45, numbers[["low", "ceiling"]].min(axis=None) - 0.02), 1.02)
        panel.set_xlabel("AUROC on moved states,\n95% interval")
        panel.grid(axis="x")
        figure.legend(handles=[report, ceiling, chance], loc="outside lower center", ncols=2)
    return stem


def _draw_curves(table: pd.DataFrame, stem: Path) -> Path:
    points = with_numbers(table, "examples", "value", "low", "high", "chance")
    cells = list(dict.fromkeys(points["cell"]))
    observers = dict.fromkeys(points["reporter"][points["role"] == "observer"])
    dashes = dict(zip(reversed(observers), cycle(_DASHES)))
    shape = grid_shape(len(cells))
    with figure_files(stem, points, width=grid_width(shape[1]), height=2.1 * shape[0] + 0.5) as figure:
        panels = panel_grid(figure, cells, shape, sharey=True)
        for panel, cell in zip(panels, cells, strict=True):
            cell_points = points[points["cell"] == cell]
            panel.axhline(cell_points["chance"].iloc[0], **CHANCE_LINE)
            for (name, role), line in cell_points.groupby(["reporter", "role"], sort=False):
                style = {"linestyle": dashes.get(name, "-"), "marker": "D" if role == "self" else ""}
                line_with_band(
                    panel, line, "examples", "value", color=ROLE_COLOURS[role], label=name, **style
                )
            panel.set_xscale("log", base=2)
            panel.xaxis.set_major_formatter(ScalarFormatter())
            panel.set_xlabel("examples seen")
        figure.axes[0].set_ylim(0, 1.02)
        figure.supylabel("balanced accuracy", size="medium")
        figure.legend(
            *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=1 + 2 * shape[1]
        )
    return stem


def _draw_twins(effects: pd.DataFrame, stem: Path) -> Path:
    points = with_numbers(effects[effects["twin"] != ""], "push", "estimate", "low", "high")
    cells = list(dict.fromkeys(points["cell"]))
    shape = grid_shape(len(cells))
    numbers = points[["cell", "twin", "push", "estimate", "low", "high", "n", "unit"]]
    with figure_files(stem, numbers, width=grid_width(shape[1]), height=2.3 * shape[0] + 0.6) as figure:
        panels = panel_grid(figure, cells, shape)
        for panel, cell in zip(panels, cells, strict=True):
            cell_points = points[points["cell"] == cell]
            panel.axhline(0, **CHANCE_LINE)
            norms = cell_points[cell_points["twin"] == "push"]
            for place, (name, (label, style)) in enumerate(_TWIN_LINES.items()):
                rows = cell_points[cell_points["twin"] == name]
                if len(norms) == 1:  # Side by side, or the intervals would hide each other.
                    rows = rows.assign(push=rows["push"] * 1.1 ** (place - (len(_TWIN_LINES) - 1) / 2))
                line_with_band(panel, rows, "push", "estimate", label=label, **style)
            panel.set_xscale("log")
            panel.margins(x=0.2 if len(norms) == 1 else 0.05)
            panel.xaxis.set_minor_locator(NullLocator())
            ticks = [
                f"{push:g}\n{100 * share:.2g}%"
                for push, share in zip(norms["push"], norms["estimate"], strict=True)
            ]
            panel.set_xticks(norms["push"], ticks)
            panel.set_xlabel("push: sd, and share of the state's norm", size="small")
        figure.supylabel("shift of the report (logits)", size="medium")
        figure.legend(
            *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=min(shape[1], 2)
        )
    return stem
