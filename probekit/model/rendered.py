"""A conversation's text, and the place of every message in it."""

from dataclasses import dataclass, replace

from probekit.errors import ProbekitError
from probekit.model.jobs import Span


@dataclass(frozen=True)
class Place:
    """Where a content stands. `origin` is where its first character would, had the template kept all of it."""

    content: str
    start: int
    stop: int
    origin: int

    def moved(self, by: int) -> "Place":
        return Place(self.content, self.start + by, self.stop + by, self.origin + by)


@dataclass(frozen=True)
class Rendered:
    """`places` has None for a message that the template rewrote. `literals` spell control tokens, as text."""

    text: str
    places: list[Place | None]
    literals: list[Span]

    def up_to_last_content(self) -> "Rendered":
        """Cut after the last message's content, so that its last token cannot merge with the template's."""
        return replace(self, text=self.text[: self.locate(-1)[1]])

    def locate(self, message: int, span: Span | None = None) -> Span:
        """Where these characters of a message are."""
        if place := self.places[message]:
            if span is None:
                return place.start, place.stop
            start, stop = max(place.start, place.origin + span[0]), min(place.stop, place.origin + span[1])
            if (
                start >= stop
                or self.text[start:stop] == place.content[start - place.origin : stop - place.origin]
            ):
                return start, stop
        raise ProbekitError(
            f"The model's chat template rewrites message {message % len(self.places) + 1}, so the part of it "
            "to read or steer cannot be found. Choose a part that the template keeps."
        )
