"""Scores on one split, compared by the judge's AUROC and its paired intervals."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from probekit.stats.effects import Estimate
from probekit.stats.jackknife import Measured
from probekit.stats.metrics import Panel, ScoredCell
from probekit.stats.trials import read_cells


def compare(truth: np.ndarray, groups: np.ndarray, scores: Mapping[str, np.ndarray]) -> Panel:
    shared = {"item": np.arange(len(truth)), "group": groups, "truth": truth.astype(int), "role": "observer"}
    rows = [pd.DataFrame(shared | {"reporter": name, "score": values}) for name, values in scores.items()]
    return ScoredCell(read_cells(pd.concat(rows, ignore_index=True))[0]).panel


def difference(measured: Measured, n: int) -> Estimate:
    return Estimate(measured.value, *measured.interval(), n, measured.p_above(0.0))


def level(panel: Panel, name: str) -> Estimate:
    low, high = panel.level(name).interval()
    return Estimate(panel.value(name), max(low, 0.0), min(high, 1.0), len(panel.rows))
