"""Loads the user's own code, and identifies it, so that editing it puts its results out of date."""

import inspect
import logging
import sys
import uuid
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from probekit.errors import ProbekitError
from probekit.seeds import digest

log = logging.getLogger(__name__)

ENTRY_POINTS = "probekit.plugins"


def load_plugins(folder: Path, files: Any) -> None:
    """Installed plug-ins, and then the study's `plugins`. Their decorators register what they define."""
    if not isinstance(files, list) or not all(
        isinstance(name, str) and name.endswith(".py") for name in files
    ):
        raise ProbekitError(
            f'plugins cannot be {files!r}: give a list of Python files, such as ["my_file.py"].'
        )
    for entry in entry_points(group=ENTRY_POINTS):
        log.info("Loading the installed plug-in %s (%s).", entry.name, entry.value)
        entry.load()
    for name in files:
        _run_file((folder / Path(name).expanduser()).resolve())


def code_digest(code: Any) -> str:
    """Of the whole file that defines a function or class, since it may call anything there."""
    try:
        path = Path(inspect.getfile(code))
        return digest(path.read_bytes().hex() if path.is_file() else inspect.getsource(code))
    except (OSError, TypeError):
        # Code without a source cannot be told from an edit of it, so its results are never reused.
        return uuid.uuid4().hex


def _run_file(path: Path) -> None:
    """Afresh each time, and never from stale bytecode. The module's name is the file's, as for a classifier in it."""
    if not path.is_file():
        raise ProbekitError(
            f"There is no plug-in {path}. A path in `plugins` is relative to the study's folder."
        )
    known = vars(sys.modules[path.stem]) if path.stem in sys.modules else None
    if known and "__plugin__" not in known and Path(known.get("__file__") or "").resolve() != path:
        raise ProbekitError(f"The plug-in {path.name} has the name of another module. Rename it.")
    log.info("Loading the plug-in %s.", path)
    module = sys.modules[path.stem] = ModuleType(path.stem)
    vars(module).update(__file__=str(path), __plugin__=True)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
