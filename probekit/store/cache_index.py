"""One process's view of which shard holds which row, kept in step with the folder by listing it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from probekit.errors import ProbekitError
from probekit.store.cache_folders import SHARD, file_names, set_aside
from probekit.store.shard import DamagedShard, ShardFile, VanishedShard, key_index, open_shard

# A shard, rows of it in ascending order, and the places in the request that they answer.
_Part = tuple[ShardFile, np.ndarray, np.ndarray]


class MissingRows(ProbekitError):
    """No intact shard holds some of the rows that were asked for. Compute them, then read again."""


class _Group:
    """Shards that hold the same layers, searched as one."""

    def __init__(self, shards: list[ShardFile]) -> None:
        self.shards = shards

    @cached_property
    def _first_positions(self) -> pd.Series:
        index = key_index(np.concatenate([shard.keys for shard in self.shards]))
        positions = pd.Series(np.arange(len(index)), index)
        return positions if index.is_unique else positions[~index.duplicated()]

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The first position of each key among all the shards' rows, or -1."""
        return self._first_positions.reindex(key_index(keys), fill_value=-1).to_numpy()

    def split(self, positions: np.ndarray, places: np.ndarray) -> Iterator[_Part]:
        """Divide positions from `find` among the shards that hold them."""
        if (positions[1:] < positions[:-1]).any():
            # Sorting both as one integer is several times faster than `argsort`.
            bits = int(places.max()).bit_length()
            pairs = np.sort(positions << bits | places)
            positions, places = pairs >> bits, pairs & ((1 << bits) - 1)
        starts = np.cumsum([0, *(len(shard.keys) for shard in self.shards)])
        edges = positions.searchsorted(starts).tolist()
        for shard, start, low, high in zip(self.shards, starts, edges, edges[1:], strict=False):
            if low < high:
                yield shard, positions[low:high] - start, places[low:high]


class Index:
    """Keys are (rows, 2) uint64 arrays throughout. Every call sees the folders as they are then."""

    def __init__(self, folders: Callable[[], list[Path]]) -> None:
        self._folders = folders
        self._shards: dict[tuple[Path, str], ShardFile] = {}
        self._groups: dict[tuple[int, ...], _Group] = {}
        # Remembered because a read-only folder does not let us set them aside.
        self._damaged: set[Path] = set()

    def shards(self) -> list[ShardFile]:
        self._refresh()
        return list(self._shards.values())

    def present(self, keys: np.ndarray, layers: Sequence[int]) -> np.ndarray:
        self._refresh()
        present = np.zeros((len(keys), len(layers)), bool)
        for held, group in self._groups.items():
            columns = np.isin(layers, held)
            if columns.any():
                present |= (group.find(keys) >= 0)[:, None] & columns
        return present

    def read_pooled(self, keys: np.ndarray, layer: int) -> np.ndarray:
        self._refresh()
        out = np.empty((len(keys), self._width(layer)), np.float32)
        self._serve(keys, layer, lambda shard, rows, places: shard.copy_vectors(layer, rows, out, places))
        return out

    def read_tokens(self, keys: np.ndarray, layer: int) -> list[np.ndarray]:
        self._refresh()
        out: dict[int, np.ndarray] = {}

        def copy(shard: ShardFile, rows: np.ndarray, places: np.ndarray) -> None:
            starts, lengths = shard.token_ranges(rows)
            ends = np.cumsum(lengths)
            sources = np.arange(ends[-1]) + np.repeat(starts - (ends - lengths), lengths)
            # Already in order, unless a key is repeated.
            order = np.argsort(sources, kind="stable")
            vectors = np.empty((len(sources), shard.layers[layer].width), np.float32)
            shard.copy_vectors(layer, sources[order], vectors, order)
            out.update(zip(places.tolist(), np.split(vectors, ends[:-1]), strict=True))

        self._serve(keys, layer, copy)
        return [out[place] for place in range(len(keys))]

    def _serve(
        self, keys: np.ndarray, layer: int, copy: Callable[[ShardFile, np.ndarray, np.ndarray], None]
    ) -> None:
        """Call `copy` until each key is answered, turning to other shards where one fails."""
        pending, vanished = np.arange(len(keys)), set()
        while True:
            failed = []
            for shard, rows, places in self._locate(keys, pending, layer):
                try:
                    copy(shard, rows, places)
                    continue
                except DamagedShard as damage:
                    self._reject(shard.path, damage)
                except VanishedShard as error:
                    if shard.path in vanished:
                        raise ProbekitError(
                            f"{shard.path} is listed but cannot be read. Check its file system and run again."
                        ) from error
                    vanished.add(shard.path)
                del self._shards[shard.path.parent, shard.path.name]
                failed.append(places)
            if not failed:
                return
            pending = np.sort(np.concatenate(failed))
            self._refresh()

    def _locate(self, keys: np.ndarray, pending: np.ndarray, layer: int) -> list[_Part]:
        parts: list[_Part] = []
        for held, group in self._groups.items():
            if layer in held and len(pending):
                positions = group.find(keys if len(pending) == len(keys) else keys[pending])
                found = positions >= 0
                parts += group.split(positions[found], pending[found])
                pending = pending[~found]
        if len(pending):
            raise MissingRows(
                f"The cache has no intact copy of layer {layer} for {len(pending):,} of {len(keys):,} rows. "
                "Run the extraction again to compute them."
            )
        return parts

    def _width(self, layer: int) -> int:
        widths = {shard.layers[layer].width for shard in self._shards.values() if layer in shard.layers}
        if len(widths) > 1:
            raise ProbekitError(
                f"Layer {layer} is stored with the widths {sorted(widths)} in {self._folders()[0]}, so two "
                "models share one recipe. Delete it with `probekit cache remove`."
            )
        return max(widths, default=0)

    def _refresh(self) -> None:
        # A listing is not a snapshot: beside a compaction it can miss both a merged shard and its sources.
        # The merged shard is in place before its sources go, so the next listing shows it.
        self._load(self._list())
        tried: set[tuple[Path, str]] = set()
        while True:
            listed = self._list()
            vanished = self._load(listed - tried)
            if not vanished:
                break
            tried |= vanished
        self._shards = {name: shard for name, shard in self._shards.items() if name in listed}
        self._regroup()

    def _list(self) -> set[tuple[Path, str]]:
        return {(folder, name) for folder in self._folders() for name in file_names(folder, SHARD)}

    def _load(self, listed: set[tuple[Path, str]]) -> set[tuple[Path, str]]:
        """Open the shards that are new to us, and return those that have gone in the meantime."""
        vanished = set()
        for folder, name in listed - self._shards.keys():
            path = folder / name
            if path in self._damaged:
                continue
            try:
                self._shards[folder, name] = open_shard(path)
            except DamagedShard as damage:
                self._reject(path, damage)
            except VanishedShard:
                vanished.add((folder, name))
        return vanished

    def _reject(self, path: Path, damage: DamagedShard) -> None:
        self._damaged.add(path)
        set_aside(path, str(damage))

    def _regroup(self) -> None:
        """Group the shards by their layers. A group that has not changed keeps its key index."""
        self._shards = dict(sorted(self._shards.items(), key=lambda item: item[0][1]))
        members = defaultdict(list)
        for shard in self._shards.values():
            members[tuple(sorted(shard.layers))].append(shard)
        old = self._groups
        self._groups = {
            held: old[held] if held in old and old[held].shards == shards else _Group(shards)
            for held, shards in members.items()
        }
