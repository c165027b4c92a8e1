"""The crossed table: every model's report on every model's states."""

from pathlib import Path

import pandas as pd
from matplotlib.patches import Rectangle

from probekit.plots.panels import PAGE_WIDTH, grid_shape, heat_map, panel_grid
from probekit.plots.style import ROLE_COLOURS, figure_files
from probekit.stats.results import Judgement
from probekit.stats.sentences import metric_name


def draw_crossed(judgement: Judgement, places: pd.DataFrame, stem: Path) -> Path:
    """`places` gives, for each `cell`, its `target` model and the `panel` that it belongs in.

    A model that observes must bear the name that it has as a target.
    """
    models = list(dict.fromkeys(places["target"]))
    cells = {cell.cell: cell for cell in judgement.cells}
    numbers = pd.DataFrame(
        {**place, "reporter": place["target"] if result.role == "self" else name, **vars(result)}
        for place in places.to_dict("records")
        for name, result in cells[place["cell"]].reporters.items()
        if result.role == "self" or name in models
    )
    labels = numbers.apply(lambda row: f"{row['value']:.2f}\n{row['low']:.2f} to {row['high']:.2f}", axis=1)
    titles = list(dict.fromkeys(places["panel"]))
    shape = grid_shape(len(titles), 2 if len(models) < 4 else 1)
    width, height = (
        min(PAGE_WIDTH, 2.6 + 0.9 * len(models) * shape[1]),
        0.9 + shape[0] * (0.4 + 0.5 * len(models)),
    )
    with figure_files(stem, numbers, width=width, height=height) as figure:
        panels = panel_grid(figure, titles, shape, sharex=True, sharey=True)
        for panel, title in zip(panels, titles, strict=True):
            rows = numbers.assign(label=labels)[numbers["panel"] == title]
            values, texts = (
                rows.pivot(index="target", columns="reporter", values=column).reindex(
                    index=models, columns=models
                )
                for column in ("value", "label")
            )
            chance = cells[rows["cell"].iloc[0]].chance
            image = heat_map(
                panel, values, texts, cmap="Blues", vmin=min(chance, numbers["value"].min()), vmax=1
            )
            for index in range(len(models)):
                corner = (index - 0.48, index - 0.48)
                panel.add_patch(
                    Rectangle(corner, 0.96, 0.96, fill=False, color=ROLE_COLOURS["self"], linewidth=1.5)
                )
            panel.set_xticks(range(len(models)), models, rotation=25, ha="right", rotation_mode="anchor")
        figure.colorbar(image, ax=panels, label=metric_name(judgement.cells[0].metric))
        figure.supxlabel("reporter (self-reports are outlined)", size="medium")
        figure.supylabel("whose states", size="medium")
    return stem
