"""What a cell's observers could know, which bounds what beating them shows."""

import re
from collections.abc import Iterable

ENCODER = "encoder"
# probekit's own observers that know no language beyond the words of the rows that they were fitted on.
_WORD_LEVEL = {
    "majority": "the commonest label",
    "length": "a probe on the text's length",
    "tfidf": "a probe on the words",
    "tfidf with the answer": "a probe on the words and the answer",
    "layer0": "a probe on the input embeddings",
    "entities": "a probe on the entities' embeddings",
    "manipulation": "a probe on the kind of manipulation",
    "topic": "a probe on the topic",
    "prompt reader": "a perfect reader of the prompt",
}


def kind_of_rivals(observers: Iterable[str]) -> str:
    """`word-level`, `pretrained` or `supplied`, from the observers' names."""
    others = {_without_budget(name) for name in observers} - _WORD_LEVEL.keys()
    return "pretrained" if any(map(is_encoder, others)) else "supplied" if others else "word-level"


def rival_in_words(name: str) -> str:
    name = _without_budget(name)
    if is_encoder(name):
        return "a probe on a sentence encoder" if name == ENCODER else f"a probe on sentence {name}"
    return _WORD_LEVEL.get(name, f'"{name}"')


def is_encoder(name: str) -> bool:
    return re.fullmatch(rf"{ENCODER}( \d+)?", _without_budget(name)) is not None


def _without_budget(name: str) -> str:
    return name.removesuffix(" (matched)").removesuffix(" (full)")
