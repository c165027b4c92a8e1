"""A study's models, of which one is in memory at a time."""

import logging
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from probekit.model.loading import free_memory, load_info, load_model
from probekit.model.model import ENGINE_VERSION, Model, ModelInfo
from probekit.model.source import find_source
from probekit.study.settings import ModelSettings

log = logging.getLogger(__name__)


class Models:
    """`given` is a model in memory that stands in for `studied`. Callers keep no model between steps."""

    def __init__(self, studied: ModelSettings, given: Model | None, *, folder: Path) -> None:
        self._studied, self._given, self._folder = studied, given, folder
        self._loaded: tuple[ModelSettings, Model] | None = None
        self._known: dict[tuple[str, str], Any] = {}

    def get(self, settings: ModelSettings) -> Model:
        if self._given is not None and settings == self._studied:
            return self._given
        if self._loaded is None or self._loaded[0] != settings:
            self.release()
            log.info("Loading %s.", settings.short_name)
            options = settings.model_dump(exclude={"name", "adapter"})
            adapter = settings.adapter and self.locate(settings.adapter)
            self._loaded = settings, load_model(self.locate(settings.name), adapter=adapter, **options)
        return self._loaded[1]

    def release(self) -> None:
        if self._loaded is not None:
            self._loaded = None
            free_memory()

    def info(self, settings: ModelSettings) -> ModelInfo:
        """Sizes and tokenizer, without the weights."""
        if self._given is not None and settings == self._studied:
            return self._given
        options = settings.model_dump(include={"revision", "trust_remote_code"})
        return self._once("info", settings, lambda: load_info(self.locate(settings.name), **options))

    def identity(self, settings: ModelSettings) -> dict[str, Any]:
        """Changes whenever the model's answers could, and needs no loading."""
        return self._once("identity", settings, lambda: self._identify(settings))

    def locate(self, name: str) -> str:
        """A folder beside study.toml comes before a folder elsewhere or a hub name."""
        return str(self._folder / name) if (self._folder / name).is_dir() else name

    def _identify(self, settings: ModelSettings) -> dict[str, Any]:
        if self._given is not None and settings == self._studied:
            identity = self._given.identity() | {"tokenizer": self._given.tokenizer_identity()}
            # Nothing describes what a hook does, so no result from a hooked model is ever reused.
            return identity | ({"hooks": uuid.uuid4().hex} if self._given.is_hooked else {})
        source = find_source(self.locate(settings.name), settings.revision)
        identity = {
            "model": source.identity(),
            "tokenizer": source.tokenizer_identity(),
            "dtype": settings.dtype,
        }
        if settings.adapter:
            adapter = find_source(self.locate(settings.adapter), marker="adapter_config.json")
            identity["adapter"] = adapter.identity()
        return identity | {"engine": ENGINE_VERSION}

    def _once(self, what: str, settings: ModelSettings, compute: Callable[[], Any]) -> Any:
        key = (what, settings.model_dump_json())
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]
