"""What an intervention must offer: prompts with it and without, and the directions that are the state."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from probekit.kinds.bypass.settings import BypassSettings
from probekit.model.jobs import Edit, Span, shared_length
from probekit.model.model import Model
from probekit.model.prompts import Choice, Prompter
from probekit.study.study import Study

BEHAVIOUR = "behaviour"
# By layer, orthonormal rows: (directions, width), or (the span's tokens, directions, width).
Bases = Mapping[int, np.ndarray]


@dataclass(frozen=True)
class Run:
    """The state lies on `span`. The score is the log-odds of the next token `tokens[0]` against `tokens[1]`;
    with no tokens the model writes on, and scores 1 if its text matches `pattern`."""

    ids: list[int]
    span: Span
    tokens: tuple[int, int] | None
    edits: Sequence[Edit] = ()
    pattern: str = ""


@dataclass(frozen=True)
class Pair:
    """One prompt without the intervention and with it. Their spans hold the same tokens.

    `measure` is BEHAVIOUR or a report's name. A pair that `chooses` only helps to choose the layer.
    """

    measure: str
    item: str
    group: str
    chooses: bool
    off: Run
    on: Run
    about: dict[str, Any] = field(default_factory=dict)


class Intervention(ABC):
    name: str

    def __init__(self, study: Study[BypassSettings]) -> None:
        self.study, self.settings = study, study.settings

    @cached_property
    def prompter(self) -> Prompter:
        return self.study.prompter()

    @property
    def enters_at(self) -> int:
        """The layer at which the intervention enters. The state can only be undone after it."""
        return 0

    @property
    def written_tokens(self) -> int:
        """The most tokens to generate, in runs in which the model writes."""
        return 0

    @abstractmethod
    def describe(self) -> Any:
        """The items and settings that decide this intervention's numbers, as JSON."""

    @abstractmethod
    def pairs(self) -> list[Pair]:
        """The prompts with the intervention and without it. This must not need the weights."""

    @abstractmethod
    def bases(self, pairs: Sequence[Pair], layers: Sequence[int]) -> list[Bases]:
        """For each pair, the directions that span the state at each layer."""

    def prepare(self, pairs: Sequence[Pair]) -> Sequence[Pair]:
        """Complete the pairs with whatever needs the weights."""
        return pairs

    def model(self, *, on: bool) -> AbstractContextManager[Model]:
        return nullcontext(self.study.model)

    def outputs(self) -> list[str]:
        """Makes the files that the intervention keeps in the study's folder, and names them."""
        return []

    def choosing_half(self, groups: Sequence[str]) -> set[str]:
        names = sorted(set(groups))
        return set(self.study.rng("half", self.name).permutation(names)[: len(names) // 2].tolist())


def two_way_run(choice: Choice, start: int) -> Run:
    """Read where the two options first differ, so that the state can be undone on every token before."""
    first, second = choice.options
    shared = shared_length(first, second)
    ids = [*choice.ids, *first[:shared]]
    return Run(ids, (start, len(ids)), (first[shared], second[shared]))


def orthonormal(directions: np.ndarray) -> np.ndarray:
    """Rows that span the same space. A row that adds nothing to the others becomes zero."""
    _, lengths, rows = np.linalg.svd(directions, full_matrices=False)
    return rows * (lengths > 1e-5 * lengths.max(axis=-1, keepdims=True))[..., None]
