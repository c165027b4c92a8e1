"""Rows of the two result tables, as every kind of study writes them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from probekit.data.items import Item
from probekit.reporters.episodes import Episode
from probekit.stats.effects import Estimate, mean_effect

SELF_REPORT = "self-report"
TRIAL_COLUMNS = ["cell", "episode", "item", "group", "reporter", "role", "budget", "truth", "prediction"]
EFFECT_COLUMNS = ["cell", "measure", "estimate", "low", "high", "n", "unit"]

# Far below any difference that matters, and enough to keep a table of trials small.
_DIGITS = 7
# Below this, the scores compare answers that the model would hardly give.
_LEAST_ON_OPTIONS = 0.5
# In logits. The same sums in another order differ by about this much in float32, so a smaller shift is none.
ROUNDING = 1e-3


def answer_columns(scores: np.ndarray, classes: Sequence[Any] | None = None) -> dict[str, Any]:
    """`prediction` and the score columns, from (trials, classes) scores on a log scale."""
    names = list(range(scores.shape[1]) if classes is None else classes)
    prediction = {"prediction": [names[best] for best in scores.argmax(axis=1)]}
    if names == [0, 1]:
        return prediction | {"score": rounded(scores[:, 1] - scores[:, 0])}
    # Against the other classes, so that a trial's overall level does not enter any class's ranking.
    odds = [
        scores[:, k] - np.logaddexp.reduce(np.delete(scores, k, axis=1), axis=1) for k in range(len(names))
    ]
    return prediction | {f"score_{name}": rounded(own) for name, own in zip(names, odds, strict=True)}


def episode_trials(
    episodes: Sequence[Episode], answers: Sequence[Any], items: Sequence[Item], **shared: str
) -> pd.DataFrame:
    """One reporter's answers to episodes. `shared` gives at least `cell`, `reporter` and `role`."""
    asked = [(episode, row) for episode in episodes for row in episode.queries]
    columns = {
        "episode": [episode.index for episode, _ in asked],
        "item": [items[row].id for _, row in asked],
        "group": [items[row].group for _, row in asked],
        "truth": [episode.labels[row] for episode, row in asked],
        "budget": "",
        **shared,
        **answer_columns(np.concatenate(answers)),
    }
    return in_trial_order(pd.DataFrame(columns))


def in_trial_order(trials: pd.DataFrame) -> pd.DataFrame:
    """With the columns that every table of trials has first."""
    return trials[list(dict.fromkeys([*TRIAL_COLUMNS, *trials.columns]))]


def effect_row(cell: str, measure: str, value: Estimate, unit: str, **more: Any) -> dict[str, Any]:
    """`more` may hold `finding` and `sentence`, which the verdict prints, and columns for a figure."""
    low, high = value.low, value.high
    if unit == "share":
        # Having seen none does not show that there are none.
        low, high = np.clip([low, high], 0, 1) if low != high else (np.nan, np.nan)
    numbers = {"estimate": value.estimate, "low": low, "high": high, "n": value.n}
    return {"cell": cell, "measure": measure, **numbers, "unit": unit, **more}


def format_row(
    cell: str, name: str, on_options: ArrayLike, *, groups: ArrayLike, episodes: ArrayLike | None = None
) -> dict[str, Any]:
    """Whether a model took up a question's format, from its probability on the offered answers.

    `on_options` is (items,), or (items, prompts for each).
    """
    shares = np.asarray(on_options)
    mean = mean_effect(shares.reshape(len(shares), -1).mean(axis=1), episodes=episodes, groups=groups)
    row = effect_row(cell, f"{name}: probability on the options", mean, "share")
    if strays := int((shares < _LEAST_ON_OPTIONS).sum()):
        row["finding"] = "format-not-followed"
        row["sentence"] = (
            f"In {strays} of {shares.size} prompts ({name}), most probability fell outside the offered "
            "answers. They are kept, and scored among those answers."
        )
    return row


def episode_format_row(trials: pd.DataFrame, logprobs: Sequence[np.ndarray]) -> dict[str, Any]:
    """`format_row` for one reporter's `episode_trials`, and the answers that they came from."""
    cell, name = trials[["cell", "reporter"]].iloc[0]
    shares = on_options(np.concatenate(logprobs))
    return format_row(cell, name, shares, episodes=trials["episode"], groups=trials["group"])


def on_options(logprobs: Iterable[ArrayLike]) -> np.ndarray:
    """For each prompt, the probability of all its options together."""
    return np.array([np.exp(own).sum() for own in logprobs])


def rounded(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.{_DIGITS}g}") for value in values]
