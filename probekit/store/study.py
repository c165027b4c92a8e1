"""A study's folder: its files, the manifests of its steps, and the parts of unfinished ones.

docs/studies.md gives the layout.
"""

import glob
import hashlib
import json
import os
import tomllib
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from probekit.errors import ProbekitError
from probekit.seeds import digest
from probekit.store.atomic import TEMPORARY_SUFFIX, write_text
from probekit.store.tables import read_table

FORMAT_VERSION = 1
PLAN = "steps/plan.json"
PROVENANCE = "provenance.json"
# What a plug-in's paradigm says of itself, so that its study can be judged and drawn without its code.
PARADIGM = "paradigm.json"


@dataclass(frozen=True)
class Manifest:
    """Written last by a step. `inputs` and `outputs` hold digests, of earlier steps and of files."""

    settings: Any
    sources: Any
    step_version: int
    inputs: dict[str, str]
    outputs: dict[str, str]
    results: dict[str, str]
    libraries: dict[str, str]


def precision_file(identity: Mapping[str, Any]) -> str:
    """Where a study records the dtype that it first loaded a model in."""
    keys = ("model", "tokenizer", "dtype", "adapter", "engine", "think_block")
    return f"precision/{digest({key: identity[key] for key in keys if key in identity})[:16]}.json"


class StudyFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.settings_path = self.path / "study.toml"

    def read_settings(self) -> dict[str, Any]:
        if not self.settings_path.is_file():
            raise ProbekitError(
                f"{self.path} is not a study: it has no study.toml. "
                "Make one with `probekit init KIND DIR` or `probekit audit`."
            )
        try:
            settings = tomllib.loads(self.settings_path.read_text(encoding="utf-8-sig"))
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise ProbekitError(
                f"{self.settings_path} is not valid TOML in UTF-8: {error}. Correct it."
            ) from error
        _check_version(settings.get("version", FORMAT_VERSION), self.settings_path)
        return settings

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def writable(self, name: str) -> Path:
        """The path of a file that the study writes. Users keep their data here too, under any name."""
        path = self.path / name
        if path.resolve() in self._inputs:
            raise ProbekitError(
                f"{path} is named in study.toml, and the study would overwrite it with a file of its own. "
                "Rename it in both places, and run again: finished work is kept."
            )
        return path

    @cached_property
    def _inputs(self) -> set[Path]:
        """The files that any text in study.toml names, or matches with a star."""
        texts = _texts(self.read_settings()) if self.settings_path.is_file() else ()
        names = [str(self.path / os.path.expanduser(text)) for text in texts if text.isprintable()]  # noqa: PTH111
        patterns = ("*".join(map(glob.escape, name.split("*"))) for name in names)
        return {Path(found).resolve() for pattern in patterns for found in glob.glob(pattern)}  # noqa: PTH207

    def read_table(self, name: str) -> pd.DataFrame:
        return read_table(self.path / name)

    def read_json(self, name: str) -> Any:
        """What `write_json` was given, or None if the file is absent or unreadable, so that it is made again."""
        try:
            document = json.loads((self.path / name).read_bytes())
            version, content = document["version"], document["content"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None
        _check_version(version, self.path / name)
        return content

    def write_json(self, name: str, content: Any) -> None:
        write_text(self.writable(name), json.dumps({"version": FORMAT_VERSION, "content": content}) + "\n")

    def claim_json(self, name: str, content: Any) -> Any:
        """Write the file unless it is there, and return what it holds. Of several processes, the first decides."""
        path, draft = self.writable(name), f"{name}.{uuid.uuid4().hex}{TEMPORARY_SUFFIX}"
        self.write_json(draft, content)
        try:
            path.hardlink_to(self.path / draft)
        except OSError:
            if not path.exists():  # a file system without hard links
                (self.path / draft).replace(path)
        self.remove(draft)
        if (found := self.read_json(name)) is None:
            raise ProbekitError(f"{path} cannot be read. Restore it, or remove it with steps/ and parts/.")
        return found

    def manifest(self, step: str) -> Manifest | None:
        content = self.read_json(f"steps/{step}.json")
        return None if content is None else Manifest(**content)

    def update_json(self, name: str, content: Any) -> None:
        """Writes only a change, so that a finished study can also be judged where its folder is read-only."""
        if self.read_json(name) != content:
            self.write_json(name, content)

    def write_manifest(self, step: str, manifest: Manifest) -> None:
        self.write_json(f"steps/{step}.json", asdict(manifest))

    def file_digest(self, name: str) -> str | None:
        if not self.has(name):
            return None
        with (self.path / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def is_intact(self, outputs: Mapping[str, str]) -> bool:
        return all(self.file_digest(name) == expected for name, expected in outputs.items())

    def remove(self, name: str) -> None:
        """Remove a file that a manifest names. A manifest from elsewhere cannot point outside the study."""
        path = self.path / name
        if path.resolve().is_relative_to(self.path.resolve()) and path.resolve() not in self._inputs:
            path.unlink(missing_ok=True)


def _texts(value: Any) -> Iterator[str]:
    """The texts in a TOML value that end as a file's name does."""
    if isinstance(value, str) and Path(value).suffix[1:].isalnum():
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)


def _check_version(version: Any, path: Path) -> None:
    if version != FORMAT_VERSION:
        raise ProbekitError(
            f"{path} has the format version {version!r}, and this probekit reads version {FORMAT_VERSION}. "
            "Upgrade probekit."
        )
