"""A study's data sets: each with its task, the items to train on, and the items that are held out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from probekit.errors import ProbekitError, suggest
from probekit.kinds.transfer.builtin import BUILTIN
from probekit.kinds.transfer.confidence import ConfidenceTask
from probekit.kinds.transfer.self_prediction import CluesTask, SourceTask, WordTask
from probekit.kinds.transfer.settings import DatasetSettings, TransferSettings
from probekit.kinds.transfer.steering import SteeringTask
from probekit.kinds.transfer.task import Task
from probekit.seeds import digest
from probekit.study.study import Study

_TASKS: dict[str, Any] = {
    "word": WordTask,
    "source": SourceTask,
    "clues": CluesTask,
    "rating": ConfidenceTask,
    "forecast": ConfidenceTask,
}
_FEWEST_GROUPS = 8


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    task: Task[Any]
    train: list[Any]
    test: list[Any]

    @cached_property
    def key(self) -> str:
        dataset = self.task.dataset
        items = [[asdict(item) for item in side] for side in (self.train, self.test)]
        return digest(
            [self.name, dataset.task, dataset.position, self.task.settings.seed, self.task.describe(), items]
        )


def read_datasets(study: Study[TransferSettings]) -> list[Dataset]:
    """In the order of their families, so that the matrix has its blocks."""
    entries = [one for entry in study.settings.datasets for one in (BUILTIN if entry == "all" else [entry])]
    datasets = [_read(study, entry) for entry in entries]
    # Adapters' folders are named after them, and some file systems ignore case.
    if (name := Counter(one.name.casefold() for one in datasets).most_common(1)[0])[1] > 1:
        raise ProbekitError(f"Two data sets are called {name[0]!r}. Rename or remove one.")
    families = list(dict.fromkeys(one.task.family for one in datasets))
    return sorted(datasets, key=lambda one: families.index(one.task.family))


def _read(study: Study[TransferSettings], entry: str | DatasetSettings) -> Dataset:
    if isinstance(entry, str):
        if entry not in BUILTIN:
            raise ProbekitError(
                f"There is no built-in data set {entry!r}. {suggest(entry, [*BUILTIN, 'all'])}"
            )
        source, options = BUILTIN[entry].table(), BUILTIN[entry].columns
        entry = DatasetSettings(name=entry, task=BUILTIN[entry].task, position=BUILTIN[entry].position)
    elif entry.file is None:
        raise ProbekitError(f"The data set {entry.name!r} has no `file`. Add one.")
    else:
        source, options = study.file_arguments(entry, without=entry.other_keys())
    task = _TASKS.get(entry.task, SteeringTask)(study.settings, entry)
    try:
        return Dataset(entry.name, task, *_halves(study, task.read(source, **options)))
    except ProbekitError as error:
        raise ProbekitError(f"In the data set {entry.name!r}: {error}") from None


def _halves(study: Study[TransferSettings], items: Sequence[Any]) -> list[list[Any]]:
    """A group's side follows from its name, so two data sets from one file hold out the same items."""
    groups = sorted({item.group for item in items}, key=lambda name: study.rng("side", name).random())
    if len(groups) < _FEWEST_GROUPS:
        raise ProbekitError(f"There are {len(groups)} distinct items. Give at least {_FEWEST_GROUPS}.")
    place = {name: index for index, name in enumerate(groups)}
    ordered = sorted(items, key=lambda item: place[item.group])
    return [
        [item for item in ordered if (place[item.group] >= len(groups) // 2) == held_out][
            : study.settings.items
        ]
        for held_out in (False, True)
    ]
