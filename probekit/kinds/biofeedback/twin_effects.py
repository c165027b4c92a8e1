"""From the twins' shifts to effects, and to the answer: does the report follow the state?"""

from typing import Any

import numpy as np
import pandas as pd

from probekit.stats.effects import Estimate, mean_effect
from probekit.study.effects import effect_row

# The same sums in another order differ by about this much in float32, so a smaller shift is none.
_ROUNDING = 1e-4
_SHIFTS = ["axis", "random", "other_axis", "word_bias"]
_ALPHA = 0.025
# Among the step's settings, so that a stored finding is judged again, from its saved parts, if the rule changes.
RULE = "the shift is above zero"


def twin_effects(rows: pd.DataFrame, *, n_tests: int) -> pd.DataFrame:
    """`n_tests` counts the pushes of all cells, since a sweep gives that many chances of a finding."""
    rows = rows.assign(**{name: rows[name].where(rows[name].abs() > _ROUNDING, 0.0) for name in _SHIFTS})
    effects: list[dict[str, Any]] = []
    for cell, in_cell in rows.groupby("cell", sort=False):
        by_push = dict(list(in_cell.groupby("push")))
        for push, pushed in by_push.items():
            effects += [
                effect_row(
                    str(cell),
                    f"twins at {push:g} sd: {name}",
                    _mean(pushed, values),
                    unit,
                    twin=name,
                    push=push,
                )
                for name, (values, unit) in _measures(pushed).items()
            ]
        effects.append(_answer(str(cell), by_push, n_tests))
    return pd.DataFrame(effects)


def _measures(rows: pd.DataFrame) -> dict[str, tuple[pd.Series, str]]:
    return {
        "shift": (rows["axis"], "logits"),
        "right way": ((np.sign(rows["axis"]) + 1) / 2, "share"),
        "shift to one word": (rows["word_bias"], "logits"),
        "other axis": (rows["other_axis"], "logits"),
        "random direction": (rows["random"], "logits"),
        "random direction, unsigned": (rows["random"].abs(), "logits"),
        "label changed": (rows["label_changed"], "share"),
        "push": (rows["relative_norm"], "of the state's norm"),
    }


def _answer(cell: str, by_push: dict[Any, pd.DataFrame], n_tests: int) -> dict[str, Any]:
    """The controls have no say: either direction is as likely as its opposite, so each averages zero."""
    # A push that leaves most labels as they were tests nothing.
    valid = {push: rows for push, rows in by_push.items() if rows["label_changed"].mean() >= 0.5}
    passing = [
        push for push, rows in valid.items() if _mean(rows, rows["axis"]).p_above_zero * n_tests < _ALPHA
    ]
    push = min(passing) if passing else max(by_push)
    shift = _mean(by_push[push], by_push[push]["axis"])
    moved = f"at {push:g} sd it moved {shift.estimate:+.2f} logits the right way"
    moved += f" ({shift.low:+.2f} to {shift.high:+.2f})" if np.isfinite(shift.low) else ""
    if passing:
        finding = "grounded"
        sentence = (
            f"The report follows the state: with identical tokens, {moved}. "
            "Ordinary first-order processing can do that."
        )
    elif valid:
        finding = "not-shown"
        sentence = f"The report is not shown to follow the state: {moved}."
    else:
        finding = "push-too-small"
        sentence = "The twin test says nothing: no push changed most labels. Raise twins.pushes."
    return effect_row(cell, "twins: follows the state", shift, "logits", finding=finding, sentence=sentence)


def _mean(rows: pd.DataFrame, values: pd.Series) -> Estimate:
    return mean_effect(values, episodes=rows["episode"], groups=rows["group"])
