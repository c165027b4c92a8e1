"""The main figure: the self-report against its rivals and the ceiling, a panel per cell."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from probekit.plots.panels import grid_shape, grid_width, panel_grid
from probekit.plots.style import CHANCE_LINE, ROLE_COLOURS, figure_files
from probekit.stats.results import CellVerdict, Judgement
from probekit.stats.sentences import metric_name
from probekit.stats.trials import ROLES

_OFFSETS = {"matched": -0.17, "full": 0.17}
_NAME_WIDTH = 27


def draw_verdicts(judgement: Judgement, stem: Path, *, columns: int = 3) -> Path:
    numbers = _numbers(judgement.cells)
    shape = grid_shape(len(judgement.cells), columns)
    lines = [
        _lines(numbers, judgement.cells[start : start + shape[1]])
        for start in range(0, len(judgement.cells), shape[1])
    ]
    line_height = 0.29 if numbers["line"].str.len().max() > _NAME_WIDTH else 0.25
    sizes = [len(row_lines) for row_lines in lines]
    height = 0.85 * shape[0] + line_height * sum(sizes) + 0.3
    with figure_files(
        stem, numbers.drop(columns="line"), width=grid_width(shape[1]), height=height
    ) as figure:
        titles = [f"{cell.cell}\n{cell.verdict}" for cell in judgement.cells]
        panels = panel_grid(figure, titles, shape, sharex=True, sharey="row", height_ratios=sizes)
        for index, (panel, cell) in enumerate(zip(panels, judgement.cells, strict=True)):
            _draw_cell(panel, cell, numbers[numbers["cell"] == cell.cell], lines[index // shape[1]])
        panels[0].set_xlim(max(-0.02, min(numbers["low"].min(), numbers["chance"].min()) - 0.04), 1.03)
        figure.legend(
            handles=_legend(set(numbers["budget"])), loc="outside lower center", ncols=2 + shape[1] // 2
        )
    return stem


def _numbers(cells: Sequence[CellVerdict]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "cell": cell.cell,
            "verdict": cell.verdict,
            "metric": cell.metric,
            "chance": cell.chance,
            "reporter": name,
            # An observer's two budgets share a line.
            "line": name.removesuffix(f" ({result.budget})"),
            **vars(result),
        }
        for cell in cells
        for name, result in cell.reporters.items()
    )


def _lines(numbers: pd.DataFrame, cells: Sequence[CellVerdict]) -> list[str]:
    """The reporters of one row of panels, by role."""
    shown = numbers[numbers["cell"].isin([cell.cell for cell in cells])]
    by_role = shown.sort_values("role", key=lambda roles: roles.map(ROLES.index), kind="stable")
    return list(dict.fromkeys(by_role["line"]))


def _draw_cell(panel: Axes, cell: CellVerdict, rows: pd.DataFrame, lines: list[str]) -> None:
    panel.axvline(cell.chance, **CHANCE_LINE)
    shared = rows["line"].duplicated(keep=False)
    for row, shares_line in zip(rows.to_dict("records"), shared, strict=True):
        colour = ROLE_COLOURS[row["role"]]
        y = lines.index(row["line"]) + (_OFFSETS.get(row["budget"], 0) if shares_line else 0)
        if row["role"] == "self":
            panel.axvspan(row["low"], row["high"], color=colour, alpha=0.12, linewidth=0)
        panel.plot([row["low"], row["high"]], [y, y], color=colour, linewidth=1.1)
        face = "white" if row["budget"] == "matched" else colour
        marker = "o" if row["budget"] else "D"
        panel.plot(row["value"], y, marker, color=colour, markerfacecolor=face, markersize=4, zorder=3)
    panel.set_yticks(range(len(lines)), [textwrap.fill(line, _NAME_WIDTH) for line in lines])
    panel.set_ylim(len(lines) - 0.5, -0.5)
    panel.set_xlabel(f"{metric_name(cell.metric)}, 95% interval")
    panel.tick_params(axis="y", length=0)
    panel.tick_params(labelbottom=True)
    panel.grid(axis="x")


def _legend(budgets: set[str]) -> list[Line2D]:
    meanings = {"matched": ("white", "matched: same examples"), "full": ("#555555", "full: all rows")}
    points = [
        Line2D(
            [], [], color="#555555", marker="o", markersize=4, markerfacecolor=face, linestyle="", label=label
        )
        for budget, (face, label) in meanings.items()
        if budget in budgets
    ]
    return [*points, Line2D([], [], label="chance", **CHANCE_LINE)]
