"""The step that fills the cache for a study, and the reading of those states by later steps."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from probekit.model.jobs import Pooling
from probekit.model.prompts import Prompt
from probekit.seeds import digest
from probekit.store.cache import Cache, MissingRows
from probekit.study.extraction import can_cache, compute_states, fill_cache, find_in_cache, shard_of
from probekit.study.settings import ModelSettings
from probekit.study.steps import Step, WaitingForShards, Work, step_name
from probekit.study.study import Study

log = logging.getLogger(__name__)


class StudyStates:
    """One model's pooled states on some prompts. Reading them loads the model only if the cache has lost them."""

    def __init__(
        self,
        study: Study[Any],
        model: ModelSettings,
        *,
        prompts: Callable[[], Sequence[Prompt]],
        layers: Callable[[], Sequence[int]],
        pool: Callable[[], Pooling] = lambda: "mean",
    ) -> None:
        self.name = step_name("extract", model.short_name)
        self._study, self._model, self._prompts, self._layers = study, model, prompts, layers
        self._pool, self._file = pool, f"steps/{self.name}.rows.json"
        self._uncached: dict[str, dict[int, np.ndarray]] = {}

    def step(self, *, settings: Any, after: Sequence[str], sources: Callable[[], Any] = dict) -> Step:
        """`sources()` is a dict of what else decides the states, besides the model."""

        def all_sources() -> Any:
            return self._study.models.identity(self._model) | sources()

        return Step(self.name, "extract", self._run, settings, after, all_sources, sharded=True)

    def identity(self) -> str:
        """Of the model and the prompts, whichever layers were asked for."""
        return self._study.once(
            f"identity of {self.name}",
            lambda: digest(self._study.folder.read_json(self._file) | {"layers": None}),
        )

    def layer(self, layer: int, pool: Pooling | None = None) -> np.ndarray:
        rows, pool = self._study.folder.read_json(self._file), pool or self._pool()
        with suppress(MissingRows):
            return self._read(rows, layer, pool)
        return self._read(self._fill(self._prompts()), layer, pool)

    def embeddings(self) -> np.ndarray:
        """The input alone. The last token's embedding is often the same for every item, so the mean joins it."""
        return np.hstack([self.layer(0, pool) for pool in self._layers_by_pool()])

    def _read(self, rows: dict[str, Any], layer: int, pool: Pooling) -> np.ndarray:
        if rows["recipe"] is None:
            if not self._uncached:
                self._fill(self._prompts())
            return self._uncached[pool][layer]
        cache = Cache(self._study.cache_dir, rows["recipe"] | {"pool": pool}, name=self._model.name)
        return np.asarray(cache.read([bytes.fromhex(key) for key in rows["keys"]], layer))

    def _layers_by_pool(self) -> dict[Pooling, tuple[int, ...]]:
        """The study's own pooling comes last."""
        return {"mean": (0,), self._pool(): tuple(sorted(set(self._layers())))}

    def _run(self, work: Work) -> None:
        if work.shard is not None and work.shard.count > 1:
            self._fill(shard_of(self._prompts(), work.shard))
            raise WaitingForShards
        work.write_json(self._file, self._fill(self._prompts()))

    def _fill(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
        models, cache_dir, wanted = self._study.models, self._study.cache_dir, self._layers_by_pool().items()
        for pool, layers in wanted:
            # Gathering shards loads no model, so it needs neither a GPU nor the model's memory.
            if (recipe := models.recipe(self._model)) and (
                found := find_in_cache(
                    recipe | {"pool": pool},
                    prompts,
                    layers=layers,
                    name=self._model.name,
                    cache_dir=cache_dir,
                )
            ):
                rows = found
            elif can_cache(model := models.get(self._model)):
                rows = fill_cache(model, prompts, layers=layers, pool=pool, cache_dir=cache_dir)
            else:
                self._uncached = {
                    each: compute_states(model, prompts, layers=needed, pool=each) for each, needed in wanted
                }
                return {"recipe": None, "identity": models.identity(self._model)}
        log.info(
            "States of %d items: %d computed, %d reused.",
            len(prompts),
            rows.computed,
            len(prompts) - rows.computed,
        )
        return {"recipe": rows.recipe, "layers": layers, "keys": [key.hex() for key in rows.keys]}
