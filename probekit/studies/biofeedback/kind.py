"""The audit's steps, and what each depends on."""

from functools import partial
from typing import Any

from probekit.seeds import digest
from probekit.studies.biofeedback.baseline import write_baseline
from probekit.studies.biofeedback.check import check
from probekit.studies.biofeedback.curves import write_observer_curves, write_running_curve
from probekit.studies.biofeedback.design import Design
from probekit.studies.biofeedback.diagnostics import LEARNT
from probekit.studies.biofeedback.labels import write_episodes, write_labels
from probekit.studies.biofeedback.mirror import write_mirror
from probekit.studies.biofeedback.mirror_episodes import PLAN_STEP, write_mirror_plans
from probekit.studies.biofeedback.predict import write_predictions
from probekit.studies.biofeedback.settings import BiofeedbackSettings
from probekit.studies.biofeedback.twin_effects import RULE
from probekit.studies.biofeedback.twins import write_twins
from probekit.studies.items import ITEMS, records_step
from probekit.studies.model_steps import model_step
from probekit.studies.observers import encoder_steps
from probekit.studies.steps import Step
from probekit.studies.study import Kind

_EPISODES = (ITEMS, "label", "episodes")


def labelling_steps(design: Design) -> list[Step]:
    """Everything up to the stored episodes."""
    settings = design.settings
    wanted = [settings.labels.layers, settings.prompt.model_dump(include={"request", "template_options"})]
    # Another model's layers follow from the studied model's depth.
    extraction: list[Any] = [wanted, settings.model.short_name]
    if settings.labels.pool == "last":
        extraction.append("last")
    extract = [
        states.step(settings=extraction, after=[ITEMS], sources=partial(_brought_by_probes, design))
        for states in design.states.values()
    ]
    encode = encoder_steps(design.study, settings.observers, lambda: design.items, after=[ITEMS])
    # Only the opaque axis looks at the input's features, and never at one that another machine might lack.
    has_opaque = "opaque" in (settings.labels.axes or ())
    features = [*extract, *(step for step in encode if has_opaque and not step.optional)]
    relabellings = settings.episodes.count if "relabel" in (settings.labels.axes or ["relabel"]) else None
    return [
        records_step(ITEMS, lambda: design.items),
        *encode,
        *extract,
        Step(
            "label",
            "label",
            partial(write_labels, design),
            [settings.labels.model_dump(exclude={"pool"}), settings.seed, relabellings],
            [ITEMS, *(step.name for step in features)],
            lambda: (
                {name: digest(v.tolist()) for name, v in design.vectors.items()} | _brought_by_probes(design)
            ),
        ),
        Step(
            "episodes",
            "label",
            partial(write_episodes, design),
            [settings.episodes.model_dump(), settings.seed],
            ["label"],
        ),
    ]


def _brought_by_probes(design: Design) -> dict[str, Any]:
    layers = {name: probe.layer for name, probe in design.probes.items()}
    return {"probes": [layers, design.pool, design.template]} if layers else {}


def _steps(design: Design) -> list[Step]:
    study, settings = design.study, design.settings
    steps = labelling_steps(design)
    observers = [settings.observers.model_dump(include={"basic", "encoder", "classifiers"}), settings.seed]
    after = [step.name for step in steps]
    if settings.mirror.enabled:
        # An optional encoder that comes or goes must not run the model again.
        labelling = [step.name for step in steps if not step.optional]
        sizes = [settings.episodes.model_dump(), settings.labels.split, settings.seed]
        steps.append(Step(PLAN_STEP, "label", partial(write_mirror_plans, design), sizes, labelling))
    steps.append(
        Step(
            "baseline",
            "baseline",
            partial(write_baseline, design),
            [*observers, {"learnt at": LEARNT}],
            after,
            lambda: {name: digest(probe.about) for name, probe in design.probes.items()} or None,
        )
    )
    if settings.curves.enabled:
        steps.append(
            Step("observer-curves", "baseline", partial(write_observer_curves, design), observers, after)
        )
    # Which model is the studied one decides each model's role.
    shared = [settings.prompt.model_dump(), settings.model.short_name]
    for model in design.reporters:
        is_target = model.short_name in design.targets
        # The mirror test comes first, since it answers the race's queries on the demonstrations that they share.
        actions = [
            ("mirror", write_mirror, settings.mirror, is_target and settings.mirror.enabled),
            ("predict", write_predictions, settings.controls, True),
            ("twins", write_twins, settings.twins, is_target and settings.twins.enabled),
            ("running", write_running_curve, settings.curves, is_target and settings.curves.enabled),
        ]
        steps += [
            model_step(
                study,
                action,
                model,
                partial(write, design),
                settings=[shared, own.model_dump(), *([RULE] if action == "twins" else [])],
                after=[*_EPISODES, *([PLAN_STEP] if action == "mirror" else [])],
            )
            for action, write, own, wanted in actions
            if wanted
        ]
    return steps


KIND = Kind(BiofeedbackSettings, Design, _steps, check)
