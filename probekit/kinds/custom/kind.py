"""A custom study's steps, and what each depends on."""

from dataclasses import asdict
from functools import partial

from probekit.kinds.custom.check import check
from probekit.kinds.custom.design import Design
from probekit.kinds.custom.settings import CustomSettings
from probekit.kinds.custom.stages import write_answers, write_baseline, write_truth
from probekit.study.items import ITEMS, records_step
from probekit.study.model_steps import model_step
from probekit.study.observers import encoder_steps
from probekit.study.steps import Step
from probekit.study.study import Kind

_LABEL = "label"


def _steps(design: Design) -> list[Step]:
    study, settings = design.study, design.settings

    features = encoder_steps(study, settings.observers, lambda: design.items, after=[ITEMS])
    if design.reads_layer0:
        features.append(design.states.step(settings=None, after=[ITEMS]))
    behaviour = design.behaviour and [asdict(design.behaviour), settings.prompt.template_options]
    observers = settings.observers.model_dump(include={"basic", "encoder", "classifiers"})
    return [
        records_step(ITEMS, lambda: design.items),
        *features,
        Step(
            _LABEL,
            "label",
            partial(write_truth, design),
            [settings.prompt.options, behaviour],
            [ITEMS],
            lambda: behaviour and study.models.identity(settings.model),
            sharded=design.behaviour is not None,
        ),
        Step(
            "baseline",
            "baseline",
            partial(write_baseline, design),
            [observers, settings.prompt.options, settings.seed],
            [ITEMS, _LABEL, *(step.name for step in features)],
        ),
        *(
            model_step(
                study,
                "predict",
                model,
                partial(write_answers, design),
                settings=[settings.prompt.model_dump(), behaviour, settings.model.short_name],
                after=[ITEMS, _LABEL],
            )
            for model in design.models
        ),
    ]


KIND = Kind(CustomSettings, Design, _steps, check)
