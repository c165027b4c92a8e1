"""The mirror test's statistic and stopping rule: does a report follow the state when the tokens are the same?

Each query has two twins, one moved into each class. docs/mirror.md derives the interval.
"""

from dataclasses import dataclass

import numpy as np

from probekit.stats.jackknife import ALPHA, Clusters, Measured
from probekit.stats.results import Mirror
from probekit.stats.trials import renumber

# The numbers of episodes after which the test may stop, and Pocock's one-sided level for four such looks.
LOOKS = (8, 16, 24, 32)
LOOK_ALPHA = 0.0091
# Fixed, since it decides how many episodes are run: a study's own margin only changes how they are judged.
MARGIN = 0.05
LEARNABLE = 0.65
# In logits. The same sums in another order differ by less than this in float32, so closer scores are tied.
_TIE = 1e-3


@dataclass(frozen=True)
class Twins:
    """Class log-odds of shape (episodes, queries, 2): the twin of class 0, then that of class 1.

    `report` is averaged over both namings of the labels. `groups` is (episodes, queries), numbered from 0.
    """

    report: np.ndarray
    ceiling: np.ndarray
    groups: np.ndarray


def twin_gaps(scores: np.ndarray) -> np.ndarray:
    """(episodes, queries): the share of the other queries' twins that lie between a query's own two, signed.

    The mean plus 0.5 is the AUROC of one query's class-1 twin against another's class-0 twin. Swapping a
    query's twins flips the sign of its own gap, and changes no other.
    """
    n_queries = scores.shape[1]
    differences = scores[:, :, :, None, None] - scores[:, None, None, :, :]
    above = np.sign(differences) * (np.abs(differences) > _TIE)
    placements = np.einsum("eisjt,ij->eis", above, 1 - np.eye(n_queries)) / (4 * (n_queries - 1))
    return placements[..., 1] - placements[..., 0]


def mirrored_score(scores: np.ndarray, groups: np.ndarray) -> Measured:
    """The mirrored AUROC, with an error that respects episodes and recurring groups."""
    gaps = twin_gaps(scores)
    episodes = np.repeat(np.arange(len(gaps)), gaps.shape[1])
    clusters = Clusters(episodes, renumber(groups.ravel()))
    mean = clusters.mean(gaps.ravel())
    # If pushes meant nothing, each group's twins could as well be swapped. This is the variance of that.
    swapped = np.square(np.bincount(clusters.group, gaps.ravel()) / gaps.size).sum()
    # The last term only keeps twins that never differ from a division by zero.
    measured = clusters.measure(mean, floor=max(mean.by_episode @ mean.by_episode, swapped, 1e-30))
    return Measured(round(0.5 + mean.value, 12), measured.error, measured.df)


def judge_mirror(twins: Twins, *, n_cells: int) -> Mirror:
    """The finding at one look. While it is `inconclusive`, the test goes on to the next."""
    episodes, score = len(twins.report), mirrored_score(twins.report, twins.groups)
    low, high = (round(min(max(end, 0.0), 1.0), 12) for end in score.interval(LOOK_ALPHA))
    ceiling = round(0.5 + float(twin_gaps(twins.ceiling).mean()), 12)
    # However steady they are, E episodes all lean one way by luck in one cell of 2^E.
    is_beyond_luck = score.p_above(0.5) <= LOOK_ALPHA / n_cells and n_cells * 0.5**episodes <= ALPHA
    if is_beyond_luck and score.value >= 0.5 + MARGIN:
        finding = "follows-the-state"
    elif high < 0.5 + MARGIN:
        finding = "unlearnable" if ceiling < LEARNABLE else "negligible"
    else:
        finding = "inconclusive"
    return Mirror(finding, score.value, low, high, ceiling, episodes)
