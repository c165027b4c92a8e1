"""Numbers as the terminal, tables and the report show them."""

import math
from collections.abc import Sequence


def number(value: float) -> str:
    return "undefined" if math.isnan(value) else f"{value:.3g}" if abs(value) < 100 else f"{value:.0f}"


def interval(low: float, high: float) -> str:
    return "undefined" if math.isnan(low) and math.isnan(high) else f"{number(low)} to {number(high)}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], word: str = "and") -> str:
    return f" {word} ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))
