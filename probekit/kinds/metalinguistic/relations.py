"""How two models are related: as study.toml says, or else as their names suggest."""

import re
from collections.abc import Callable, Sequence

from probekit.errors import ProbekitError, suggest
from probekit.kinds.metalinguistic.settings import RelativeSettings
from probekit.stats.similarity import KINDS, SELF

_SEED = re.compile(r"[-_ @]seed[-_]?\d+")
_TUNED = re.compile(r"[-_ ](instruct|it|chat)(?![a-z])")
_BASE = re.compile(r"[-_ ](base|pt)(?![a-z])")


def pair_kinds(names: Sequence[str], settings: RelativeSettings) -> dict[tuple[str, str], str]:
    """The closest relation of every ordered pair."""
    rules: dict[str, Callable[[str, str], bool]] = {
        "seed_variants": lambda a, b: _SEED.sub("", a) == _SEED.sub("", b),
        "base_instruct": _is_tuned_from_base,
        "families": lambda a, b: _family(a) == _family(b) != "",
    }
    for key in rules:
        for name in (
            name for related in getattr(settings, key) or () for name in related if name not in names
        ):
            raise ProbekitError(
                f"observers.{key} names {name!r}, which is not in the study. {suggest(name, names)}"
            )

    def is_related(key: str, a: str, b: str) -> bool:
        sets = getattr(settings, key)
        return (
            rules[key](a.lower(), b.lower())
            if sets is None
            else any({a, b} <= set(related) for related in sets)
        )

    def kind(a: str, b: str) -> str:
        return KINDS[[*(is_related(key, a, b) for key in rules), True].index(True)]

    return {(a, b): SELF if a == b else kind(a, b) for a in names for b in names}


def _is_tuned_from_base(a: str, b: str) -> bool:
    stems = {_BASE.sub("", _TUNED.sub("", name)) for name in (a, b)}
    return len(stems) == 1 and bool(_TUNED.search(a)) != bool(_TUNED.search(b))


def _family(name: str) -> str:
    return re.split(r"[^a-z]", re.sub(r"^(distil|meta-)", "", name))[0]
