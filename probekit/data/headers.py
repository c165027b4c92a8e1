"""Tells a row of column names from a row of data."""

from collections.abc import Sequence
from statistics import median

from probekit.data.labels import BOOLEANS
from probekit.data.numeric import is_missing, is_number
from probekit.data.vocabulary import KNOWN_NAMES, plain_name
from probekit.errors import ProbekitError

Row = list[str]

MOST_TITLE_ROWS = 30
_LONGEST_NAME = 50


def filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def known_names(row: Row) -> int:
    """How many cells are familiar column names. A row that holds a sentence or a number has none."""
    names = (cell.rpartition(".")[2].strip("# ") for cell in row)
    count = sum(len(name) <= _LONGEST_NAME and plain_name(name) in KNOWN_NAMES for name in names)
    return count if count > 1 or all(_is_name(cell) for cell in row if cell.strip()) else 0


def is_header(row: Row, below: Sequence[Row]) -> bool:
    """Whether `row` names the columns of the rows below it. Raises if that cannot be decided."""
    columns = [
        (cell.strip(), [other[at].strip() for other in below if at < len(other) and other != row])
        for at, cell in enumerate(row)
    ]
    columns = [(cell, [c for c in cells if not is_missing(c)]) for cell, cells in columns if cell]
    compared = [(cell, cells) for cell, cells in columns if cells]
    recurring = [cell for cell, cells in compared if cell.lower() in map(str.lower, cells)]
    if known_names(row) > sum(known_names([cell]) for cell in recurring):
        return True
    of_values = [cell for cell, cells in compared if all(map(_is_value, cells))]
    if any(not _is_value(cell) and not is_missing(cell) for cell in of_values):
        return True
    if [cell for cell, _ in columns] == [str(number) for number in range(max(2, len(columns)))]:
        return len(of_values) < len(compared)  # pandas numbers the columns that have no name
    if recurring or not all(_is_name(cell) for cell, _ in columns):
        return False
    if not compared or any(_stands_out(cell, cells) for cell, cells in compared):
        return True
    if of_values:
        return False
    raise ProbekitError(
        f"The first row ({', '.join(row)[:80]}) could be column names or data. Add --header or --no-header."
    )


def heads_sentences(line: str, below: Sequence[str]) -> bool:
    """Whether the first line is a single word, and every line below has three or more."""
    return line.strip().isidentifier() and len(below) > 1 and all(len(text.split()) > 2 for text in below)


def _is_value(cell: str) -> bool:
    return is_number(cell) or cell.lower() in BOOLEANS


def _is_name(cell: str) -> bool:
    cell = cell.strip()
    is_short = len(cell) <= _LONGEST_NAME and len(cell.split()) <= 4
    return is_short and not cell.endswith((".", "!", "?", "\u3002")) and not is_number(cell)


def _stands_out(cell: str, cells: list[str]) -> bool:
    """Whether `cell` looks like a header: the cells below are much longer, or repeat a few values."""
    words = median(len(other.split()) for other in cells)
    return words >= len(cell.split()) + 3 or 3 * len(set(cells)) <= len(cells)
