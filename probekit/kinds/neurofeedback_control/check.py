"""What can be refused before the long work starts, and what a dry run shows."""

import numpy as np

from probekit.errors import ProbekitError
from probekit.kinds.neurofeedback_control.design import ControlDesign
from probekit.kinds.neurofeedback_control.prompts import Condition, ControlPrompts, around_text
from probekit.kinds.neurofeedback_control.settings import NeurofeedbackSettings
from probekit.model.prompts import Prompt
from probekit.probes.axes import count_classes
from probekit.reporters.episodes import Episode
from probekit.study.study import Preview
from probekit.tasks.feedback.steps import check_axes


def check(design: ControlDesign) -> Preview:
    settings = design.settings
    _check_items(design)
    _check_axes(design)
    if "explicit" in settings.control.modes and not around_text(settings.prompt.answer)[1].strip(" \t"):
        raise ProbekitError(
            "prompt.answer has nothing between {text} and {label}, so a written sentence could not be told from "
            'its score. Put a marker there, as in "{text} Score: {label}".'
        )
    design.study.models.identity(settings.model)
    sizes, episode = design.sizes, design.example_episode(2)
    prompt, info = longest_prompt(design, episode), design.study.info
    lengths = [len(each.ids) - each.span[0] for each in design.extraction_prompts(settings.model)]
    tokens = (
        len(design.cells) * sizes.count * _episode_tokens(settings, prompt.span[0], float(np.mean(lengths)))
    )
    cache_bytes = len(lengths) * len({0, *design.layers(settings.model)}) * info.width * 4
    decode = info.prompter.decode
    return Preview(
        decode(prompt.ids), decode(prompt.ids[slice(*prompt.span)]), tokens + sum(lengths), cache_bytes
    )


def longest_prompt(design: ControlDesign, episode: Episode) -> Prompt:
    """Refuses an episode that is beyond the model's context. Without implicit control, the span is empty."""
    settings = design.settings
    info, shots = design.study.info, max(settings.episodes.shots)
    prompts = ControlPrompts(info, design.labelled_items, settings, episode)
    if "explicit" in settings.control.modes:
        ids = prompts.opening(Condition("explicit", shots, 0, 1))
        if "implicit" not in settings.control.modes:
            return Prompt(np.array(ids), (len(ids), len(ids)))
    text = max(
        (design.labelled_items[row].text for row in episode.queries), key=lambda text: len(text.encode())
    )
    return prompts.reading(Condition("implicit", shots, 0, 1), [text])[0]


def _check_items(design: ControlDesign) -> None:
    if unfit := next((item for item in design.items if item.messages or item.span), None):
        raise ProbekitError(
            f"Item {unfit.id} is a conversation or has a span, but the control task reads whole sentences, as the "
            "model writes them. Use a file of plain texts."
        )
    shots, fixed, needed = design.sizes.shots, design.settings.control.fixed, design.rows_needed
    if len(design.items) < needed:
        raise ProbekitError(
            f"Too few rows: there are {len(design.items)}, and {shots} demonstrations and {fixed} fixed sentences "
            f"need at least {needed} once the axes have their share. "
            "Use more data, or lower episodes.shots and control.fixed."
        )


def _check_axes(design: ControlDesign) -> None:
    layers = design.layers(design.settings.model)
    if (design.pool, design.template) != ("mean", "chat") or (design.probes and len(layers) > 1):
        raise ProbekitError(
            "The control task measures every axis at each of its layers, on a sentence's mean state in a chat. "
            "A saved probe must be fitted with --pool mean and --template chat, and its layer be the only one."
        )
    if "relabel" in design.axes:
        raise ProbekitError(
            "The axis relabel changes with every episode, so its projections cannot be pooled. Use relabel1."
        )
    if "logistic" in design.axes and design.class_problem:
        raise ProbekitError(
            f"{design.class_problem.partition('. ')[0]}. Name a column of two classes in data.label, "
            "or remove logistic from labels.axes."
        )
    label_classes = 2 if design.classes is None else int(design.classes.max()) + 1
    for axis in design.axes:
        if (count := count_classes(axis, label_classes)) > 2:
            raise ProbekitError(
                f"The axis {axis} has {count} classes, and so no one direction to move in. "
                "Remove it from labels.axes."
            )
    check_axes(design)


def _episode_tokens(settings: NeurofeedbackSettings, opening: int, sentence: float) -> int:
    """The demonstrations under two namings, once to write and once to read; then the sentences."""
    control = settings.control
    writes, reads = (mode in control.modes for mode in ("explicit", "implicit"))
    per_request = writes * 3 * control.written * control.tokens + reads * control.fixed * sentence
    return int(2 * (1 + writes) * opening + 4 * len(settings.episodes.shots) * per_request)
