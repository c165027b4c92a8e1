"""Reading one shard: an HDF5 file whose user block lists the place and checksums of every dataset.

Rows are served from that list alone. The HDF5 library can crash or hang on damaged metadata, so it never
parses a shard here.
"""

import errno
import json
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from xxhash import xxh3_64, xxh3_64_digest, xxh3_64_hexdigest

from probekit import __version__
from probekit.errors import ProbekitError
from probekit.store.cache_folders import folder_digest, recipe_digest

FORMAT_VERSION = 1
KEY_BYTES = 16
CHECKSUM_DIGITS = 16

# Every format version starts with these two, so that any release can tell "newer" from "damaged".
MAGIC = b"probekit"
PREAMBLE = struct.Struct("<8s8s")  # the magic; the checksum of the rest of the user block
VERSION_AND_LENGTH = struct.Struct("<II")  # the format version; the length of the user block

# NumPy has no bfloat16: it is the upper half of a float32.
DTYPES = {"float32": "<f4", "float16": "<f2", "bfloat16": "<u2", "int64": "<i8", "uint8": "u1"}


class DamagedShard(Exception):
    """The file's bytes are not those that were written."""


class VanishedShard(Exception):
    """The file was there when the folder was listed, and has since been merged or removed."""


class NewerFormat(ProbekitError):
    """A later release wrote this shard."""


class Dataset(NamedTuple):
    """A contiguous (length, width) array in the file, with one checksum per `block_length` vectors."""

    start: int
    dtype: str
    length: int
    width: int
    block_length: int
    checksums: str


@dataclass(frozen=True, eq=False)
class ShardFile:
    path: Path
    recipe: str
    keys: np.ndarray  # (rows, 2) uint64
    offsets: np.ndarray | None  # for per-token rows: row i is the vectors offsets[i]:offsets[i + 1]
    layers: dict[int, Dataset]
    size: int
    body_start: int
    body_checksum: str

    def token_ranges(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first vector and the number of vectors of each of these rows."""
        if self.offsets is None:
            return rows, np.ones_like(rows)
        return self.offsets[rows], self.offsets[rows + 1] - self.offsets[rows]

    def copy_vectors(self, layer: int, sources: np.ndarray, out: np.ndarray, targets: np.ndarray) -> None:
        """`out[targets] = layer[sources]`, reading only the blocks needed. `sources` is sorted."""
        dataset = self.layers[layer]
        step = dataset.block_length
        with _opened(self.path) as file:
            whole = len(sources) == dataset.length and _consecutive(sources)
            if whole and dataset.dtype == "float32" and _consecutive(targets):
                _read_into(file, dataset, out[targets[0] : targets[-1] + 1])
                return
            edges = sources.searchsorted(np.arange(0, dataset.length + step, step)).tolist()
            scratch = np.empty((min(step, dataset.length), dataset.width), DTYPES[dataset.dtype])
            for block, (low, high) in enumerate(pairwise(edges)):
                if low == high:
                    continue
                stored = scratch[: dataset.length - block * step]
                _read_block(file, dataset, block, stored)
                values = stored if whole else stored[sources[low:high] - block * step]
                if dataset.dtype == "bfloat16":
                    values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
                out[targets[low:high]] = values

    def verify(self) -> None:
        """Check every byte that `open_shard` did not, HDF5's own metadata included."""
        checksum = xxh3_64()
        with _opened(self.path) as file:
            file.seek(self.body_start)
            while piece := file.read(1 << 20):
                checksum.update(piece)
        if checksum.hexdigest() != self.body_checksum:
            raise DamagedShard("its contents do not match their checksum")


def key_array(keys: Sequence[bytes]) -> np.ndarray:
    """The keys as (rows, 2) uint64, which is far faster to search than byte strings."""
    # `join` sets up 80 bytes of its own per item, which is slow for a million at once.
    joined = b"".join([b"".join(keys[start : start + 4096]) for start in range(0, len(keys), 4096)])
    if len(joined) != KEY_BYTES * len(keys):
        raise ProbekitError(f"A cache key has {KEY_BYTES} bytes. Make keys with row_key(ids, span).")
    return np.frombuffer(joined, "<u8").reshape(-1, 2)


def key_index(keys: np.ndarray) -> pd.Index:
    """(rows, 2) uint64 keys as a pandas index, which compares 126 of their 128 bits."""
    # complex128 is the only 16-byte type that pandas hashes, and is three times as fast as a MultiIndex.
    # All NaNs count as equal, so one exponent bit of each half is cleared to rule them out.
    without_nans = keys & ~np.uint64(1 << 62)
    return pd.Index(without_nans.view(np.complex128).ravel())


def open_shard(path: Path) -> ShardFile:
    """Read and check a shard's header, keys and offsets, but none of its states."""
    with _opened(path) as file:
        size = os.fstat(file.fileno()).st_size
        body_start, header = _read_header(file, path, size)
        if size != header["size"]:
            raise DamagedShard(f"it has {size:,} bytes, not {header['size']:,}")
        if recipe_digest(header["recipe"]) != folder_digest(path.parent):
            raise DamagedShard("it was made with another recipe than this folder's")
        keys = _read_whole(file, Dataset(*header["keys"])).view("<u8")
        offsets = _read_whole(file, Dataset(*header["offsets"])).ravel() if "offsets" in header else None
    layers = {int(layer): Dataset(*entry) for layer, entry in header["layers"].items()}
    return ShardFile(path, header["recipe"], keys, offsets, layers, size, body_start, header["checksum"])


def _read_header(file: BufferedReader, path: Path, size: int) -> tuple[int, dict]:
    fixed = PREAMBLE.size + VERSION_AND_LENGTH.size
    start = file.read(fixed)
    if len(start) < fixed or not start.startswith(MAGIC):
        raise DamagedShard("its header is missing")
    _, checksum = PREAMBLE.unpack_from(start)
    version, length = VERSION_AND_LENGTH.unpack_from(start, PREAMBLE.size)
    if not fixed <= length <= size:
        raise DamagedShard("its header is cut short")
    text = file.read(length - fixed)
    if xxh3_64_digest(start[PREAMBLE.size :] + text) != checksum:
        raise DamagedShard("its header does not match its checksum")
    if version > FORMAT_VERSION:
        raise NewerFormat(
            f"{path} has cache format version {version}, but probekit {__version__} reads versions up to "
            f"{FORMAT_VERSION}. Upgrade probekit, or choose another --cache-dir."
        )
    return length, json.loads(text.partition(b"\0")[0])


def _read_whole(file: BufferedReader, dataset: Dataset) -> np.ndarray:
    values = np.empty((dataset.length, dataset.width), DTYPES[dataset.dtype])
    _read_into(file, dataset, values)
    return values


def _read_into(file: BufferedReader, dataset: Dataset, into: np.ndarray) -> None:
    for block, start in enumerate(range(0, dataset.length, dataset.block_length)):
        _read_block(file, dataset, block, into[start : start + dataset.block_length])


def _read_block(file: BufferedReader, dataset: Dataset, block: int, into: np.ndarray) -> None:
    file.seek(dataset.start + block * dataset.block_length * dataset.width * into.itemsize)
    if file.readinto(into.data) != into.nbytes:
        raise DamagedShard("it is cut short")
    expected = dataset.checksums[block * CHECKSUM_DIGITS : (block + 1) * CHECKSUM_DIGITS]
    if xxh3_64_hexdigest(into.data) != expected:
        raise DamagedShard("its contents do not match their checksum")


def _consecutive(indices: np.ndarray) -> bool:
    return indices.tobytes() == np.arange(indices[0], indices[0] + len(indices)).tobytes()


@contextmanager
def _opened(path: Path) -> Iterator[BufferedReader]:
    """Open a shard. An OSError becomes `VanishedShard` or `ProbekitError`, never `DamagedShard`."""
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        # ESTALE is how NFS reports a file that another machine deleted.
        if error.errno in (errno.ENOENT, errno.ESTALE):
            raise VanishedShard(path) from error
        raise ProbekitError(
            f"Cannot read {path}: {error.strerror}. The file was left as it is. "
            "Put that right and run again, or choose another --cache-dir."
        ) from error
