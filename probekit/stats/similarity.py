"""Does a model's prompted judgement follow its own probabilities better than similarity explains?

The regression is Song, Hu and Mahowald's (2025). Their standard errors treat pairs of models as independent,
but every model is in many pairs, so intervals and the finding come from leaving out one model at a time.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from probekit.errors import ProbekitError, suggest
from probekit.stats.effects import Estimate
from probekit.stats.jackknife import ALPHA, Measured

SELF = "self"
KINDS = ("seed variant", "base/instruct", "same family", "other")
LEAST_MODELS = 5

_COLUMNS = ("meta_model", "direct_model", "category", "similarity", "meta_direct")


@dataclass(frozen=True)
class SimilarityFit:
    """`finding` is self-advantage, no-advantage, inconclusive, or too-few-models (with no coefficients).

    The coefficients are `intercept`, `similarity`, and each kind of pair against self pairs.
    """

    finding: str
    sentence: str
    coefficients: dict[str, Estimate] = field(default_factory=dict)
    classical_errors: dict[str, float] = field(default_factory=dict)


def similarity_regression(pairs: pd.DataFrame, *, margin: float = 0.05, tests: int = 1) -> SimilarityFit:
    """`pairs` has a row for every ordered pair of models, each with itself too.

    Its columns are meta_model, direct_model, category, similarity (of the two models' direct scores) and
    meta_direct. A self-advantage is corrected for `tests` such regressions.
    """
    # Imported here, since it takes seconds and a verdict on stored results never needs it.
    from statsmodels.regression.linear_model import OLS

    pairs = _checked(pairs)
    models = list(dict.fromkeys(pairs["meta_model"]))
    kinds = [kind for kind in KINDS if kind in set(pairs["category"])]
    design = pd.DataFrame(
        {"intercept": 1.0, "similarity": pairs["similarity"]}
        | {kind: (pairs["category"] == kind).astype(float) for kind in kinds}
    )
    subsets = [(pairs["meta_model"] != model) & (pairs["direct_model"] != model) for model in models]
    if len(models) < LEAST_MODELS:
        return _nothing(f"that takes at least {LEAST_MODELS} models, and there are {len(models)}")
    if not all(_is_identified(design[rows]) for rows in subsets):
        return _nothing("among these models, similarity hardly varies within a kind of pair")

    fit = OLS(pairs["meta_direct"], design).fit()
    left_out = pd.DataFrame(
        [OLS(pairs["meta_direct"][rows], _without_empty(design[rows])).fit().params for rows in subsets]
    )
    measured = {}
    for name, value in fit.params.items():
        refitted, classical = left_out[name].dropna(), fit.bse[name] ** 2
        spread = (len(models) - 1) / len(models) * np.square(refitted - refitted.mean()).sum()
        # A kind that hangs on one model shows none of its own noise when others are left out.
        variance = max(spread, classical) if len(refitted) == len(models) else spread + classical
        measured[name] = Measured(float(value), max(math.sqrt(variance), 1e-12), len(models) - 1)
    selves = pairs["meta_direct"][pairs["category"] == SELF]
    agreement = Measured(selves.mean(), max(selves.sem(), 1e-12), len(models) - 1)
    nearest = pairs["similarity"][pairs["category"] != SELF].max()
    return SimilarityFit(
        *_finding({kind: measured[kind] for kind in kinds}, agreement, nearest, margin=margin, tests=tests),
        {name: Estimate(each.value, *each.interval(), len(pairs)) for name, each in measured.items()},
        fit.bse.to_dict(),
    )


def _finding(
    kinds: dict[str, Measured], agreement: Measured, nearest: float, *, margin: float, tests: int
) -> tuple[str, str]:
    def lead(kind: str) -> str:
        low, high = kinds[kind].interval()
        return f'"{kind}" pairs by {-kinds[kind].value:+.3f} [{-high:+.3f}, {-low:+.3f}]'

    start = f"Prompted judgements correlate {agreement.value:.2f} with the same model's probabilities"
    if max(agreement.p_above(0), *(each.p_below(0) for each in kinds.values())) <= ALPHA / tests:
        return "self-advantage", (
            f"{start}. At equal similarity, self pairs lead every other kind, and the closest, "
            f"{lead(max(kinds, key=lambda kind: kinds[kind].value))}. This extends a straight line to a "
            f"similarity of 1 from at most {nearest:.2f}, and does not show a second-order process."
        )
    closest = min(kinds, key=lambda kind: kinds[kind].p_above(-margin))
    if kinds[closest].p_above(-margin) <= ALPHA / len(kinds):
        return "no-advantage", (
            f"{start}. At equal similarity, self pairs differ from {lead(closest)}, so any lead is "
            f"under the margin of {margin:g}."
        )
    closest = max(kinds, key=lambda kind: kinds[kind].p_below(0))
    weak = "" if agreement.p_above(0) <= ALPHA / tests else ", which is not provably above zero"
    return "inconclusive", (
        f"{start}{weak}. At equal similarity, self pairs differ from {lead(closest)}. That settles "
        "nothing: add models, above all close relatives, and items."
    )


def _nothing(reason: str) -> SimilarityFit:
    return SimilarityFit(
        "too-few-models",
        f"Nothing is claimed, because similarity cannot be controlled for: {reason}. A model is more like "
        "itself than like any other, which alone can look like an advantage. Add models.",
    )


def _without_empty(design: pd.DataFrame) -> pd.DataFrame:
    return design.loc[:, design.any() | (design.columns == "similarity")]


def _is_identified(design: pd.DataFrame) -> bool:
    kept = _without_empty(design)
    return np.linalg.matrix_rank(kept.to_numpy(), tol=1e-6) == kept.shape[1]


def _checked(pairs: pd.DataFrame) -> pd.DataFrame:
    if missing := [name for name in _COLUMNS if name not in pairs]:
        raise ProbekitError(
            f"The table of pairs has no column {missing[0]!r}. It needs {', '.join(_COLUMNS)}."
        )
    numbers = {name: pd.to_numeric(pairs[name], errors="coerce") for name in ("similarity", "meta_direct")}
    pairs = pairs.assign(**numbers).reset_index(drop=True)
    if not np.isfinite(pairs[list(numbers)].to_numpy(dtype=float)).all():
        raise ProbekitError("Every pair needs a number for similarity and for meta_direct. Fill them in.")
    if unknown := sorted(map(str, set(pairs["category"]) - {SELF, *KINDS})):
        raise ProbekitError(f"There is no category {unknown[0]!r}. {suggest(unknown[0], [SELF, *KINDS])}")
    models = {*pairs["meta_model"], *pairs["direct_model"]}
    if len(pairs) != len(models) ** 2 or pairs.duplicated(["meta_model", "direct_model"]).any():
        raise ProbekitError(
            "The table must hold each ordered pair of models once. Give one data set at a time."
        )
    if ((pairs["meta_model"] == pairs["direct_model"]) != (pairs["category"] == SELF)).any():
        raise ProbekitError(
            f"The category {SELF!r} is for a model paired with itself, and for no other pair."
        )
    return pairs
