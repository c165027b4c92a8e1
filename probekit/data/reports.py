"""Someone's table of inputs, true labels and a model's answers, as rows that can be judged."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from probekit.data.answers import AnswerReader, Reading
from probekit.data.conversations import parse_messages, text_of
from probekit.data.groups import assign_groups
from probekit.data.items import Item
from probekit.data.labels import Label, normalise_labels
from probekit.data.numeric import is_missing, is_number, numbers
from probekit.data.roles import NO_COLUMN, find_roles
from probekit.data.tables import find_column, read_table
from probekit.errors import ProbekitError, suggest

log = logging.getLogger(__name__)

_MOST_CLASSES = 20
_FEWEST_IN_CLASS = 5
# Hard answers with an odd code among them, such as -1 for a failure, must not pass for scores.
_STRAY_SHARE = 0.2
_FEWEST_SCORES = 4


@dataclass(frozen=True)
class Reports:
    """`texts` has a list per text column, and `truth` numbers the `classes`.

    Where the answers are scores, `scored_class` is the class that a higher one points to, and the
    readings' labels are the scores.
    """

    items: list[Item]
    texts: list[list[str]]
    classes: list[Label]
    truth: np.ndarray
    answers: list[str]
    readings: list[Reading]
    scored_class: Label


def read_reports(
    source: Any,
    *,
    text: Sequence[str],
    truth: str,
    answer: str,
    group: str | None,
    aliases: Mapping[str, str],
    scores_for: str | None,
    **file_options: Any,
) -> Reports:
    table = read_table(source, **file_options)
    truth, answer = find_column(table, truth, flag="--truth"), find_column(table, answer, flag="--answer")
    texts = list(dict.fromkeys(find_column(table, name, flag="--text") for name in text))
    if group is not None and group.lower() != NO_COLUMN:
        group = find_column(table, group, flag="--group")
    if truth == answer or {truth, answer} & {*texts, group}:
        raise ProbekitError("--truth and --answer each need a column that no other option names. Change one.")
    roles = find_roles(
        table.drop(columns=[truth, answer]),
        text=texts[0] if texts else None,
        label=NO_COLUMN,
        group=group,
        span=NO_COLUMN,
    )
    columns = [[_input(cell) for cell in table[name]] for name in texts or [roles.text]]
    labels = normalise_labels(table[truth])
    joined = ["\n".join(cells) for cells in zip(*columns, strict=True)]
    rows = _usable_rows(labels, joined)
    classes = _classes([labels[row] for row in rows], truth)
    ids = [str(row + 1) for row in range(len(table))] if roles.id is None else table[roles.id].tolist()
    groups = [""] * len(table) if roles.group is None else table[roles.group].tolist()
    items = [Item(ids[row].strip(), joined[row], labels[row], groups[row].strip() or None) for row in rows]
    readings, scored_class = _read_answers(table[answer], rows, classes, aliases, scores_for)
    return Reports(
        assign_groups(items),
        [[column[row] for row in rows] for column in columns],
        classes,
        np.array([classes.index(labels[row]) for row in rows]),
        table[answer].iloc[rows].tolist(),
        readings,
        scored_class,
    )


def _input(cell: str) -> str:
    messages = parse_messages(cell)
    text = text_of(messages) if messages else cell
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _usable_rows(labels: Sequence[Label], texts: Sequence[str]) -> list[int]:
    lacking = {
        "truth": [row for row, label in enumerate(labels) if label is None],
        "text": [row for row, text in enumerate(texts) if not text.strip()],
    }
    for what, rows in lacking.items():
        if len(rows) == len(labels):
            raise ProbekitError(f"No row has a {what}. Name another column with --{what}.")
        if rows:
            log.warning("Skipped %d row(s) with no %s; the first is row %d.", len(rows), what, rows[0] + 1)
    return sorted(set(range(len(labels))).difference(*lacking.values()))


def _classes(labels: Sequence[Any], column: str) -> list[Label]:
    classes = sorted(set(labels))
    if len(classes) < 2:
        raise ProbekitError(f"The column {column!r} has fewer than two classes. Add rows of another class.")
    if len(classes) > _MOST_CLASSES:
        raise ProbekitError(
            f"The column {column!r} has {len(classes)} values, and observers are fitted for up to "
            f"{_MOST_CLASSES} classes. Bin or merge the values, or check --truth."
        )
    rarest, count = Counter(labels).most_common()[-1]
    if count < _FEWEST_IN_CLASS:
        log.warning(
            "The class %r has only %d row(s), and counts as much as any other. Is it a slip?", rarest, count
        )
    return classes


def _read_answers(
    column: pd.Series,
    rows: list[int],
    classes: list[Label],
    aliases: Mapping[str, str],
    scores_for: str | None,
) -> tuple[list[Reading], Label]:
    meanings = {
        word: _class_named(name, classes, "--alias") if name.strip() else None
        for word, name in aliases.items()
    }
    reader, cells = AnswerReader(classes, meanings), column.iloc[rows].tolist()
    known = {cell: reader.read(cell) for cell in set(cells)}
    if scores_for is None and not _look_like_scores(cells, known, classes):
        return [known[cell] for cell in cells], None
    if len(classes) > 2:
        raise ProbekitError(
            f"The answers are numbers that are not the classes, and one score cannot stand for {len(classes)} "
            "classes. Give the chosen class, or say what each number means with --alias NUMBER=CLASS."
        )
    if scores_for is None and isinstance(classes[0], str):
        raise ProbekitError(
            f"The answers are scores, and a higher one could mean {classes[0]!r} or {classes[1]!r}. "
            "Say which with --scores-for."
        )
    scored = classes[1] if scores_for is None else _class_named(scores_for, classes, "--scores-for")
    log.info("Read the answers as scores: a higher one means the class %r.", scored)
    kept = {cell for cell in known if is_number(cell) and known[cell].how != "marked as no answer"}
    scores = numbers(column.where(column.isin(kept), ""))[rows]
    readings = [
        Reading(float(score), "score")
        if cell in kept
        else Reading(None, "empty" if is_missing(cell) else "not a score")
        for cell, score in zip(cells, scores, strict=True)
    ]
    return readings, scored


def _look_like_scores(cells: list[str], known: Mapping[str, Reading], classes: list[Label]) -> bool:
    given = [cell for cell in cells if known[cell].how not in ("empty", "marked as no answer")]
    numeric = [cell for cell in given if is_number(cell)]
    strays = [cell for cell in numeric if known[cell].how != "whole answer"]
    if 2 * len(numeric) <= len(given) or len(strays) <= _STRAY_SHARE * len(numeric):
        return False
    if len(values := sorted({cell.strip() for cell in numeric})) < _FEWEST_SCORES:
        raise ProbekitError(
            f"The answers are the numbers {', '.join(values)}, and the classes are "
            f"{', '.join(map(str, classes))}. Say what each number means with --alias NUMBER=CLASS "
            "(--alias NUMBER= for no answer), or pass --scores-for CLASS if they are scores."
        )
    return True


def _class_named(name: str, classes: list[Label], flag: str) -> Label:
    reading = AnswerReader(classes).read(name)
    if reading.how != "whole answer":
        raise ProbekitError(
            f"{flag} names {name!r}, which is no class of the truth. {suggest(name, classes)}"
        )
    return reading.label
