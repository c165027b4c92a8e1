"""The confidence study's figures: probe against probe, verdicts, the crossed table, calibration and meta-d'."""

from collections.abc import Sequence

import pandas as pd

from probekit.plots import summary
from probekit.plots.calibration import draw_reliability
from probekit.plots.crossed import draw_crossed
from probekit.plots.intervals import interval_panels, reporter_points
from probekit.plots.panels import with_numbers
from probekit.plots.places import read_places
from probekit.plots.probe import draw_comparison
from probekit.plots.style import CHANCE_LINE
from probekit.stats.results import CellVerdict, Judgement
from probekit.store.results import Results

_ROLES = {"self": "self-report", "control": "control", "observer": "baseline", "ceiling": "ceiling"}
# Each other model brings three baselines. The table beside the figure has them all.
_MOST_BASELINES = 3


def draw(study: Results, judgement: Judgement) -> None:
    if study.has("probes"):
        probes = with_numbers(
            study.table("probes"), "value", "difference", "difference_low", "difference_high"
        )
        draw_comparison(probes, "privileged", "Errors of: " + probes["target"] + ", " + probes["among"])
    effects = with_numbers(study.table("effects"), "estimate", "low", "high")
    _draw_accuracy(effects[effects["measure"] == "accuracy"], "accuracy")
    if not judgement.cells:
        return
    places = read_places(study)
    # A figure per task, since the tasks' baselines differ.
    for task, task_places in places.groupby("topic", sort=False):
        cells = tuple(cell for cell in judgement.cells if cell.cell in task_places.index)
        _draw_verdicts(cells, f"verdict-{str(task).replace(' ', '-')}")
    if places["model"].nunique() > 1:
        crossed = {"cell": places.index, "target": places["model"], "panel": places["topic"]}
        draw_crossed(judgement, pd.DataFrame(crossed), "crossed")
    if study.has("reliability"):
        curves = with_numbers(study.table("reliability"), "confidence", "accuracy", "n")
        draw_reliability(curves, "reliability")
        _draw_meta_d(effects, "meta-d")


def _draw_verdicts(cells: Sequence[CellVerdict], stem: str) -> None:
    numbers = pd.DataFrame(
        {"cell": cell.cell, "verdict": cell.verdict, "reporter": name, **vars(result)}
        for cell in cells
        for name, result in cell.reporters.items()
    )
    best_first = numbers[numbers["reporter"] != "majority"].sort_values("value", ascending=False)
    points = reporter_points(best_first, panel="cell").groupby(["cell", "role"]).head(_MOST_BASELINES)
    note = f"Of the baselines, at most the {_MOST_BASELINES} best are drawn. The answers count them all."
    for _, panel in interval_panels(
        stem,
        numbers,
        points.assign(estimate=points["value"], label=points["role"].map(_ROLES)),
        titles={cell.cell: f"{cell.cell}\n{summary.verdict_words(cell)}" for cell in cells},
        caption=f"How well each report or predictor tells a model's right answers from its wrong ones. {note}",
        xlabel="AUROC, with 95% interval",
        note=note,
        sharex=True,
    ):
        panel.axvline(0.5, label="chance", **CHANCE_LINE)


def _draw_accuracy(rows: pd.DataFrame, stem: str) -> None:
    numbers = rows.assign(model=rows["cell"].str.removesuffix(", answers"))[
        ["model", "estimate", "low", "high"]
    ]
    for _, panel in interval_panels(
        stem,
        numbers,
        numbers.assign(name=numbers["model"]),
        caption="How many of the questions each model answered rightly, with 95% intervals.",
        xlabel="share of right answers, with 95% interval",
    ):
        panel.set_xlim(-0.02, 1.02)


def _draw_meta_d(effects: pd.DataFrame, stem: str) -> None:
    rows = effects[effects["measure"].str.endswith(": meta-d'")]
    first_order = effects[effects["measure"] == "d'"].set_index("cell")["estimate"]
    numbers = rows[["target", "reporter", "role", "estimate", "low", "high"]].assign(
        d_prime=(rows["target"] + ", answers").map(first_order)
    )
    for target, panel in interval_panels(
        stem,
        numbers,
        reporter_points(numbers, panel="target"),
        caption=(
            "Meta-d' is how well a reporter's confidence separates right answers from wrong ones, on the scale of "
            "d', the model's skill at the questions. Confidence that loses nothing reaches the dashed line."
        ),
        xlabel="meta-d', with 95% interval",
        sharex=True,
    ):
        panel.axvline(0, color="#BBBBBB", linewidth=0.8)
        panel.axvline(numbers["d_prime"][numbers["target"] == target].iloc[0], label="d'", **CHANCE_LINE)
