"""Columns that are given by name, or found among the names that such columns usually have."""

import logging
import re
from collections.abc import Sequence

import pandas as pd

from probekit.data.tables import find_column
from probekit.data.vocabulary import plain_name
from probekit.errors import ProbekitError

log = logging.getLogger(__name__)


class NamedColumns:
    """Finds a table's columns by name. A column that is taken is not guessed again for another setting."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.table = table
        self._free = list(table.columns)
        self._guesses: list[str] = []

    def one(self, setting: str, given: str | None, usual: Sequence[str]) -> str | None:
        """The `given` column (None for "none"), or else the one that matches the earliest `usual` regex."""
        if given is not None:
            return None if given.lower() == "none" else self.several(setting, [given], ())[0]
        found = self.several(setting, None, usual)
        if len(found) > 1:
            raise ProbekitError(f"Any of the columns {', '.join(found)} could be `{setting}`. Name one.")
        return found[0] if found else None

    def needed(self, setting: str, given: str | None, usual: Sequence[str]) -> str:
        if (name := self.one(setting, given, usual)) is None:
            listed = ", ".join(column[:40] for column in self.table.columns[:20])
            raise ProbekitError(f"None of the columns ({listed}) is clearly `{setting}`. Name it.")
        return name

    def several(self, setting: str, given: Sequence[str] | None, usual: Sequence[str]) -> list[str]:
        if given is not None:
            found = [find_column(self.table, name, flag=setting) for name in given]
        else:
            fits = ([n for n in self._free if re.fullmatch(pattern, plain_name(n))] for pattern in usual)
            found = next(filter(None, fits), [])
            if found:
                self._guesses.append(f"{', '.join(map(repr, found))} as `{setting}`")
        self._free = [name for name in self._free if name not in found]
        return found

    def ids(self) -> list[str]:
        """The file's own ids where they tell the rows apart, else the rows' numbers from 1."""
        for name in self._free:
            cells = self.table[name].str.strip()
            if plain_name(name) in ("id", "pairid", "pair_id") and cells.is_unique and (cells != "").all():
                return cells.tolist()
        return [str(row + 1) for row in range(len(self.table))]

    def cells(self, name: str | None) -> list[str]:
        """The column's cells, trimmed and with LF line breaks. For None, empty strings."""
        if name is None:
            return [""] * len(self.table)
        return self.table[name].str.strip().str.replace("\r\n?", "\n", regex=True).tolist()

    def say_guesses(self) -> None:
        if self._guesses:
            log.info("Took the column %s.", "; ".join(self._guesses))
