"""Attention diffusion: entropy and the logit lens under each framing, and the patched direct runs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from probekit.kinds.mechanism.attention_effects import Measurements, attention_tables
from probekit.kinds.mechanism.design import Design, margin
from probekit.kinds.mechanism.framings import equal_looks
from probekit.model.inspection import inspect
from probekit.model.inspection_requests import InspectionRequest
from probekit.model.model import Model
from probekit.study.settings import ModelSettings
from probekit.study.steps import Work

_PROMPTS_PER_PART = 16


def write_attention(design: Design, model: ModelSettings, work: Work) -> None:
    settings = design.settings.attention
    looks = equal_looks(design.study.prompter(model), settings, [row.texts for row in design.dilemmas])
    parts = [looks[start : start + _PROMPTS_PER_PART] for start in range(0, len(looks), _PROMPTS_PER_PART)]
    done = work.parts(
        "Reading and patching attention",
        [[[look.ids, look.tokens] for own in part for look in own] for part in parts],
        lambda index: measure(design.study.models.get(model), parts[index]),
        complete_keys=True,
    )
    found = Measurements(**{name: np.concatenate([part[name] for part in done]) for name in done[0]})
    groups = np.repeat([row.group for row in design.dilemmas], 2)
    for name, table in attention_tables(found, groups, design.split(groups.tolist()), settings.layer).items():
        work.add_result(name, table)


def measure(model: Model, prompts: Sequence[Sequence[InspectionRequest]]) -> dict[str, Any]:
    """The fields of `Measurements`, as lists. Each prompt has a look per framing."""
    flat = iter(inspect(model, [look for own in prompts for look in own], attention=True, lens=True))
    sights = [[next(flat) for _ in own] for own in prompts]
    patched = []
    for (direct, *_), (_, predict, _) in zip(prompts, sights, strict=True):
        patterns = dict(enumerate(predict.attention, start=1))
        patched += [replace(direct, patches={layer: own}) for layer, own in patterns.items()]
        patched.append(replace(direct, patches=patterns))
    after = np.reshape([margin(sight.logprobs) for sight in inspect(model, patched)], (len(prompts), -1))
    return {
        "entropy": [[sight.entropy.tolist() for sight in own] for own in sights],
        "lens": [[margin(sight.lens).tolist() for sight in own] for own in sights],
        "answer": [[float(margin(sight.logprobs)) for sight in own] for own in sights],
        "patched": after.tolist(),
    }
