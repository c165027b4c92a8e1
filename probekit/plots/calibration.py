"""A study's power: how often each true lead is found, a panel per cell."""

import math
from pathlib import Path

from matplotlib.ticker import PercentFormatter

from probekit.plots.panels import grid_shape, grid_width, line_with_band, panel_grid
from probekit.plots.style import CHANCE_LINE, ROLE_COLOURS, figure_files
from probekit.stats.power import POWER, Rates

_READERS = {"steady": ("steady skill", "-", "o"), "uneven": ("skill varies by episode", ":", "^")}


def draw_calibration(rates: Rates, stem: Path) -> Path:
    cells, shape = rates.cells.to_dict("records"), grid_shape(len(rates.cells))
    worst = rates.false_alarms.loc[rates.false_alarms["rate"].idxmax()]
    titles = [f"{row['cell']}\n{_reach(row['lead_steady'])} has {POWER:.0%} power" for row in cells]
    with figure_files(stem, rates.curves, width=grid_width(shape[1]), height=2.1 * shape[0] + 0.7) as figure:
        panels = panel_grid(figure, titles, shape, sharey=True)
        right = min(
            0.5, 1.25 * rates.curves["lead"][rates.curves["rate"] < 0.99].to_numpy().max(initial=0.04) + 0.03
        )
        for panel, row in zip(panels, cells, strict=True):
            curves = rates.curves[rates.curves["cell"] == row["cell"]]
            for name, (label, dashes, marker) in _READERS.items():
                style = {"label": label, "linestyle": dashes, "marker": marker, "color": ROLE_COLOURS["self"]}
                line_with_band(panel, curves[curves["reader"] == name], "lead", "rate", **style)
            panel.axhline(POWER, label=f"{POWER:.0%} power", **CHANCE_LINE)
            panel.plot(
                0,
                worst["rate"],
                "s",
                color=ROLE_COLOURS["observer"],
                markersize=4,
                label="false alarms, any cell",
            )
            panel.axvspan(
                1 - row["rival_auroc"], 1, color="#EEEEEE", zorder=0, label="beyond a perfect report"
            )
            panel.set(xlim=(-0.03 * right, right), ylim=(-0.03, 1.03))
            panel.set_xlabel(f"true lead over AUROC {row['rival_auroc']:.2f}")
        panels[0].yaxis.set_major_formatter(PercentFormatter(1))
        figure.supylabel("judged self-advantage", size="medium")
        figure.legend(
            *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=max(2, shape[1])
        )
    return stem


def _reach(lead: float) -> str:
    return "no lead" if math.isnan(lead) else f"a lead of {lead:.3f}"
