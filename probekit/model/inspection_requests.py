"""What `inspect` is asked to do, and what it gives back. Block k is the one whose output is layer k."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import entr

from probekit.errors import ProbekitError
from probekit.model.jobs import Edit, shared_length
from probekit.model.prompts import Choice


@dataclass(frozen=True)
class Component:
    """An attention head of block `layer`, counted from 0; or with no head, that block's MLP."""

    layer: int
    head: int | None = None

    def __str__(self) -> str:
        return f"MLP {self.layer}" if self.head is None else f"head {self.layer}.{self.head}"


@dataclass(frozen=True)
class InspectionRequest:
    """One sequence, of which the `last` tokens are inspected. `tokens` are candidates for the next one.

    An ablation replaces a component's output on those tokens, by (size,) or (last, size) values. A patch
    replaces the very last token's attention in a block, by (heads, len(ids)) weights.
    """

    ids: Sequence[int]
    tokens: Sequence[int]
    last: int = 1
    edits: Sequence[Edit] = ()
    ablations: Mapping[Component, np.ndarray] = field(default_factory=dict)
    patches: Mapping[int, np.ndarray] = field(default_factory=dict)

    @classmethod
    def at_parting(cls, choice: Choice, *, last: int = 1) -> "InspectionRequest":
        """A request for the first position at which the options differ, with each option's token there."""
        shared = shared_length(*choice.options)
        tokens = [option[shared] for option in choice.options]
        if len(set(tokens)) < len(tokens):
            raise ProbekitError(
                "Some answers start with the same token, so no one position decides between them. "
                "Choose other words."
            )
        return cls([*choice.ids, *choice.options[0][:shared]], tokens, last)


@dataclass(frozen=True)
class Inspection:
    """Reads see the edits, ablations and patches. What was not asked for is empty. Row k-1 is block k."""

    # (tokens,)
    logprobs: np.ndarray
    # (blocks, heads, len(ids)): where the very last token attends
    attention: np.ndarray
    # (blocks, last, heads, head size): before the output projection
    heads: np.ndarray
    # (blocks, last, width)
    mlps: np.ndarray
    # (blocks + 1, tokens): the log-probabilities if each layer, from 0, were the last
    lens: np.ndarray

    @property
    def entropy(self) -> np.ndarray:
        """(blocks, heads), in nats."""
        return entr(self.attention).sum(axis=-1)
