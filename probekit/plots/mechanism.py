"""Mechanism: attention by block, the heads' ranking and its course over checkpoints, and the ablations."""

from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from probekit.plots.panels import PAGE_WIDTH, line_with_band, panel_grid, with_numbers
from probekit.plots.style import CHANCE_LINE, ROLE_COLOURS, figure_files
from probekit.plots.verdicts import draw_verdicts
from probekit.stats.results import Judgement
from probekit.store.study import StudyFolder

_GREY = "#777777"
_OVER_CHECKPOINTS = {
    "best head": ("each one's first-ranked head", ROLE_COLOURS["ceiling"]),
    "answer probability": ("answer probability", _GREY),
    "text": ("best text observer", ROLE_COLOURS["observer"]),
}
_LESIONS: dict[str, dict[str, Any]] = {
    "shortlisted": {"color": _GREY, "marker": "x", "linewidths": 0.7},
    "random": {"color": _GREY, "marker": ".", "linewidths": 0},
    "chosen": {"edgecolors": ROLE_COLOURS["self"], "color": "white", "marker": "D", "zorder": 3},
    "confirmed": {"color": ROLE_COLOURS["self"], "marker": "D", "zorder": 3},
}


def draw(folder: StudyFolder, judgement: Judgement, out: Path) -> list[Path]:
    stems = []
    if judgement.cells:
        stems.append(draw_verdicts(judgement, out / "verdict"))
    if folder.has("attention.csv"):
        stems.append(_draw_attention(folder.read_table("attention.csv"), out / "attention"))
        stems.append(_draw_entropy(folder.read_table("entropy.csv"), out / "entropy"))
    if folder.has("heads.csv"):
        stems.append(
            _draw_heads(folder.read_table("heads.csv"), folder.read_table("effects.csv"), out / "heads")
        )
    if folder.has("ablation.csv"):
        stems.append(_draw_ablation(folder.read_table("ablation.csv"), judgement.margin, out / "ablation"))
    return stems


def _draw_attention(table: pd.DataFrame, stem: Path) -> Path:
    points = with_numbers(table, "layer", "chosen", "estimate", "low", "high")
    titles = ["Attention entropy", "Logit lens", "Attention patching"]
    with figure_files(stem, points, width=PAGE_WIDTH, height=2.6) as figure:
        entropy, lens, share = panels = panel_grid(figure, titles, (1, 3), sharex=True)
        for panel, curve, role, label, quantity in (
            (entropy, "another", "control", "about another model", ""),
            (entropy, "predict", "self", "self-prediction", "minus the direct run's (nats)"),
            (lens, "lens", "self", None, "gap to the direct run (logits)"),
            (share, "share", "self", None, "share of the shift explained"),
        ):
            line = points[points["curve"] == curve]
            line_with_band(
                panel, line, "layer", "estimate", color=ROLE_COLOURS[role], label=label, markersize=2
            )
            panel.set_ylabel(quantity)
            if line["estimate"].isna().all():
                panel.text(0.5, 0.7, "undefined: no shift", ha="center", transform=panel.transAxes)
        for panel in panels:
            panel.axhline(0, **CHANCE_LINE)
            block = points["layer"][points["chosen"] == 1].iloc[0]
            panel.axvline(block, color=_GREY, linewidth=0.6, label="the block that is tested")
            panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            panel.set_xlabel("block")
        figure.legend(*entropy.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return stem


def _draw_entropy(table: pd.DataFrame, stem: Path) -> Path:
    points = with_numbers(table, *table.columns)
    points["difference"] = points["predict"] - points["direct"]
    with figure_files(stem, points, width=5.2, height=2.4) as figure:
        (panel,) = panel_grid(figure, ["Attention entropy, by head"], (1, 1))
        _by_head(figure, panel, points, "difference", centre=0, label="prediction minus direct (nats)")
    return stem


def _draw_heads(table: pd.DataFrame, effects: pd.DataFrame, stem: Path) -> Path:
    heads = with_numbers(table, "layer", "head", "choosing", "held_out", "rank")
    models = list(dict.fromkeys(heads["model"]))
    last = heads[heads["model"] == models[-1]]
    best = last[last["rank"] == 1].iloc[0]
    curves = with_numbers(effects[effects["curve"] != ""], "estimate", "low", "high")
    same = heads[(heads["layer"] == best["layer"]) & (heads["head"] == best["head"])]
    titles = [f"{models[-1]}\n(the first-ranked head is ringed)", "Predicting a right answer"]
    with figure_files(
        stem,
        pd.concat([heads, curves[["model", "curve", "estimate", "low", "high"]]]),
        width=PAGE_WIDTH,
        height=3.2,
    ) as figure:
        grid, course = panel_grid(figure, titles, (1, 2), width_ratios=[3, 2])
        _by_head(figure, grid, last, "held_out", centre=0.5, label="held-out AUROC")
        grid.scatter(best["layer"], best["head"], s=60, facecolors="none", edgecolors="black")
        for offset, (curve, (label, colour)) in enumerate(_OVER_CHECKPOINTS.items(), start=-1):
            line = curves[curves["curve"] == curve]
            x = line["model"].map(models.index) + 0.06 * offset
            course.vlines(x, line["low"], line["high"], color=colour, linewidth=0.8)
            course.plot(x, line["estimate"], "o-", color=colour, markersize=3, linewidth=1.1, label=label)
        # A head is the same one only in checkpoints of one shape.
        if len(models) > 1 and heads.groupby("model")[["layer", "head"]].max().nunique().max() == 1:
            label, x = f"head {best['layer']}.{best['head']} throughout", same["model"].map(models.index)
            course.plot(x, same["held_out"], ":", color=ROLE_COLOURS["ceiling"], label=label)
        course.axhline(0.5, **CHANCE_LINE)
        course.set_xticks(range(len(models)), models, rotation=20, ha="right", rotation_mode="anchor")
        course.set(xlim=(-0.4, len(models) - 0.6), ylabel="held-out AUROC, with 95% interval")
        figure.legend(*course.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return stem


def _by_head(
    figure: Figure, panel: Axes, rows: pd.DataFrame, value: str, *, centre: float, label: str
) -> None:
    grid = rows.pivot(index="head", columns="layer", values=value)
    reach = max(float((rows[value] - centre).abs().max()), 1e-3)
    extent = (0.5, grid.shape[1] + 0.5, grid.shape[0] - 0.5, -0.5)
    image = panel.imshow(
        grid, aspect="auto", cmap="PuOr_r", vmin=centre - reach, vmax=centre + reach, extent=extent
    )
    figure.colorbar(image, ax=panel, label=label)
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True))
    panel.set(xlabel="block", ylabel="head")


def _draw_ablation(table: pd.DataFrame, margin: float, stem: Path) -> Path:
    points = with_numbers(table, *(name for name in table if name.startswith(("report", "task"))))
    splits = list(dict.fromkeys(points["split"]))
    with figure_files(stem, points, width=1 + 3 * len(splits), height=3.3) as figure:
        panels = panel_grid(
            figure, [f"The {split} split" for split in splits], (1, len(splits)), sharex=True, sharey=True
        )
        handles: dict[Any, Any] = {}
        for panel, split in zip(panels, splits, strict=True):
            in_split = points[points["split"] == split]
            panel.axhline(0, color=_GREY, linewidth=0.4)
            handles["margin"] = panel.axvline(margin, **CHANCE_LINE)
            for sort, rows in in_split.groupby("sort"):
                handles[sort] = panel.scatter(rows["task"], rows["report"], s=18, **_LESIONS[str(sort)])
            _label_lesions(
                panel,
                in_split[in_split["sort"].isin(["chosen", "confirmed"])],
                with_intervals=split == "confirming",
            )
            panel.set_xlabel("loss in the task (AUROC)")
        panels[0].set_ylabel("loss in the report (AUROC)")
        figure.legend(handles.values(), handles, loc="outside lower center", ncols=len(handles))
    return stem


def _label_lesions(panel: Axes, rows: pd.DataFrame, *, with_intervals: bool) -> None:
    """Write the lesions' names in a column, since their points often lie close together."""
    colour = ROLE_COLOURS["self"]
    if with_intervals:
        panel.hlines(rows["report"], rows["task_low"], rows["task_high"], color=colour, linewidth=0.7)
        panel.vlines(rows["task"], rows["report_low"], rows["report_high"], color=colour, linewidth=0.7)
    for place, row in enumerate(rows.sort_values("report", ascending=False).to_dict("records")):
        panel.annotate(
            "all together" if "+" in row["lesion"] else row["lesion"],
            (row["task"], row["report"]),
            (0.7, 0.95 - 0.07 * place),
            textcoords="axes fraction",
            size="small",
            arrowprops={"arrowstyle": "-", "color": "#BBBBBB", "linewidth": 0.5, "relpos": (0, 0.5)},
        )
