"""The control task's figures: d and precision by the number of demonstrations, and the matrix of axes."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import NullLocator

from probekit.plots.panels import PAGE_WIDTH, grid_shape, grid_width, heat_map, panel_grid, with_numbers
from probekit.plots.style import CHANCE_LINE, ROLE_COLOURS, figure_files
from probekit.stats.results import Judgement
from probekit.store.study import StudyFolder

_LINES: dict[str, dict[str, Any]] = {
    "d": {"label": "the state", "color": ROLE_COLOURS["self"], "marker": "D"},
    "d of the input-only guess": {
        "label": "input-only guess",
        "color": ROLE_COLOURS["observer"],
        "marker": "o",
    },
    "d with the words fixed": {
        "label": "with the words fixed",
        "color": ROLE_COLOURS["ceiling"],
        "marker": "s",
    },
    "d of the asked word alone": {
        "label": "the asked word alone",
        "color": ROLE_COLOURS["control"],
        "marker": "^",
    },
}
_PRECISION = {"precision": {"color": ROLE_COLOURS["self"], "marker": "D"}}
_PANEL = ["layer", "mode"]


def draw(folder: StudyFolder, judgement: Judgement, out: Path) -> list[Path]:
    effects = with_numbers(folder.read_table("effects.csv"), "shots", "estimate", "low", "high")
    points = effects[["cell", "mode", "shots", "quantity", "estimate", "low", "high", "n"]]
    matrix = with_numbers(folder.read_table("matrix.csv"), "shots", "d", "low", "high")
    return [
        _draw_by_size(points, _LINES, out / "control", label="Cohen's d", reference=0),
        _draw_by_size(
            points, _PRECISION, out / "precision", label="precision (arrow: no upper limit)", reference=1
        ),
        _draw_matrix(matrix[matrix["shots"] == matrix["shots"].max()], out / "matrix"),
    ]


def _draw_by_size(
    points: pd.DataFrame, lines: dict[str, dict[str, Any]], stem: Path, *, label: str, reference: float
) -> Path:
    points = points[points["quantity"].isin(lines)]
    cells, modes = (list(dict.fromkeys(points[name])) for name in ("cell", "mode"))
    columns = grid_shape(len(cells), 4 if len(cells) > 6 or len(cells) == 4 else 3)[1]
    places = [(cell, mode) for mode in modes for cell in cells]
    shape, sizes = grid_shape(len(places), max(columns, 2)), sorted(set(points["shots"].astype(int)))
    with figure_files(stem, points, width=grid_width(shape[1]), height=1.9 * shape[0] + 0.7) as figure:
        panels = panel_grid(figure, [f"{cell}: {mode}" for cell, mode in places], shape)
        for panel, (cell, mode) in zip(panels, places, strict=True):
            panel_points = points[(points["cell"] == cell) & (points["mode"] == mode)]
            panel.axhline(reference, **CHANCE_LINE)
            for index, (name, style) in enumerate(lines.items()):
                # Side by side, so that no interval hides another.
                nudge = 1.07 ** (index - (len(lines) - 1) / 2)
                _draw_line(
                    panel,
                    panel_points[panel_points["quantity"] == name],
                    nudge,
                    style,
                    open_ended=name == "precision",
                )
            panel.set_xscale("log")
            panel.set_xlim(sizes[0] / 1.4, sizes[-1] * 1.4)
            panel.set_xticks(sizes, map(str, sizes))
            panel.xaxis.set_minor_locator(NullLocator())
            panel.set_xlabel("demonstrations")
        figure.supylabel(label, size="medium")
        entries = {n: h for panel in panels for h, n in zip(*panel.get_legend_handles_labels(), strict=True)}
        if entries:
            figure.legend(
                entries.values(), entries, loc="outside lower center", ncols=2 * (shape[1] - 1) or 1
            )
    return stem


def _draw_line(
    panel: Axes, rows: pd.DataFrame, nudge: float, style: dict[str, Any], *, open_ended: bool
) -> None:
    if rows.empty:
        return
    x, is_open = rows["shots"] * nudge, rows["high"].isna() & rows["low"].notna() & open_ended
    top = 1.3 * np.nanmax([1.0, *rows["estimate"], *rows["high"]])
    panel.vlines(x, rows["low"], rows["high"].mask(is_open, top), color=style["color"], linewidth=0.9)
    panel.plot(x[is_open], np.full(is_open.sum(), top), "^", color=style["color"], markersize=3)
    panel.plot(x, rows["estimate"], linewidth=1.1, markersize=3, **style)


def _draw_matrix(table: pd.DataFrame, stem: Path) -> Path:
    axes, places = list(dict.fromkeys(table["target"])), table[_PANEL].drop_duplicates().to_numpy().tolist()
    shape = grid_shape(len(places), 2 if len(axes) <= 5 else 1)
    is_clear = (table["low"] > 0) | (table["high"] < 0)
    written = table["d"].map(lambda d: f"{d:+.{2 if abs(d) >= 0.1 else 3}f}")
    labelled = table.assign(label=written + np.where(is_clear, "*", ""))
    titles = [f"layer {layer}: {mode}, {table['shots'].iloc[0]} shown" for layer, mode in places]
    width = min(PAGE_WIDTH, 0.5 + shape[1] * (1.7 + 0.5 * len(axes)))
    with figure_files(stem, table, width=width, height=0.5 + shape[0] * (0.9 + 0.4 * len(axes))) as figure:
        for panel, place in zip(panel_grid(figure, titles, shape), places, strict=True):
            entries = labelled[(labelled[_PANEL] == place).all(axis=1)]
            values, labels = (
                entries.pivot(index="target", columns="affected", values=name).reindex(
                    index=axes, columns=axes
                )
                for name in ("d", "label")
            )
            # Noise around zero must not get the strongest colours.
            limit = np.nanmax([0.5, *entries["d"].abs()])
            image = heat_map(panel, values, labels, cmap="RdBu_r", vmin=-limit, vmax=limit)
            for index in range(len(axes)):
                panel.add_patch(
                    Rectangle((index - 0.48, index - 0.48), 0.96, 0.96, fill=False, linewidth=0.8)
                )
            figure.colorbar(image, ax=panel, label="Cohen's d")
        figure.supxlabel("affected axis (* its uncorrected interval leaves out 0)", size="medium")
        figure.supylabel("target axis", size="medium")
    return stem
