"""A study's items: a seeded sample of them, and the step that keeps them in its folder."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cache
from typing import Any, TypeVar

from probekit.seeds import digest
from probekit.study.steps import Step
from probekit.study.study import Study

log = logging.getLogger(__name__)

T = TypeVar("T")
ITEMS = "items"


def records_step(name: str, items: Callable[[], Sequence[Any]]) -> Step:
    """Keeps the items, which are dataclasses, in the study's folder.

    They are the step's only source, so moving the data file, or saving it again, changes nothing.
    """
    records = cache(lambda: [asdict(item) for item in items()])
    return Step(
        name,
        "extract",
        lambda work: work.write_json(f"{name}.json", records()),
        sources=lambda: digest(records()),
    )


def sample(study: Study[Any], items: list[T], size: int | None, *, what: str) -> list[T]:
    """At most `size` items, in their own order. A larger sample holds the smaller one."""
    if size is None or size >= len(items):
        return items
    log.info("Sampled %d of the %d %s.", size, len(items), what)
    return [items[row] for row in sorted(study.rng("sample", what).permutation(len(items))[:size])]
