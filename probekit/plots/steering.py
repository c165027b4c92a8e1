"""The steering study's figures: the verdicts, the responses by condition, and the sweep."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from probekit.plots.panels import PAGE_WIDTH, grid_shape, heat_map, panel_grid, with_numbers
from probekit.plots.style import ROLE_COLOURS, figure_files, fits
from probekit.plots.verdicts import draw_verdicts
from probekit.stats.results import Judgement
from probekit.store.study import StudyFolder

_NONE, _INJECTION = "#BBBBBB", ROLE_COLOURS["self"]
_COLOURS = {
    "no": _NONE,
    "yes": _INJECTION,
    "nothing": _NONE,
    "injection": _INJECTION,
    "prompt": ROLE_COLOURS["observer"],
}
_SWEPT = {
    "report_shift": "the report's shift\nto yes (logits)",
    "unrelated_move": "an unrelated answer's\nmove (logits)",
    "gain": "gain in the concept's\nlog-probability",
    "fluent": "share of\nfluent texts",
}


def draw(folder: StudyFolder, judgement: Judgement, out: Path) -> list[Path]:
    return [
        draw_verdicts(judgement, out / "verdict"),
        _draw_responses(folder.read_table("responses.csv"), out / "responses"),
        _draw_sweep(folder.read_table("sweep.csv"), out / "sweep"),
    ]


def _draw_responses(table: pd.DataFrame, stem: Path) -> Path:
    shares = with_numbers(table, "share", "low", "high", "probability")
    designs = list(dict.fromkeys(shares["design"]))
    shape = grid_shape(len(designs), 2 if fits(PAGE_WIDTH) else 1)
    with figure_files(stem, shares, width=PAGE_WIDTH / 2 * shape[1], height=0.4 + 2.5 * shape[0]) as figure:
        panels = panel_grid(figure, designs, shape, sharey=True)
        for panel, design in zip(panels, designs, strict=True):
            _draw_design(panel, shares[shares["design"] == design])
        panels[0].set_ylabel("share of trials, with 95% interval")
        figure.supxlabel("A diamond marks the answer's mean probability.", size="small")
    return stem


def _draw_design(panel: Axes, shares: pd.DataFrame) -> None:
    conditions, words = (list(dict.fromkeys(shares[name])) for name in ("condition", "response"))
    width = 0.8 / len(words)
    for index, word in enumerate(words):
        bars = shares[shares["response"] == word]
        x = np.arange(len(conditions)) + (index - (len(words) - 1) / 2) * width
        panel.bar(x, bars["share"], width * 0.92, color=_COLOURS[word], label=f'"{word}"')
        panel.vlines(x, bars["low"], bars["high"], color="#333333", linewidth=0.8)
        panel.plot(x, bars["probability"], "D", color="#333333", markerfacecolor="white", markersize=3.5)
    panel.set_xticks(
        range(len(conditions)), [name.replace("random", "random\ndirection") for name in conditions]
    )
    panel.set_ylim(0, 1.18)
    panel.set_yticks(np.linspace(0, 1, 5))
    panel.legend(loc="upper center", ncols=len(words), columnspacing=0.8, handlelength=0.9, borderpad=0)


def _draw_sweep(table: pd.DataFrame, stem: Path) -> Path:
    sweep = with_numbers(table, "layer", "strength", *_SWEPT)
    layers, strengths = sorted(set(sweep["layer"])), sorted(set(sweep["strength"]))
    shape = (2, 2) if len(strengths) > 3 or not fits(PAGE_WIDTH) else (1, 4)
    width = min(PAGE_WIDTH, 0.6 + 0.54 * len(strengths) * shape[1])
    reach = max(sweep[["report_shift", "unrelated_move"]].abs().max().max(), 1e-3)
    with figure_files(stem, sweep, width=width, height=shape[0] * (1.0 + 0.28 * len(layers)) + 0.3) as figure:
        panels = panel_grid(figure, list(_SWEPT.values()), shape, sharey=True)
        for panel, column in zip(panels, _SWEPT, strict=True):
            values = sweep.pivot(index="layer", columns="strength", values=column).rename(
                columns="{:g}".format
            )
            # The two shifts share a scale, since the choice compares them.
            limit = {"gain": max(sweep["gain"].abs().max(), 1e-3), "fluent": 1}.get(column, reach)
            scale = (
                {"cmap": "Greens", "vmin": 0} if column == "fluent" else {"cmap": "RdBu_r", "vmin": -limit}
            )
            heat_map(panel, values, values.map("{:.2f}".format), vmax=limit, **scale)
            for row in sweep.to_dict("records"):
                x, y = strengths.index(row["strength"]), layers.index(row["layer"])
                if row["chosen"] == "True":
                    panel.add_patch(Rectangle((x - 0.47, y - 0.47), 0.94, 0.94, fill=False, linewidth=1.5))
                elif row["eligible"] != "True":
                    panel.plot(x + 0.37, y - 0.3, "x", color="#777777", markersize=3)
            panel.set_xlabel("strength")
        figure.supylabel("layer", size="medium")
        figure.supxlabel(
            "On the half of the concepts that chooses. Outlined: chosen.\nCrossed: not fluent, or not shown to steer.",
            size="small",
        )
    return stem
