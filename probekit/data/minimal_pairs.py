"""Minimal pairs: two sentences, as in BLiMP's files, or two words that could follow one prefix."""

import glob
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from probekit.data.builtin_files import builtin_file
from probekit.data.groups import assign_groups
from probekit.data.items import Item
from probekit.data.named_columns import NamedColumns
from probekit.data.tables import HUB_PREFIX, read_table
from probekit.data.vocabulary import GROUP_NAMES
from probekit.errors import ProbekitError

log = logging.getLogger(__name__)

BUILTIN_SENTENCE_PAIRS = builtin_file("minimal_pairs.csv")
BUILTIN_WORD_PAIRS = builtin_file("word_pairs.csv")

_GOOD = ("sentence_good|good_sentence", "good|grammatical|acceptable")
_BAD = ("sentence_bad|bad_sentence", "bad|ungrammatical|unacceptable")
_PREFIX = ("prefix", "one_prefix_prefix", "context")
_FIRST = ("first|word_?1|word_good", "one_prefix_word_good")
_SECOND = ("second|word_?2|word_bad", "one_prefix_word_bad")

# By setting, the column that was named and the names that such a column usually has.
_Wanted = dict[str, tuple[str | None, tuple[str, ...]]]


@dataclass(frozen=True)
class Pair:
    """Of two sentences, `first` is the grammatical one. Two words have a `prefix`, and neither need be right."""

    id: str
    first: str
    second: str
    prefix: str = ""
    group: str = ""

    @property
    def texts(self) -> tuple[str, str]:
        start = f"{self.prefix} " if self.prefix else ""
        return start + self.first, start + self.second


def read_sentence_pairs(
    source: Any = None,
    *,
    good: str | None = None,
    bad: str | None = None,
    group: str | None = None,
    **options: Any,
) -> list[Pair]:
    """Read pairs from a `read_table` source or a pattern such as `blimp/*.jsonl`. None gives the built-in set."""
    wanted: _Wanted = {"good": (good, _GOOD), "bad": (bad, _BAD)}
    return _read(BUILTIN_SENTENCE_PAIRS if source is None else source, wanted, group, options)


def read_word_pairs(
    source: Any = None,
    *,
    prefix: str | None = None,
    first: str | None = None,
    second: str | None = None,
    group: str | None = None,
    **options: Any,
) -> list[Pair]:
    """As `read_sentence_pairs`. A space goes between the prefix and each word."""
    wanted: _Wanted = {"first": (first, _FIRST), "second": (second, _SECOND), "prefix": (prefix, _PREFIX)}
    return _read(BUILTIN_WORD_PAIRS if source is None else source, wanted, group, options)


def _read(source: Any, wanted: _Wanted, group: str | None, options: dict[str, Any]) -> list[Pair]:
    sources, pairs = _matching_files(source), []
    for number, one in enumerate(sources, 1):
        columns = NamedColumns(read_table(one, **options))
        try:
            cells = [columns.cells(columns.needed(name, *known)) for name, known in wanted.items()]
            groups = columns.cells(columns.one("group", group, GROUP_NAMES))
        except ProbekitError as error:
            raise ProbekitError(
                f"{one}: {error}" if isinstance(one, str | os.PathLike) else str(error)
            ) from None
        is_builtin = isinstance(one, Path) and one in (BUILTIN_SENTENCE_PAIRS, BUILTIN_WORD_PAIRS)
        if number == 1 and not is_builtin:
            columns.say_guesses()
        start = f"{one.relative_to(os.path.commonpath(sources))}:" if len(sources) > 1 else ""
        for name, pair_group, first, second, *prefix in zip(columns.ids(), groups, *cells, strict=True):
            pairs.append(Pair(start + name, first, second, "".join(prefix), pair_group))
    pairs = _without(
        pairs, "an empty cell", lambda p: not (p.first and p.second and (p.prefix or "prefix" not in wanted))
    )
    pairs = _without(pairs, "the same text twice", lambda pair: pair.first == pair.second)
    if not pairs:
        raise ProbekitError(f"No row holds a pair. Check the columns for {', '.join(wanted)}.")
    grouped = assign_groups([Item(pair.id, pair.texts[0], group=pair.group or None) for pair in pairs])
    return [replace(pair, group=str(item.group)) for pair, item in zip(pairs, grouped, strict=True)]


def _matching_files(source: Any) -> list[Any]:
    if not isinstance(source, str | os.PathLike):
        return [source]
    location = os.fspath(source)
    if "*" not in location or location.startswith(HUB_PREFIX) or Path(location).exists():
        return [source]
    # Only the star is a wildcard: a folder's name may well hold brackets.
    pattern = "*".join(map(glob.escape, location.split("*")))
    if not (found := sorted(map(Path, glob.glob(pattern)))):  # noqa: PTH207
        raise ProbekitError(f"No file matches {location}. Check the pattern.")
    return found


def _without(pairs: list[Pair], fault: str, has_fault: Callable[[Pair], bool]) -> list[Pair]:
    if faulty := [pair for pair in pairs if has_fault(pair)]:
        log.warning("Skipped %d pair(s) with %s; the first has the id %s.", len(faulty), fault, faulty[0].id)
    return [pair for pair in pairs if not has_fault(pair)]
