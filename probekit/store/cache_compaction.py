"""Merging a folder's small and overlapping shards.

One rule makes this safe without a lock: a shard is deleted only after this very process has put all its rows
and layers into new shards. So a kill, or a second compaction, can leave spare copies but never lose one.
"""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from probekit.errors import ProbekitError
from probekit.progress import progress
from probekit.store.cache_index import Index, MissingRows
from probekit.store.shard import KEY_BYTES, ShardFile, key_index
from probekit.store.shard_writing import write_shard

log = logging.getLogger(__name__)

# A merged shard is held in memory, as float32, while it is written.
MERGED_BYTES = 256 << 20


class _Merge(NamedTuple):
    keys: np.ndarray
    layers: list[int]
    replaces: list[ShardFile]  # the shards that are spare once this merge and the earlier ones are written


def compact_folder(folder: Path) -> None:
    index = Index(lambda: [folder])
    while True:
        shards = [shard for shard in index.shards() if not shard.path.is_symlink()]
        if not shards:
            return
        merges = _plan(shards)
        try:
            with progress(f"Compacting {folder.name}", len(merges)) as advance:
                for merge in merges:
                    _write(merge, index, like=shards[0])
                    if not _delete(merge.replaces):
                        log.warning("Another process is compacting %s. Run again when it has ended.", folder)
                        return
                    advance(1)
        except MissingRows:
            continue  # a shard proved damaged, or was removed: plan again without it
        return


def _plan(shards: list[ShardFile]) -> list[_Merge]:
    """New shards that hold each row of the loose shards once, with every layer that it has anywhere."""
    keys = np.concatenate([shard.keys for shard in shards])
    # From here on a row is known by the first position of its key in `keys`.
    codes, _ = key_index(keys).factorize()
    _, first_positions = np.unique(codes, return_index=True)
    identities = first_positions[codes]
    copies = np.bincount(identities)
    ends = np.cumsum([len(shard.keys) for shard in shards])
    rows_of = dict(zip(shards, np.split(identities, ends[:-1]), strict=True))
    overlapping = {shard for shard, rows in rows_of.items() if copies[rows].max() > 1}
    loose = {
        shard: rows
        for shard, rows in rows_of.items()
        if shard in overlapping or _float32_bytes(shard) < MERGED_BYTES // 2
    }

    layer_sets, set_of_row = _layer_sets(loose, len(keys))
    rows_with = np.bincount(set_of_row)
    for shard, rows in list(loose.items()):
        if shard not in overlapping and rows_with[set_of_row[rows[0]]] == len(rows):
            del loose[shard]  # there is nothing to merge it with
            set_of_row[rows] = 0

    widths = {layer: dataset.width for shard in loose for layer, dataset in shard.layers.items()}
    lengths = np.concatenate([shard.token_ranges(np.arange(len(shard.keys)))[1] for shard in shards])
    pieces = []
    for number in np.unique(set_of_row[set_of_row > 0]):
        rows, layers = np.flatnonzero(set_of_row == number), sorted(layer_sets[number])
        sizes = KEY_BYTES + 4 * sum(widths[layer] for layer in layers) * lengths[rows]
        cuts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // MERGED_BYTES)) + 1
        pieces += [(piece, layers) for piece in np.split(rows, cuts)]

    # In the order of the old shards, so that these go as the new ones come and little disk is needed.
    pieces.sort(key=lambda piece: piece[0][0])
    merges: list[_Merge] = []
    merge_of_row = np.zeros(len(keys), np.int64)
    for rows, layers in pieces:
        merge_of_row[rows] = len(merges)
        merges.append(_Merge(keys[rows], layers, []))
    for shard, rows in loose.items():
        merges[merge_of_row[rows].max()].replaces.append(shard)
    return merges


def _layer_sets(rows_of: dict[ShardFile, np.ndarray], n_rows: int) -> tuple[list[frozenset[int]], np.ndarray]:
    """Sets of layers, the empty one first, and which of them each row has in all these shards together."""
    layer_sets: list[frozenset[int]] = [frozenset()]
    set_of_row = np.zeros(n_rows, np.int64)
    for shard, rows in rows_of.items():
        before = set_of_row[rows]
        for number in np.unique(before):
            joined = layer_sets[number].union(shard.layers)
            if joined not in layer_sets:
                layer_sets.append(joined)
            set_of_row[rows[before == number]] = layer_sets.index(joined)
    return layer_sets, set_of_row


def _float32_bytes(shard: ShardFile) -> int:
    return shard.keys.nbytes + sum(4 * dataset.length * dataset.width for dataset in shard.layers.values())


def _write(merge: _Merge, index: Index, *, like: ShardFile) -> None:
    folder, layers, lengths = like.path.parent, {}, None
    for layer in merge.layers:
        if like.offsets is None:
            layers[layer] = index.read_pooled(merge.keys, layer)
            continue
        rows = index.read_tokens(merge.keys, layer)
        counts = np.array([len(row) for row in rows])
        if lengths is not None and (counts != lengths).any():
            raise ProbekitError(
                f"A row in {folder} has more tokens in one layer than in another, so it cannot be merged. "
                "Delete the cache with `probekit cache remove`."
            )
        layers[layer], lengths = np.concatenate(rows), counts
    write_shard(folder, like.recipe, merge.keys, layers, lengths)


def _delete(shards: list[ShardFile]) -> bool:
    """Delete the shards' files. Return False if some were gone already."""
    all_were_there = True
    for shard in shards:
        try:
            shard.path.unlink()
        except FileNotFoundError:
            all_were_there = False
    return all_were_there
