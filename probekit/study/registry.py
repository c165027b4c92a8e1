"""The kinds of study. A built-in one is a folder in `kinds` whose `kind.py` has a `KIND`, and a module in `plots`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from probekit.errors import ProbekitError, suggest

if TYPE_CHECKING:
    from probekit.study.study import Kind

KINDS = (
    "biofeedback",
    "neurofeedback-control",
    "belief",
    "steering",
    "metalinguistic",
    "self-prediction",
    "confidence",
    "mechanism",
    "bypass",
    "transfer",
    "custom",
)
# The users' own paradigms, by name.
PLUGGED_IN: dict[str, "Kind[Any, Any]"] = {}


def load_kind(kind: Any) -> "Kind[Any, Any]":
    if kind in KINDS:
        return import_module(f"probekit.kinds.{kind.replace('-', '_')}.kind").KIND
    if isinstance(kind, str) and kind in PLUGGED_IN:
        return PLUGGED_IN[kind]
    cause = "The setting `kind` is missing" if kind is None else f"There is no kind of study {kind!r}"
    raise ProbekitError(
        f"{cause}. {suggest(str(kind), [*KINDS, *PLUGGED_IN])} A paradigm of your own needs its file among the plugins."
    )
