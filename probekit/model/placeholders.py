"""Private characters that pass through a chat template, and show where each message went.

A *pin* stands at an offset in a message's content. A *stand-in* hides a control token's spelling from the
template, so that the template cannot act on it, and so that it can be encoded as text afterwards.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from probekit.model.jobs import Span

_PIN, _STAND_IN = "\ue000{}:{}\ue001", "\ue002{}\ue001"
_PINS = re.compile("\ue000\\d+:\\d+\ue001")
_EITHER = re.compile("\ue000(\\d+):(\\d+)\ue001|\ue002(\\d+)\ue001")
_PRIVATE = ("\ue000", "\ue001", "\ue002")
# Stands in for no text at all, where a template would skip an empty turn.
NOTHING = _STAND_IN.format(0)


@dataclass(frozen=True)
class Restored:
    """`pins[message]` lists (offset in its content, place in `text`). `literals` is where the stand-ins were."""

    text: str
    pins: dict[int, list[tuple[int, int]]]
    literals: list[Span]


class Placeholders:
    def __init__(self, spellings: Iterable[str]) -> None:
        self._texts = ["", *sorted({*spellings, *_PRIVATE} - {""}, key=lambda text: (-len(text), text))]
        self._stand_ins = {text: _STAND_IN.format(number) for number, text in enumerate(self._texts)}
        self._pattern = re.compile("|".join(map(re.escape, self._texts[1:])))

    def hide(self, value: Any, *, but: Sequence[str] = ()) -> Any:
        """A text, or nested lists and mappings of texts, with stand-ins for all the spellings but these."""
        if isinstance(value, str):
            return self._pattern.sub(lambda hit: hit[0] if hit[0] in but else self._stand_ins[hit[0]], value)
        if isinstance(value, Mapping):
            return {key: self.hide(inner) for key, inner in value.items()}
        return [self.hide(inner) for inner in value] if isinstance(value, list) else value

    def pinned(
        self, content: str, message: int, offsets: Sequence[int], *, but: Sequence[str] = ()
    ) -> list[str]:
        """The content's stretches between the offsets, hidden, and a pin between each two."""
        parts = []
        for start, stop in pairwise([0, *offsets, len(content)]):
            parts += [_PIN.format(message, start), self.hide(content[start:stop], but=but)]
        return parts[1:]

    def restore(self, marked: str) -> Restored:
        text, done, pins, literals = "", 0, defaultdict(list), []
        for hit in _EITHER.finditer(marked):
            text, done = text + marked[done : hit.start()], hit.end()
            if hit[3] is None:
                pins[int(hit[1])].append((int(hit[2]), len(text)))
            elif (hidden := self._texts[int(hit[3])]) not in ("", *_PRIVATE):
                literals.append((len(text), len(text) + len(hidden)))
                text += hidden
            else:
                text += hidden
        return Restored(text + marked[done:], dict(pins), literals)


def without_pins(marked: str) -> str:
    return _PINS.sub("", marked)
