"""What can be refused before the long work starts, and what a dry run shows."""

import numpy as np

from probekit.errors import ProbekitError
from probekit.model.items import DEFAULT_REQUEST, encode_items
from probekit.probes.axes import check_axis, count_classes
from probekit.stats.mirror import LOOKS
from probekit.studies.biofeedback.design import Design
from probekit.studies.biofeedback.mirror_episodes import QUERIES
from probekit.studies.biofeedback.predict import prompts_of
from probekit.studies.biofeedback.saved_probes import check_layers, check_model
from probekit.studies.study import Preview


def check(design: Design) -> Preview:
    settings, sizes = design.settings, design.settings.episodes
    if len(design.items) < (needed := design.rows_needed):
        raise ProbekitError(
            f"Too few rows: there are {len(design.items)}, and {sizes.shots} demonstrations and {sizes.queries} "
            f"queries need at least {needed} once the axes have their share. "
            "Use more data, or fewer --shots and --queries."
        )
    n_classes = check_axes(design)
    settings.observers.check(design.study)
    episode = design.example_episode(n_classes)
    tokens = cache_bytes = 0
    for model in reversed(design.reporters):
        design.study.models.identity(model)
        choices = prompts_of(design, model).choices(episode)
        tokens += _episode_tokens(
            design, model.short_name, [c.marks[0][0] for c in choices], [c.length for c in choices]
        )
    for model in design.targets.values():
        outline, prompts = design.study.models.outline(model), design.extraction_prompts(model)
        tokens += sum(len(prompt.ids) - prompt.span[0] for prompt in prompts)
        cache_bytes += (
            len(prompts) * (len({0, *design.layers(model)}) + (design.pool == "last")) * outline.width * 4
        )
    decode, first = design.study.outline.prompter.decode, choices[0]
    return Preview(decode(first.ids), decode(first.ids[slice(*first.marks[0])]), tokens, cache_bytes)


def check_axes(design: Design) -> int:
    """Returns the most classes that any axis has."""
    if "logistic" in design.axes and design.class_problem:
        raise ProbekitError(design.class_problem)
    if len(set(design.axes)) < len(design.axes):
        raise ProbekitError("Two axes have the same name. Rename one of the vector files.")
    _check_probes(design)
    for cell in design.cells:
        width = design.study.models.outline(design.targets[cell.target]).width
        has_labels, n_fit = design.classes is not None, int(design.fit.sum())
        check_axis(cell.axis, has_labels=has_labels, n_fit=n_fit, width=width, vectors=design.vectors)
    own = 2 if design.classes is None else int(design.classes.max()) + 1
    n_classes = max(count_classes(axis, own) for axis in design.axes)
    if n_classes > len(design.settings.prompt.labels):
        raise ProbekitError(f"An axis has {n_classes} classes, more than prompt.labels has words. Add some.")
    return n_classes


def _check_probes(design: Design) -> None:
    for model in design.targets.values():
        for name, probe in design.probes.items():
            check_model(name, probe, model.name, design.study.models.identity(model))
    if design.probes and len(design.targets) > 1:
        raise ProbekitError("A saved probe reads one model's states, so it cannot label a crossed table.")
    has_other_axes = len(design.axes) > len(design.probes)
    check_layers(design.probes, design.layers(design.settings.model), has_other_axes=has_other_axes)
    for name, probe in design.probes.items():
        if probe.about.get("template") == "chat" and _has_another_opening(design):
            raise ProbekitError(
                f"The probe {name} was fitted on answers to {DEFAULT_REQUEST!r} in the model's default template, "
                "but the study's prompt.request or prompt.template_options change that. Leave them unset."
            )


def _has_another_opening(design: Design) -> bool:
    (usual,) = encode_items(design.study.outline, design.items[:1], template="chat")
    return not np.array_equal(usual.ids, design.extraction_prompts(design.settings.model)[0].ids)


def _episode_tokens(design: Design, model: str, starts: list[int], lengths: list[int]) -> int:
    """About how many tokens one model runs in context, counting an episode's demonstrations once."""
    settings, sizes = design.settings, design.settings.episodes
    opening, query = min(starts), np.mean(lengths) - min(starts)
    n_own = sum(cell.target == model for cell in design.cells)
    tokens = (
        (len(design.cells) + n_own * settings.controls.shuffled)
        * sizes.count
        * (opening + sizes.queries * query)
    )
    if settings.mirror.enabled:
        # Up to its last look. Where an episode is the race's too, one naming's demonstrations are shared.
        openings = 2 * LOOKS[-1] - min(sizes.count, LOOKS[-1])
        tokens += n_own * (openings * opening + LOOKS[-1] * 4 * min(QUERIES, sizes.queries) * query)
    if settings.twins.enabled:
        twins = settings.twins
        pushed = 12 * len(twins.pushes) * min(twins.queries, sizes.queries) * query
        tokens += n_own * min(twins.episodes, sizes.count) * (4 * opening + pushed)
    if settings.curves.enabled:
        tokens += n_own * sizes.count * opening * settings.curves.length / sizes.shots
    return int(tokens)
