"""A mean over cases, as a row of the table of effects."""

from typing import Any

from numpy.typing import ArrayLike

from probekit.stats.effects import mean_effect
from probekit.study.effects import effect_row


def mean_row(
    cell: str, measure: str, values: ArrayLike, subjects: ArrayLike, *, unit: str = "share", **more: Any
) -> dict[str, Any]:
    """The interval respects the subjects."""
    return effect_row(cell, measure, mean_effect(values, episodes=None, groups=subjects), unit, **more)
