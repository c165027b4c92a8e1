"""A step of a study, and the means by which it writes its files and resumes its work."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
import pandas as pd

from probekit.progress import progress
from probekit.seeds import digest
from probekit.store.atomic import atomic_path, write_text
from probekit.store.study import StudyFolder
from probekit.store.tables import write_table
from probekit.study.shards import Shard

Stage = Literal["extract", "label", "baseline", "predict"]
T = TypeVar("T")
Name = TypeVar("Name")


class WaitingForShards(Exception):
    """This shard's share of a step is done, and other shards' are not."""


@dataclass(frozen=True)
class Step:
    """A step runs again when its settings, its sources, its version or the files of `after` have changed.

    `settings` is the JSON from study.toml that it uses. `sources()` identifies what it uses from outside the
    folder, such as a model or a data file. A `sharded` step splits its work under `--shard`. An
    `optional` one writes no file if its source cannot be loaded, and its `sources()` are None if it is not found.
    """

    name: str
    stage: Stage
    run: Callable[["Work"], None]
    settings: Any = None
    after: Sequence[str] = ()
    sources: Callable[[], Any] = lambda: None
    sharded: bool = False
    version: int = 1
    optional: bool = False


def step_name(action: str, subject: str) -> str:
    """A name that is safe as a file's, and differs wherever the subjects do."""
    safe = re.sub(r"[^A-Za-z0-9_.+@-]", "_", subject)
    return f"{action}-{safe}" + ("" if safe == subject else f"-{digest(subject)[:6]}")


class Work:
    """Given to a running step. File names are relative to the study's folder."""

    def __init__(
        self, folder: StudyFolder, step: Step, fingerprint: dict[str, Any], shard: Shard | None
    ) -> None:
        self.folder, self.shard = folder, shard
        self.outputs: list[str] = []
        self.results: dict[str, str] = {}
        self._step, self._fingerprint = step, fingerprint

    def write_json(self, name: str, content: Any) -> None:
        self.folder.write_json(name, content)
        self.outputs.append(name)

    def write_text(self, name: str, text: str) -> None:
        write_text(self.folder.writable(name), text)
        self.outputs.append(name)

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        write_table(self.folder.writable(name), table)
        self.outputs.append(name)

    def write_array(self, name: str, array: np.ndarray) -> None:
        with atomic_path(self.folder.writable(name)) as temporary, temporary.open("wb") as file:
            np.save(file, array, allow_pickle=False)
        self.outputs.append(name)

    def add_result(self, table: str, rows: pd.DataFrame) -> None:
        """This step's rows of a result table, such as "trials". The verdict stage joins all steps' rows."""
        if len(rows):
            self.results[table] = f"steps/{self._step.name}.{table}.csv"
            self.write_table(self.results[table], rows)

    def parts(
        self,
        description: str,
        keys: Sequence[Any],
        compute: Callable[[int], Any],
        *,
        complete_keys: bool = False,
    ) -> list[Any]:
        """`compute(i)` for each key, as JSON. Each is saved at once, and is never computed twice.

        With `complete_keys`, a key holds all that its part depends on besides the step's sources, so
        that the part outlives a change to other settings. Under `--shard`, the step ends here until
        every shard has done its share.
        """
        names = [self.part_file(self._step.name, key, complete_key=complete_keys) for key in keys]
        own = range(len(keys)) if self.shard is None else self.shard.of(range(len(keys)))
        waiting = [index for index in own if self.folder.read_json(names[index]) is None]
        with progress(description, len(waiting)) as advance:
            for index in waiting:
                self.folder.write_json(names[index], compute(index))
                advance(1)
        done = [self.folder.read_json(name) for name in names]
        if any(part is None for part in done):
            raise WaitingForShards
        return done

    def part_file(self, step: str, key: Any, *, complete_key: bool = True) -> str:
        """Where a part is saved. A step may save one for another that has the same sources and version."""
        context = [self._step.version, self._fingerprint["sources"]] if complete_key else self._fingerprint
        return f"parts/{step}/{digest([context, key])[:32]}.json"

    def batched(
        self,
        description: str,
        items: Sequence[T],
        compute: Callable[[Sequence[T]], Sequence[Any]],
        *,
        size: int,
        key: Callable[[Sequence[T]], Any] | None = None,
    ) -> list[Any]:
        """The results of `compute(batch)`, joined, with a part for every `size` items.

        `key(batch)` is a complete key, as in `parts`. Without it, a batch is known by its place.
        """
        return self.batched_lists(
            description,
            {description: items},
            lambda _, batch: compute(batch),
            size=size,
            key=None if key is None else lambda _, batch: key(batch),
        )[description]

    def batched_lists(
        self,
        description: str,
        lists: Mapping[Name, Sequence[T]],
        compute: Callable[[Name, Sequence[T]], Sequence[Any]],
        *,
        size: int,
        key: Callable[[Name, Sequence[T]], Any] | None = None,
    ) -> dict[Name, list[Any]]:
        """`batched` for several lists at once, so that a shard takes its share of them all."""
        places = [(name, start) for name, own in lists.items() for start in range(0, len(own), size)]
        batches = [(name, lists[name][start : start + size]) for name, start in places]
        keys = places if key is None else [key(*batch) for batch in batches]
        done = self.parts(description, keys, lambda i: compute(*batches[i]), complete_keys=key is not None)
        joined: dict[Name, list[Any]] = {name: [] for name in lists}
        for (name, _), results in zip(places, done, strict=True):
            joined[name] += results
        return joined
