"""Listing, verifying, compacting and removing caches. `names` picks folders; with none, all are meant."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from probekit.errors import ProbekitError, suggest
from probekit.progress import progress
from probekit.store import cache_folders
from probekit.store.cache_compaction import compact_folder
from probekit.store.cache_folders import SET_ASIDE, SHARD, TEMPORARY, deletable_files, file_names
from probekit.store.shard import DamagedShard, VanishedShard, key_index, open_shard

log = logging.getLogger(__name__)

_KINDS = SHARD, SET_ASIDE, TEMPORARY


@dataclass(frozen=True)
class Summary:
    name: str
    path: str
    recipe: dict[str, Any] | None
    rows: int
    layers: list[int]  # each is stored for at least one row
    shards: int
    set_aside: int
    bytes: int
    problems: list[str]


@dataclass(frozen=True)
class Verification:
    name: str
    intact: int
    damaged: dict[str, str]  # file name: what is wrong with it
    set_aside_earlier: int


@dataclass(frozen=True)
class Compaction:
    name: str
    shards_before: int
    shards_after: int
    bytes_before: int
    bytes_after: int


@dataclass(frozen=True)
class Removal:
    name: str
    files: int
    bytes: int
    kept: list[str]


def list_caches(root: Path, names: Sequence[str] = ()) -> list[Summary]:
    """Describe each folder from its shards' headers and keys. Changes nothing."""
    return [_summarise(folder) for folder in _select(root, names)]


def verify_caches(root: Path, names: Sequence[str] = ()) -> list[Verification]:
    """Check every byte of every shard, and set the damaged ones aside."""
    return [_verify(folder) for folder in _select(root, names)]


def compact_caches(root: Path, names: Sequence[str] = ()) -> list[Compaction]:
    """Merge small shards, drop repeated rows, and delete what killed writers left."""
    results = []
    for folder in _without_links(_select(root, names)):
        shards, size = len(file_names(folder, SHARD)), _size(folder)
        cache_folders.remove_stale_temporaries(folder)
        compact_folder(folder)
        results.append(Compaction(folder.name, shards, len(file_names(folder, SHARD)), size, _size(folder)))
    return results


def remove_caches(root: Path, names: Sequence[str], *, damaged_only: bool = False) -> list[Removal]:
    """Delete the files that probekit wrote, and each folder that this leaves empty."""
    results = []
    for folder in _without_links(_select(root, names)):
        paths = [
            path
            for kind in ([SET_ASIDE] if damaged_only else _KINDS)
            for path in deletable_files(folder, kind)
        ]
        size = sum(map(_file_size, paths))
        for path in paths:
            path.unlink(missing_ok=True)
        kept = []
        try:
            folder.rmdir()
        except OSError:
            kept = [] if damaged_only else sorted(path.name for path in folder.glob("*"))
        results.append(Removal(folder.name, len(paths), size, kept))
    return results


def _select(root: Path, names: Sequence[str]) -> list[Path]:
    """The folders that hold files of ours, picked by name, digest or path."""
    root = cache_folders.checked_root(root)
    folders = [
        folder
        for folder in cache_folders.recipe_folders(root)
        if any(file_names(folder, kind) for kind in _KINDS)
    ]
    if not folders and file_names(root, SHARD):
        raise ProbekitError(f"{root} is one recipe's folder. Give --cache-dir the folder above it.")
    chosen = []
    for name in names:
        matches = [
            folder
            for folder in folders
            if name in (folder.name, cache_folders.folder_digest(folder)) or Path(name).absolute() == folder
        ]
        if not matches:
            choices = [folder.name for folder in folders]
            advice = suggest(name, choices) if choices else "It holds none: check --cache-dir."
            raise ProbekitError(f"There is no cache {name!r} in {root}. {advice}")
        chosen += matches
    return list(dict.fromkeys(chosen)) if names else folders


def _without_links(folders: list[Path]) -> list[Path]:
    for link in filter(Path.is_symlink, folders):
        log.warning(
            "%s is a symbolic link, and was left alone. To change what it points to, use --cache-dir %s",
            link,
            link.resolve().parent,
        )
    return [folder for folder in folders if not folder.is_symlink()]


def _summarise(folder: Path) -> Summary:
    shards, problems = [], []
    for name in file_names(folder, SHARD):
        try:
            shards.append(open_shard(folder / name))
        except VanishedShard:
            continue
        except DamagedShard as damage:
            problems.append(f"{folder / name} is damaged: {damage}. Run `probekit cache verify`.")
        except ProbekitError as error:
            problems.append(str(error))
    rows = 0
    if shards:
        keys = np.concatenate([shard.keys for shard in shards])
        rows = len(key_index(keys).unique())
    return Summary(
        name=folder.name,
        path=str(folder),
        recipe=json.loads(shards[0].recipe) if shards else None,
        rows=rows,
        layers=sorted({layer for shard in shards for layer in shard.layers}),
        shards=len(shards) + len(problems),
        set_aside=len(file_names(folder, SET_ASIDE)),
        bytes=_size(folder),
        problems=problems,
    )


def _verify(folder: Path) -> Verification:
    names, earlier = file_names(folder, SHARD), len(file_names(folder, SET_ASIDE))
    intact, damaged = 0, {}
    with progress(f"Verifying {folder.name}", len(names)) as advance:
        for name in names:
            try:
                with suppress(VanishedShard):
                    open_shard(folder / name).verify()
                    intact += 1
            except DamagedShard as damage:
                damaged[name] = str(damage)
                cache_folders.set_aside(folder / name, str(damage))
            advance(1)
    return Verification(folder.name, intact, damaged, earlier)


def _size(folder: Path) -> int:
    return sum(_file_size(folder / name) for kind in _KINDS for name in file_names(folder, kind))


def _file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
