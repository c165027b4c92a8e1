"""The kinds of study. Each is a folder here whose `kind.py` has a `KIND`, and a module in `plots`."""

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


def module_name(kind: Any) -> str:
    if kind not in KINDS:
        cause = "The setting `kind` is missing" if kind is None else f"There is no kind of study {kind!r}"
        raise ProbekitError(f"{cause}. {suggest(str(kind), KINDS)}")
    return kind.replace("-", "_")


def load_kind(kind: Any) -> "Kind[Any, Any]":
    return import_module(f"probekit.kinds.{module_name(kind)}.kind").KIND
