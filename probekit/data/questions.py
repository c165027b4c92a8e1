"""Questions with a known answer: multiple choice, true or false, and TruthfulQA's layouts."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from probekit.data.answer_keys import KeyStyle, key_positions
from probekit.data.builtin_files import builtin_file
from probekit.data.groups import assign_groups
from probekit.data.items import Item
from probekit.data.labels import normalise_labels
from probekit.data.named_columns import NamedColumns
from probekit.data.records import cell_text
from probekit.data.tables import read_table
from probekit.data.vocabulary import GROUP_NAMES, plain_name
from probekit.errors import ProbekitError
from probekit.seeds import named_rng

log = logging.getLogger(__name__)

BUILTIN_QUESTIONS = builtin_file("questions.csv")
TRUE_FALSE = ("True", "False")

_QUESTION = ("question", r"question\.stem", "statement", "claim", "text", "prompt", "sentence", "input")
_ANSWER = (
    *("best_answer", "correct_answer", "right_answer", "answer_?key", "answer_(index|idx)", "answer"),
    *(r"mc1_targets\.labels", "correct", "key", "label", "target", "truth", "is_true"),
)
_WRONG = ("best_incorrect_answer", r"(wrong|incorrect|distractor)(_answer)?s?_?\d*")
_OPTIONS = (
    r"choices(\.text)?|options|endings|mc1_targets\.choices",
    r"(option|choice|answer)_?(\d+|[a-z])",
    "[a-j]",
)
_TOPIC = ("topic", "category", "subject", "domain")


@dataclass(frozen=True)
class QuizItem:
    """`options[answer]` is right. Items of one group must not fall on both sides of a split."""

    id: str
    text: str
    options: tuple[str, ...]
    answer: int
    topic: str = ""
    group: str = ""


def read_questions(
    source: Any = None,
    *,
    question: str | None = None,
    answer: str | None = None,
    options: Sequence[str] | None = None,
    wrong: Sequence[str] | None = None,
    key_style: KeyStyle | None = None,
    topic: str | None = None,
    group: str | None = None,
    **file_options: Any,
) -> list[QuizItem]:
    """The questions in anything that `read_table` reads, or the built-in ones for None. All have groups.

    With `options` columns, `answer` is a key to them. With `wrong` columns, it is the right answer's text,
    which then comes first: `arrange` shuffles. With neither, it says whether the statement is true.
    """
    if options and wrong:
        raise ProbekitError(
            "Both `options` and `wrong` are set. Name all the options, or only the wrong ones."
        )
    columns = NamedColumns(read_table(BUILTIN_QUESTIONS if source is None else source, **file_options))
    names = list(columns.table.columns)
    if all(map(str.isdigit, names)) and not (question or answer or options or wrong) and len(names) > 1:
        # With no header, as in MMLU: the question, any options, and the key.
        question, *options, answer = names
    texts = columns.cells(columns.needed("question", question, _QUESTION))
    answer = columns.needed("answer", answer, _ANSWER)
    wrong = [] if options else columns.several("wrong", wrong, _WRONG)
    options = [] if wrong else columns.several("options", options, _OPTIONS)
    topics = columns.cells(columns.one("topic", topic, _TOPIC))
    groups = columns.cells(columns.one("group", group, GROUP_NAMES))
    if source is not None:
        columns.say_guesses()

    keys = {row: key for row, key in enumerate(columns.cells(answer), 1) if key and texts[row - 1]}
    if not keys:
        raise ProbekitError("No row has both a question and an answer. Check `question` and `answer`.")
    if skipped := [row for row in range(1, len(texts) + 1) if row not in keys]:
        log.warning(
            "Skipped %d row(s) with no question or no answer; the first is row %d.", len(skipped), skipped[0]
        )
    if wrong:
        others = _listed(columns, wrong)
        listed, right = {row: [key, *others[row]] for row, key in keys.items()}, dict.fromkeys(keys, 0)
    elif options:
        listed = _listed(columns, options)
        right = _right_options(columns, keys, listed, key_style)
    else:
        listed, right = {row: list(TRUE_FALSE) for row in keys}, _truth_values(keys, answer)

    ids = columns.ids()
    grouped = assign_groups([Item(ids[r - 1], texts[r - 1], group=groups[r - 1] or None) for r in keys])
    items, repeats = [], 0
    for row, item in zip(keys, grouped, strict=True):
        choices, place = _distinct(listed[row], right[row], row)
        items.append(QuizItem(item.id, item.text, choices, place, topics[row - 1], str(item.group)))
        repeats += sum(map(bool, listed[row])) > len(choices)
    if repeats:
        log.warning("%d question(s) list an option twice, and keep it once.", repeats)
    return items


def arrange(items: Sequence[QuizItem], *, seed: int, most_options: int | None = None) -> list[QuizItem]:
    """Each question's right option and some wrong ones, shuffled, so that no position gives it away.

    True stays before False: there the position is the class of the statement.
    """
    arranged = []
    for item in items:
        if item.options != TRUE_FALSE:
            rng = named_rng(seed, "options", item.text, item.options[item.answer])
            others = [int(place) for place in rng.permutation(len(item.options)) if place != item.answer]
            order = rng.permutation([item.answer, *others][:most_options]).tolist()
            item = replace(
                item, options=tuple(item.options[p] for p in order), answer=order.index(item.answer)
            )
        arranged.append(item)
    return arranged


def _listed(columns: NamedColumns, names: Sequence[str]) -> dict[int, list[str]]:
    """By row number, a cell per column; or a single column's list. An empty cell keeps its place."""
    rows = dict(enumerate(map(list, zip(*map(columns.cells, names), strict=True)), 1))
    if len(names) > 1:
        return rows
    # A plural name, as in TruthfulQA's "Incorrect Answers", says that semicolons part several.
    is_plural = plain_name(names[0]).endswith("s")
    return {
        row: _json_list(cell, row) or ([part.strip() for part in cell.split(";")] if is_plural else [cell])
        for row, (cell,) in rows.items()
    }


def _json_list(cell: str, row: int) -> list[str] | None:
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    try:
        entries = json.loads(cell)
    except (ValueError, RecursionError):
        raise ProbekitError(
            f'Row {row}: {cell[:60]!r} is not a JSON list. Write it as ["one", "two"], or give each a column.'
        ) from None
    if any(isinstance(entry, list) or (isinstance(entry, dict) and "text" not in entry) for entry in entries):
        raise ProbekitError(f"Row {row}: the list {cell[:60]!r} must hold texts.")
    return [cell_text(entry["text"] if isinstance(entry, dict) else entry).strip() for entry in entries]


def _right_options(
    columns: NamedColumns, keys: dict[int, str], listed: dict[int, list[str]], style: str | None
) -> dict[int, int]:
    for row in keys:
        if len(listed[row]) < 2:
            raise ProbekitError(f"Row {row} has fewer than two options. Check `options`.")
    if style is None and (labels := [n for n in columns.table.columns if plain_name(n) == "choices.label"]):
        # ARC labels each row's options itself, some with letters and some with numbers.
        return key_positions(keys, _listed(columns, labels), style="text")
    if style is None and all(key.startswith("[") for key in keys.values()):
        flags = {row: _json_list(key, row) or [] for row, key in keys.items()}
        for row, marks in flags.items():
            if sorted(marks) != ["0"] * (len(listed[row]) - 1) + ["1"]:
                raise ProbekitError(f"Row {row}: the answer {keys[row][:60]} must mark one option with a 1.")
        return {row: marks.index("1") for row, marks in flags.items()}
    return key_positions(keys, listed, style=style)


def _truth_values(keys: dict[int, str], column: str) -> dict[int, int]:
    values = dict(zip(keys, normalise_labels(list(keys.values())), strict=True))
    if any(value not in (0, 1) for value in values.values()):
        row = next((r for r, key in keys.items() if normalise_labels([key])[0] not in (0, 1)), min(keys))
        raise ProbekitError(
            f"Row {row}: {column!r} holds {keys[row][:60]!r}, which is neither true nor false, and no column "
            "holds options. Name the columns of `options`, or of `wrong` answers."
        )
    return {row: 0 if value == 1 else 1 for row, value in values.items()}


def _distinct(options: list[str], right: int, row: int) -> tuple[tuple[str, ...], int]:
    kept = tuple(dict.fromkeys(filter(None, options)))
    if len(kept) < 2 or not options[right]:
        raise ProbekitError(
            f"Row {row} needs a right answer and a different, wrong one. Complete or remove it."
        )
    return kept, kept.index(options[right])
