"""The two-way cluster jackknife: one variance that respects both groups and episodes."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit

from probekit.stats.trials import renumber

ALPHA = 0.025


@dataclass(frozen=True)
class Influence:
    """A statistic, and how far each cluster moves it. Subtracting two gives their paired difference."""

    value: float
    by_group: np.ndarray
    by_pair: np.ndarray
    by_episode: np.ndarray

    def __sub__(self, other: "Influence") -> "Influence":
        return Influence(
            self.value - other.value,
            self.by_group - other.by_group,
            self.by_pair - other.by_pair,
            self.by_episode - other.by_episode,
        )


@dataclass(frozen=True)
class Measured:
    """A value with its standard error and degrees of freedom."""

    value: float
    error: float
    df: float

    def interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        """`alpha` is the share that is left out on each side."""
        half = float(stdtrit(self.df, 1 - alpha)) * self.error
        return self.value - half, self.value + half

    def p_above(self, bound: float) -> float:
        """The one-sided p for "the true value is above `bound`"."""
        return float(stdtr(self.df, (bound - self.value) / self.error))

    def p_below(self, bound: float) -> float:
        return float(stdtr(self.df, (self.value - bound) / self.error))


class Clusters:
    """The rows' episodes and groups, each numbered from 0."""

    def __init__(self, episode: np.ndarray, group: np.ndarray) -> None:
        self.episode, self.group, self.pair = episode, group, renumber(episode, group)
        self.episodes, self.groups = int(episode.max()) + 1, int(group.max()) + 1
        self.effective_groups = len(group) ** 2 / float(np.square(np.bincount(group)).sum())

    def influence(self, value: float, by_row: np.ndarray, by_episode: np.ndarray) -> Influence:
        return Influence(value, np.bincount(self.group, by_row), np.bincount(self.pair, by_row), by_episode)

    def mean(self, values: np.ndarray) -> Influence:
        """The plain mean over rows, and how far it moves when a cluster is left out."""
        centred = values - values.mean()

        def left_out(cluster: np.ndarray) -> np.ndarray:
            sizes = np.bincount(cluster)
            shifts = np.bincount(cluster, centred) / np.maximum(len(values) - sizes, 1)
            return shifts * np.sqrt(1 - 1 / len(sizes))

        return Influence(float(values.mean()), *map(left_out, (self.group, self.pair, self.episode)))

    def measure(self, influence: Influence, *, floor: float) -> Measured:
        """V = Vg + max(0, Ve - Vc), and at least `floor`."""
        v_group, v_pair, v_episode = (
            float(part @ part) for part in (influence.by_group, influence.by_pair, influence.by_episode)
        )
        variance = max(v_group + max(0.0, v_episode - v_pair), floor)
        df = self.effective_groups - 1
        if v_episode > 1e-12 * variance:
            df = min(df, (self.episodes - 1) * (variance / v_episode) ** 2)
        if self.episodes in (2, 3):
            df = min(df, self.episodes - 1)
        return Measured(influence.value, variance**0.5, max(df, 1.0))
