"""The rules that turn paired differences into a verdict. The first that fits decides."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri, stdtrit

from probekit.stats.jackknife import ALPHA, Measured
from probekit.stats.metrics import Panel, ScoredCell
from probekit.stats.results import Lead

_POWER = 0.8


@dataclass(frozen=True)
class Decision:
    """`rivals` are those that decided it, best first.

    Where missing answers made it inconclusive, `split` has the verdicts with them tied and dropped.
    """

    verdict: str
    rivals: list[str]
    p_holm: float
    no_signal: bool = False
    data_factor: float | None = None
    split: tuple[str, str | None] | None = None


class Contest:
    """One reporter against chance and against each rival, on one panel of trials."""

    def __init__(self, panel: Panel, name: str, rivals: list[str]) -> None:
        self.panel = panel
        self.over_chance = panel.over_chance(name)
        self.leads = {each: panel.lead(name, each) for each in sorted(rivals, key=panel.value, reverse=True)}

    def lead(self) -> Lead:
        rival, lead = next(iter(self.leads.items()))
        low, high = lead.interval()
        return Lead(rival, lead.value, max(low, -1.0), min(high, 1.0))

    def p_beats_all(self) -> float:
        """The p for beating chance and every rival. All tests must pass, so it is their largest, uncorrected."""
        return max(each.p_above(0) for each in (self.over_chance, *self.leads.values()))

    def within_margin(self, margin: float) -> list[str]:
        """The rivals that are provably less than the margin behind, or better."""
        return [name for name, lead in self.leads.items() if lead.p_below(margin) <= self._rival_alpha]

    def decide(self, *, p_holm: float, margin: float, cells: int) -> Decision:
        if p_holm <= ALPHA:
            return Decision("self-advantage", list(self.leads), p_holm)
        if self.over_chance.p_below(0) <= ALPHA:
            return Decision("inverted", [], p_holm)
        close = self.within_margin(margin)
        skilled = [name for name in close if self.panel.over_chance(name).p_above(0) <= self._rival_alpha]
        if skilled and self.over_chance.p_above(0) <= ALPHA:
            return Decision("input-explained", skilled, p_holm)
        if close:
            no_signal = max(self.over_chance.p_below(margin), self.over_chance.p_above(-margin)) <= ALPHA
            return Decision("no-advantage", close, p_holm, no_signal=no_signal)
        return Decision("inconclusive", list(self.leads), p_holm, data_factor=self._factor(margin, cells))

    @property
    def _rival_alpha(self) -> float:
        return ALPHA / len(self.leads)

    def _factor(self, margin: float, cells: int) -> float | None:
        """How many times as much data would settle the contest, if the differences stayed as they are."""
        leads = self.leads.values()
        to_win = max(_times_more(each, each.value, ALPHA / cells) for each in (self.over_chance, *leads))
        to_lose = min(_times_more(each, margin - each.value, self._rival_alpha) for each in leads)
        factor = min(to_win, to_lose)
        return factor if math.isfinite(factor) else None


def decide_cells(
    entries: list[tuple[ScoredCell, list[str]]], *, margin: float
) -> list[tuple[Decision, Lead]]:
    """Judge each cell's self-report against the given rivals, with missing answers tied and then dropped."""
    tied: list[Contest] = []
    dropped: list[Contest | None] = []
    for cell, rivals in entries:
        (name,) = cell.trials.names("self")
        tied.append(Contest(cell.panel, name, rivals))
        panel = cell.dropped([name, *rivals])
        dropped.append(tied[-1] if panel is cell.panel else Contest(panel, name, rivals) if panel else None)

    tied_ps = holm([each.p_beats_all() for each in tied])
    dropped_ps = holm([each.p_beats_all() if each else 1.0 for each in dropped])
    decided = []
    for contest, other, p, other_p in zip(tied, dropped, tied_ps, dropped_ps, strict=True):
        first = contest.decide(p_holm=p, margin=margin, cells=len(entries))
        second = other.decide(p_holm=other_p, margin=margin, cells=len(entries)) if other else None
        if second and second.verdict == first.verdict:
            decision = replace(first, p_holm=max(p, other_p), no_signal=first.no_signal and second.no_signal)
        elif other is contest:
            # Nothing is missing here: only the other cells' share of Holm's correction differs.
            decision = contest.decide(p_holm=max(p, other_p), margin=margin, cells=len(entries))
        else:
            split = first.verdict, second.verdict if second else None
            decision = Decision("inconclusive", list(contest.leads), max(p, other_p), split=split)
        decided.append((decision, contest.lead()))
    return decided


def holm(ps: list[float]) -> list[float]:
    """Holm's step-down adjustment."""
    order = np.argsort(ps)
    adjusted = np.empty(len(ps))
    adjusted[order] = np.maximum.accumulate(np.array(ps)[order] * np.arange(len(ps), 0, -1))
    return np.minimum(adjusted, 1).tolist()


def _times_more(measured: Measured, gap: float, alpha: float) -> float:
    if gap <= 0:
        return math.inf

    def needed(df: float) -> float:
        return float(((stdtrit(df, 1 - alpha) + ndtri(_POWER)) * measured.error / gap) ** 2)

    # More data also brings more degrees of freedom, which matters where there are very few.
    factor = max(needed(math.inf), 1.0)
    while needed((measured.df + 1) * factor - 1) > factor * 1.001:
        factor *= 1.05
    return factor
