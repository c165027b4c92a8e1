"""A belief study's figures: the self-report against the probe and the majority, the verdicts, and the checks."""

import textwrap
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes

from probekit.plots.panels import PAGE_WIDTH, grid_width, panel_grid, with_numbers
from probekit.plots.style import CHANCE_LINE, ROLE_COLOURS, figure_files
from probekit.plots.verdicts import draw_verdicts
from probekit.stats.results import CellVerdict, Judgement
from probekit.store.study import StudyFolder

_GREY = "#777777"
# A bar's name, its label, its outline and its fill.
_BARS = [
    ("self-report", "self-\nreport", ROLE_COLOURS["self"], ROLE_COLOURS["self"]),
    ("entities (matched)", "probe,\nmatched", ROLE_COLOURS["observer"], "white"),
    ("entities (full)", "probe,\nfull", ROLE_COLOURS["observer"], ROLE_COLOURS["observer"]),
    ("majority", "majority", _GREY, "#CCCCCC"),
]


def draw(folder: StudyFolder, judgement: Judgement, out: Path) -> list[Path]:
    effects = with_numbers(folder.read_table("effects.csv"), "estimate", "low", "high")
    return [
        _draw_accuracy(judgement, effects, out / "belief"),
        draw_verdicts(judgement, out / "verdict"),
        _draw_checks(effects, out / "checks"),
    ]


def _accuracies(cell: CellVerdict, effects: pd.DataFrame) -> pd.DataFrame:
    by_reporter = effects[effects["cell"] == cell.cell].set_index("reporter")
    rows = [
        {
            "reporter": name,
            **by_reporter.loc[name, ["estimate", "low", "high"]],
            "accuracy": cell.reporters[name].accuracy,
        }
        for name, *_ in _BARS[:-1]
    ]
    # Always answering the queries' commonest class.
    rows.append({"reporter": "majority", "estimate": 1 / cell.sizes.classes, "accuracy": cell.majority_rate})
    return pd.DataFrame(rows).assign(cell=cell.cell).rename(columns={"estimate": "balanced_accuracy"})


def _draw_accuracy(judgement: Judgement, effects: pd.DataFrame, stem: Path) -> Path:
    tables = [_accuracies(cell, effects) for cell in judgement.cells]
    _, labels, outlines, fills = zip(*_BARS, strict=True)
    width = grid_width(len(tables)) + 0.4
    with figure_files(stem, pd.concat(tables, ignore_index=True), width=width, height=2.9) as figure:
        titles = [f"{cell.cell}\n{cell.verdict}" for cell in judgement.cells]
        panels = panel_grid(figure, titles, (1, len(tables)), sharey=True)
        for panel, cell, rows in zip(panels, judgement.cells, tables, strict=True):
            panel.bar(labels, rows["balanced_accuracy"], 0.62, color=fills, edgecolor=outlines)
            panel.vlines(
                rows.index, rows["low"], rows["high"], color="black", linewidth=0.9, label="95% interval"
            )
            panel.plot(
                rows.index + 0.17,
                rows["accuracy"],
                "Dk",
                markerfacecolor="white",
                markersize=3.5,
                label="plain accuracy",
            )
            panel.axhline(1 / cell.sizes.classes, label="chance", **CHANCE_LINE)
            panel.tick_params(axis="x", length=0)
            panel.grid(axis="y")
        panels[0].set(ylim=(0, 1.02), ylabel="balanced accuracy")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return stem


def _draw_checks(effects: pd.DataFrame, stem: Path) -> Path:
    decoding = effects[effects["cell"] == "decoding"]
    bddiff = effects[effects["measure"].str.startswith("BDDiff")]
    shifts = effects[(effects["cell"] == "causal check") & effects["measure"].str.endswith(": shift")]
    parts = [
        ("Patching names an entity", "share of cells", decoding, ROLE_COLOURS["control"]),
        ("Base minus counter dominance", "BDDiff", bddiff, ROLE_COLOURS["ceiling"]),
        (
            "Injection moves the answer",
            "shift toward the\nunchosen (logits)",
            shifts,
            ROLE_COLOURS["control"],
        ),
    ]
    parts = [part for part in parts if len(part[2])]
    numbers = pd.concat([part[2] for part in parts])[["cell", "measure", "estimate", "low", "high", "n"]]
    height = 1.3 + 0.22 * len(bddiff)
    with figure_files(stem, numbers, width=PAGE_WIDTH * len(parts) / 3, height=height) as figure:
        panels = panel_grid(figure, [textwrap.fill(part[0], 20) for part in parts], (1, len(parts)))
        for panel, (_, unit, rows, colour) in zip(panels, parts, strict=True):
            _draw_estimates(panel, rows, colour)
            panel.set_xlabel(unit)
    return stem


def _draw_estimates(panel: Axes, rows: pd.DataFrame, colour: str) -> None:
    """The first row reads the state, and the others get `colour`."""
    places, colours = range(len(rows)), [ROLE_COLOURS["ceiling"], *[colour] * (len(rows) - 1)]
    names = rows["measure"].str.replace(r"^named from |^BDDiff: |: shift$", "", regex=True)
    panel.axvline(0, **CHANCE_LINE)
    panel.hlines(places, rows["low"], rows["high"], colors=colours, linewidth=1.1)
    panel.scatter(rows["estimate"], places, s=16, c=colours, zorder=3)
    panel.set_yticks(places, [textwrap.fill(name, 14) for name in names])
    panel.set_ylim(len(rows) - 0.5, -0.5)
    panel.tick_params(axis="y", length=0)
    panel.grid(axis="x")
