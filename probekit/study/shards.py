"""One share of a job array's work."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from probekit.errors import ProbekitError

T = TypeVar("T")


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip())
        if not match or int(match[1]) >= int(match[2]):
            raise ProbekitError(f"A shard is I/N with I from 0 to N-1, such as 0/4, not {text!r}.")
        return cls(int(match[1]), int(match[2]))

    def of(self, work: Sequence[T]) -> Sequence[T]:
        """A stretch of neighbours, since neighbours in a sorted list share the most tokens."""
        return work[len(work) * self.index // self.count : len(work) * (self.index + 1) // self.count]


WHOLE = Shard()
