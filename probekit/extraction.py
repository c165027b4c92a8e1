"""Joins the engine to the cache: the states of items, each computed once."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from probekit.data.items import Item
from probekit.data.spans import resolve_span
from probekit.errors import ProbekitError, suggest
from probekit.model.items import DEFAULT_REQUEST, encode_items
from probekit.model.jobs import Job, Pool, Pooling
from probekit.model.prompts import Prompt
from probekit.progress import progress
from probekit.shards import WHOLE, Shard
from probekit.store.cache import POOLS, Cache, MissingRows, row_key

if TYPE_CHECKING:
    from probekit.model.model import Model

log = logging.getLogger(__name__)

# Bounds the memory of the engine's tree of tokens, and of the rows that are checked at once.
_ROWS_AT_ONCE = 8192
# An encoder has one output, which the cache keeps as this layer.
_EMBEDDING = 0


@dataclass(frozen=True)
class States:
    """What `extract` returns. `computed` and `reused` count items; `path` is the cache's folder, if any."""

    texts: tuple[str, ...] = field(repr=False)
    layers: tuple[int, ...]
    pool: str
    computed: int
    reused: int
    path: Path | None
    _read: Callable[[int], Any] = field(repr=False)
    _embeddings: np.ndarray | None = field(repr=False)

    def layer(self, layer: int) -> Any:
        """Float32 (items, width); for the pooling "tokens", a (tokens, width) array per item."""
        if layer not in self.layers:
            raise ProbekitError(f"Layer {layer} was not extracted. {suggest('', self.layers)}")
        return self._read(layer)

    def embeddings(self) -> np.ndarray:
        """The mean layer-0 state over each span: the input alone, whatever the pooling and layers."""
        return self._read(0) if self._embeddings is None else self._embeddings

    def __len__(self) -> int:
        return len(self.texts)


@dataclass(frozen=True)
class CachedRows:
    """Where some prompts' states are stored, and how many of the prompts had to be computed."""

    cache: Cache
    recipe: dict[str, Any]
    keys: list[bytes]
    computed: int


def extract(
    model: "Model",
    texts: Iterable[Any],
    *,
    template: str = "chat",
    pool: Pooling = "mean",
    layers: Iterable[int] | None = None,
    spans: Sequence[str | tuple[int, int] | None] | None = None,
    cache_dir: str | Path | None = None,
) -> States:
    """The model's states on each text, or on the last message of each conversation.

    Layer 0 enters the first block, and layer k leaves block k; None is all of them. `spans` gives, per
    text, a substring or character offsets to read in place of the whole. With no `cache_dir`, nothing is stored.
    """
    if pool not in POOLS:
        raise ProbekitError(f"Unknown pooling {pool!r}. {suggest(str(pool), POOLS)}")
    chosen = model.check_layers(layers)
    items = _as_items(texts, spans)
    prompts = encode_items(model, items, template=template, request=DEFAULT_REQUEST)
    path, computed = None, len(items)
    if cache_dir is not None and can_cache(model):
        rows = fill_cache(model, prompts, layers=chosen, pool=pool, cache_dir=Path(cache_dir))
        path, computed = rows.cache.path, rows.computed
        read: Callable[[int], Any] = lambda layer: rows.cache.read(rows.keys, layer)  # noqa: E731
    else:
        read = compute_states(model, prompts, layers=chosen, pool=pool).__getitem__
    has_embeddings = pool == "mean" and 0 in chosen
    embeddings = None if has_embeddings else compute_states(model, prompts, layers=(0,), pool="mean")[0]
    own_texts = tuple(item.text for item in items)
    return States(own_texts, chosen, pool, computed, len(items) - computed, path, read, embeddings)


def can_cache(model: "Model") -> bool:
    if model.is_hooked:
        log.warning("The model has forward hooks that may change its states, so the cache is not used.")
    return not model.is_hooked


def compute_states(
    model: "Model", prompts: Sequence[Prompt], *, layers: tuple[int, ...], pool: Pooling
) -> dict[int, Any]:
    """The states by layer, in memory."""
    shape = (len(prompts), model.width)
    states: dict[int, Any] = {
        layer: [None] * len(prompts) if pool == "tokens" else np.empty(shape, np.float32) for layer in layers
    }
    for index, row in _stream(model, prompts, dict.fromkeys(range(len(prompts)), layers), pool):
        for layer, values in row.items():
            states[layer][index] = values
    return states


def fill_cache(
    model: "Model", prompts: Sequence[Prompt], *, layers: tuple[int, ...], pool: Pooling, cache_dir: Path
) -> CachedRows:
    """Compute and store whatever the cache lacks, or holds damaged."""
    recipe = model.identity() | {"pool": pool}
    cache = Cache(cache_dir, recipe, name=model.name)
    keys = [row_key(prompt.ids.tolist(), prompt.span) for prompt in prompts]
    lacking = ~_sound_rows(cache, keys, layers)
    first_with_key = {keys[index]: index for index in np.flatnonzero(lacking.any(axis=1))[::-1].tolist()}
    wanted = {index: tuple(np.array(layers)[lacking[index]].tolist()) for index in first_with_key.values()}
    cache.require_space(sum(stored_bytes(model, prompts[i], len(own), pool) for i, own in wanted.items()))
    with cache.writer() as writer:
        for index, row in _stream(model, prompts, wanted, pool):
            writer.add([keys[index]], {k: [v] if pool == "tokens" else v[None] for k, v in row.items()})
    return CachedRows(cache, recipe, keys, int(lacking.any(axis=1).sum()))


def encode_texts(
    name: str, texts: Sequence[str], *, cache_dir: Path, device: str | None = None
) -> np.ndarray:
    """(texts, width) from a sentence encoder. Each text is computed once, and then read from the cache."""
    from probekit.model.encoder import Encoder

    encoder = Encoder(name)
    cache, rows = Cache(cache_dir, encoder.identity() | {"pool": "mean"}, name=name), encoder.tokenize(texts)
    keys = [row_key(ids, (0, len(ids))) for ids in rows]
    is_stored = _sound_rows(cache, keys, (_EMBEDDING,))[:, 0]
    lacking = {key: ids for key, ids, stored in zip(keys, rows, is_stored, strict=True) if not stored}
    new_keys = list(lacking)
    with cache.writer() as writer, progress("Encoding texts", len(lacking)) as advance:
        for indices, means in encoder.embed(list(lacking.values()), device=device):
            writer.add([new_keys[index] for index in indices], {_EMBEDDING: means})
            advance(len(indices))
    return np.asarray(cache.read(keys, _EMBEDDING))


def stored_bytes(model: Any, prompt: Prompt, n_layers: int, pool: Pooling) -> int:
    # A mean is taken in float32; a single token's state keeps the model's own precision.
    is_half = pool != "mean" and model.dtype != "float32"
    n_rows = prompt.span[1] - prompt.span[0] if pool == "tokens" else 1
    return n_rows * n_layers * model.width * (2 if is_half else 4)


def shard_of(prompts: Sequence[Prompt], shard: Shard = WHOLE) -> list[Prompt]:
    """A shard's prompts: the same ones whatever their order, and whatever is already cached."""
    return list(shard.of(sorted(prompts, key=lambda prompt: (prompt.ids.tobytes(), prompt.span))))


def _sound_rows(cache: Cache, keys: Sequence[bytes], layers: tuple[int, ...]) -> np.ndarray:
    """Like `present`, after reading what is there: damage shows only on reading."""
    present = cache.present(keys, layers)
    for column, layer in enumerate(layers):
        stored = [keys[index] for index in np.flatnonzero(present[:, column]).tolist()]
        for start in range(0, len(stored), _ROWS_AT_ONCE):
            batch = stored[start : start + _ROWS_AT_ONCE]
            # A read stops at the first damaged shard, so go on with the rest until one succeeds.
            while batch:
                with suppress(MissingRows):
                    cache.read(batch, layer)
                    break
                left = [
                    key
                    for key, there in zip(batch, cache.present(batch, [layer])[:, 0], strict=True)
                    if there
                ]
                batch = left if len(left) < len(batch) else []
    return cache.present(keys, layers) if present.any() else present


def _stream(
    model: "Model", prompts: Sequence[Prompt], wanted: Mapping[int, tuple[int, ...]], pool: Pooling
) -> Iterator[tuple[int, dict[int, np.ndarray]]]:
    from probekit.model.engine import stream_jobs

    order = sorted(wanted, key=lambda index: (wanted[index], prompts[index].ids.tobytes()))
    with progress("Extracting states", len(order)) as advance:
        for start in range(0, len(order), _ROWS_AT_ONCE):
            batch = order[start : start + _ROWS_AT_ONCE]
            jobs = [
                Job(prompts[index].ids, Pool(prompts[index].span, wanted[index], pool)) for index in batch
            ]
            for position, result in stream_jobs(model, jobs):
                yield batch[position], result.states
                advance(1)


def _as_items(texts: Iterable[Any], spans: Sequence[Any] | None) -> list[Item]:
    if isinstance(texts, str | Path | Mapping) or hasattr(texts, "columns"):
        raise ProbekitError(
            "extract takes a list of texts, conversations or items. Put a single text in a list; "
            "read a file or a table with probekit.read_items."
        )
    items = [_as_item(str(index), entry) for index, entry in enumerate(texts)]
    if not items:
        raise ProbekitError("There are no texts to extract.")
    if spans is None:
        return items
    if isinstance(spans, str) or len(spans) != len(items):
        raise ProbekitError(f"spans needs one entry for each of the {len(items)} texts.")
    return [
        item if span is None else replace(item, span=resolve_span(item.text, span))
        for item, span in zip(items, spans, strict=True)
    ]


def _as_item(position: str, entry: Any) -> Item:
    if isinstance(entry, Item):
        return entry
    if isinstance(entry, str):
        return Item(position, entry)
    messages = entry.get("messages") if isinstance(entry, Mapping) else entry
    if not isinstance(messages, Sequence) or not messages or not all(map(_is_message, messages)):
        raise ProbekitError(f"Item {position} is neither a text nor a list of role and content messages.")
    return Item(position, messages[-1]["content"], messages=tuple(messages))


def _is_message(entry: Any) -> bool:
    return isinstance(entry, Mapping) and all(isinstance(entry.get(key), str) for key in ("role", "content"))
