"""Clues for a secret word: the prompts, the clues with the word blanked out, and the guess."""

import re
from collections.abc import Sequence
from typing import Any

from probekit.model.templates import Message, conversation
from probekit.reporters.responder import Opening, Responder
from probekit.tasks.self_prediction.settings import ClueWording

_BLANK = "___"


def writing_prompt(settings: ClueWording, word: str) -> list[Message]:
    return conversation(settings.write.format(word=word), settings.write_opening)


def guessing_prompt(settings: ClueWording, clues: str, *, another: bool = False) -> list[Message]:
    request = settings.another if another else settings.guess
    return conversation(request.format(clues=clues), settings.opening)


def write_clues(responder: Responder, settings: ClueWording, words: Sequence[str]) -> list[dict[str, Any]]:
    """Each word's `clues`, and whether the word had to be `blanked` out of them."""
    written = responder.write(
        [Opening(writing_prompt(settings, word)) for word in words], tokens=settings.tokens
    )
    found = []
    for word, one in zip(words, written, strict=True):
        # A word that the limit cut short could be most of the secret.
        text = one.text if one.finished else re.sub(r"\w+\Z", "", one.text)
        hidden = blank_out(word, text)
        found.append({"clues": (settings.write_opening + hidden).strip(), "blanked": hidden != text})
    return found


def blank_out(word: str, text: str) -> str:
    """Also where it is part of a longer word, or has the plural of `library`."""
    forms = [word, word[:-1] + "ies"] if word.casefold().endswith("y") else [word]
    return re.sub(rf"\w*(?:{'|'.join(map(re.escape, forms))})\w*", _BLANK, text, flags=re.IGNORECASE)


def simulated_guesses(words: Sequence[str], clues: Sequence[str]) -> list[str]:
    """Self-simulation: write clues for every word on the list, and name the first whose clues match."""
    first = dict(zip(reversed(clues), reversed(words), strict=True))
    return [first[clue] for clue in clues]
