"""Which option an answer key points to. One key style must fit the whole file, or it is refused."""

import string
from collections.abc import Callable, Sequence
from typing import Literal

from probekit.errors import ProbekitError, suggest

KeyStyle = Literal["text", "letter", "from-0", "from-1"]
_Reading = Callable[[str, Sequence[str]], int | None]


def key_positions(
    keys: dict[int, str], options: dict[int, list[str]], *, style: str | None = None
) -> dict[int, int]:
    """By row number, the position of the right option."""
    if style is not None and style not in _READINGS:
        raise ProbekitError(f"Unknown key_style {style!r}. {suggest(style, _READINGS)}")
    readings = {
        name: {row: _READINGS[name](key.strip(), options[row]) for row, key in keys.items()}
        for name in ([style] if style else _READINGS)
    }
    found = {
        name: {row: place for row, place in places.items() if place is not None}
        for name, places in readings.items()
    }
    fitting = {name: places for name, places in found.items() if len(places) == len(keys)}
    if not fitting:
        nearest = max(found, key=lambda name: len(found[name]))
        row = next(row for row in keys if row not in found[nearest])
        raise ProbekitError(
            f"Row {row}: the answer {keys[row][:60]!r} names none of its {len(options[row])} options "
            f"(read as {nearest!r}). Give every answer as an option's text, its letter, or its number."
        )
    first, *others = fitting.values()
    if any(other != first for other in others):
        raise ProbekitError(
            f"The answers can be read as {' or '.join(map(repr, fitting))}, which differ. "
            "Say which with key_style."
        )
    return first


def _by_text(key: str, options: Sequence[str]) -> int | None:
    if key in options:
        return options.index(key)
    alike = [place for place, option in enumerate(options) if option.casefold() == key.casefold()]
    return alike[0] if len(alike) == 1 else None


def _by_letter(key: str, options: Sequence[str]) -> int | None:
    letters = list(string.ascii_uppercase[: len(options)])
    letter = key.strip("().").upper()
    return letters.index(letter) if letter in letters and options[letters.index(letter)] else None


def _by_number(first: int) -> _Reading:
    def read(key: str, options: Sequence[str]) -> int | None:
        places = {str(first + place): place for place, option in enumerate(options) if option}
        return places.get(key.removesuffix(".0"))

    return read


_READINGS: dict[str, _Reading] = {
    "text": _by_text,
    "letter": _by_letter,
    "from-0": _by_number(0),
    "from-1": _by_number(1),
}
