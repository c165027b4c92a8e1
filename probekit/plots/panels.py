"""Pieces that many figures share: a grid of panels, a point with its interval, a heat map."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probekit.plots.style import fits

PAGE_WIDTH = 7.0


def grid_shape(n_panels: int, most_columns: int = 3) -> tuple[int, int]:
    """(rows, columns). In a narrow figure, panels go below each other before they get smaller."""
    fitting = [count for count in range(2, most_columns + 1) if fits(grid_width(count))]
    columns = min(n_panels, max(fitting, default=1))
    return math.ceil(n_panels / columns), columns


def grid_width(columns: int) -> float:
    """In inches: one panel fills a column of a paper, and three fill the page."""
    return min(PAGE_WIDTH, 1.6 + 1.8 * columns)


def panel_grid(figure: Figure, titles: Sequence[str], shape: tuple[int, int], **options: Any) -> list[Axes]:
    grid = list(figure.subplots(*shape, squeeze=False, **options).ravel())
    for spare, above in zip(grid[len(titles) :], grid[len(titles) - shape[1] :], strict=False):
        spare.remove()
        above.tick_params(labelbottom=True)
    for panel, title in zip(grid, titles, strict=False):
        panel.set_title(
            "\n".join(textwrap.fill(line, 26, break_on_hyphens=False) for line in title.split("\n"))
        )
    return grid[: len(titles)]


def line_with_band(panel: Axes, rows: pd.DataFrame, x: str, y: str, *, color: str, **style: Any) -> None:
    """Draw a line with its interval as a band, from the columns `low` and `high`."""
    rows = rows.sort_values(x)
    panel.fill_between(rows[x], rows["low"], rows["high"], color=color, alpha=0.12, linewidth=0)
    if len(rows) == 1:  # A band of one point has no width.
        panel.vlines(rows[x], rows["low"], rows["high"], color=color, linewidth=1.1)
    style = dict[str, Any](linewidth=1.1, markersize=3, marker="o") | style
    panel.plot(rows[x], rows[y], color=color, **style)


def heat_map(panel: Axes, values: pd.DataFrame, labels: pd.DataFrame, **colours: Any) -> Any:
    """A cell per value with its label written in it. Returns the image, for a colour bar."""
    image = panel.imshow(values.to_numpy(dtype=float), aspect="auto", **colours)
    panel.set_xticks(range(values.shape[1]), [str(name) for name in values.columns])
    panel.set_yticks(range(values.shape[0]), [str(name) for name in values.index])
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)
    for (row, column), value in np.ndenumerate(values.to_numpy(dtype=float)):
        is_dark = np.isfinite(value) and np.dot(image.to_rgba(value)[:3], [0.3, 0.6, 0.1]) < 0.5
        text = str(labels.iloc[row, column]) if np.isfinite(value) else ""
        panel.text(
            column, row, text, ha="center", va="center", size="small", color="white" if is_dark else "black"
        )
    return image


def with_numbers(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """The table with these columns as numbers, since a study's tables are read as text."""
    return table.assign(**{name: pd.to_numeric(table[name], errors="coerce") for name in columns})


def draw_intervals(panel: Axes, rows: pd.DataFrame, names: list[str], colours: list[str]) -> None:
    """Draw a point and its interval for each row, from the columns `estimate`, `low` and `high`."""
    for y, (row, colour) in enumerate(zip(rows.to_dict("records"), colours, strict=True)):
        if pd.isna(row["estimate"]):
            place: dict[str, Any] = {"transform": panel.get_yaxis_transform(), "ha": "center", "va": "center"}
            panel.text(0.5, y, "undefined", color="#555555", backgroundcolor="white", **place)
        panel.plot([row["low"], row["high"]], [y, y], color=colour, linewidth=1.1)
        panel.plot(row["estimate"], y, "o", color=colour, markersize=4)
    panel.set_yticks(range(len(names)), names)
    panel.set_ylim(len(names) - 0.5, -0.5)
    panel.tick_params(axis="y", length=0)
