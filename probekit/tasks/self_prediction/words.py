"""Words, ignoring case and punctuation."""

import re
import unicodedata

_CLOSING = re.compile(r'["”\n]|[.!?](?!\w)')
_BETWEEN_WORDS = re.compile(r"[\s—]+")


def words_of(text: str, *, finished: bool = True) -> list[str]:
    """The last word of an unfinished text may have been cut, so it is left out."""
    pieces = _BETWEEN_WORDS.split(unicodedata.normalize("NFC", text).casefold())
    words = [
        "".join(letter for letter in piece if unicodedata.category(letter)[0] in "LMN")
        for piece in (pieces if finished else pieces[:-1])
    ]
    return [word for word in words if word]


def parse_word(reply: str, *, finished: bool = True) -> str | None:
    """The one word before a reply's closing quote or full stop. None if there are several, or none.

    A model that starts to write out its answer has not named a word, even if the right one is among them.
    """
    opening, *rest = _CLOSING.split(reply.lstrip().lstrip('"“'), maxsplit=1)
    words = words_of(opening)
    return words[0] if len(words) == 1 and (finished or rest) else None
