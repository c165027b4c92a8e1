"""What a probe predicts: classes or a number, and the meaningless targets that it is checked against."""

import logging
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from probekit.errors import ProbekitError, suggest

log = logging.getLogger(__name__)

Task = Literal["auto", "classes", "continuous"]
TASKS = ("auto", "classes", "continuous")

# Whole numbers with more distinct values than this are taken for a quantity.
_MAX_GUESSED_CLASSES = 10


@dataclass(frozen=True, eq=False)
class Target:
    """`values` are indices into `classes`, or the numbers themselves where `classes` is empty."""

    values: np.ndarray
    classes: tuple[str, ...]

    @property
    def columns(self) -> np.ndarray:
        """What the linear fits predict, (rows, columns): one column, or one per class for more than two."""
        if len(self.classes) > 2:
            return self.values[:, None] == np.arange(len(self.classes))
        return self.values[:, None]

    @property
    def strata(self) -> np.ndarray | None:
        return self.values if self.classes else None

    def __getitem__(self, rows: np.ndarray) -> "Target":
        return replace(self, values=self.values[rows])

    def dealt_by(self, kinds: np.ndarray, rng: np.random.Generator) -> "Target":
        """A control target: these values reassigned at random, with one value for all rows of a kind."""
        codes = np.unique(kinds, return_inverse=True)[1]
        codes = rng.permutation(codes.max() + 1)[codes]
        sizes = np.bincount(codes)
        middles = sizes.cumsum() - (sizes + 1) // 2
        return replace(self, values=np.sort(self.values)[middles][codes])


def read_target(labels: Sequence[Any], task: Task) -> Target:
    """Classes for names, booleans and a few whole numbers; otherwise a continuous target."""
    if task not in TASKS:
        raise ProbekitError(f"There is no task {task!r}. {suggest(task, TASKS)}")
    if not all(isinstance(label, str | numbers.Real | np.bool_) for label in labels):
        raise ProbekitError("Each label must be one number, boolean or class name.")
    if any(isinstance(label, str) for label in labels):
        if task == "continuous":
            word = next(label for label in labels if isinstance(label, str))
            raise ProbekitError(f"A continuous target must be numbers, but one label is {word!r}.")
        names, codes = np.unique([str(label) for label in labels], return_inverse=True)
        return Target(codes, tuple(names.tolist()))

    values = np.array(labels, np.float64)
    if not np.isfinite(values).all():
        raise ProbekitError("A label is infinite. Correct it, or leave it empty.")
    distinct, codes = np.unique(values, return_inverse=True)
    if task == "auto":
        few_whole = len(distinct) <= _MAX_GUESSED_CLASSES and (distinct % 1 == 0).all()
        task = "classes" if few_whole or len(distinct) <= 2 else "continuous"
        if len(distinct) > 2:
            reading = "classes" if task == "classes" else "a continuous target"
            log.info("Reading %d different labels as %s. Set `task` to change that.", len(distinct), reading)
    if task == "continuous":
        return Target(values, ())
    return Target(codes, tuple(str(value).removesuffix(".0") for value in distinct.tolist()))
