"""What can be refused before the long work starts, and what a dry run shows."""

import numpy as np

from probekit.errors import ProbekitError
from probekit.kinds.custom.asking import choices_of
from probekit.kinds.custom.design import Design
from probekit.kinds.custom.stages import folds_of
from probekit.study.study import Preview

_ITEMS_TRIED = 8


def check(design: Design) -> Preview:
    study, settings = design.study, design.settings
    items, count = design.items, len(settings.prompt.options)
    # Where the model's behaviour is the truth, an even one shows whether there are groups enough.
    folds_of(
        design,
        np.arange(len(items)) % count if design.behaviour else np.array([item.label for item in items]),
    )
    settings.observers.check(study)
    if taken := {"self-report", "control"} & set(settings.observers.recipes()):
        raise ProbekitError(f"An observer cannot be called {taken.pop()!r}. Give it another `name`.")
    runs = [(model, asking) for model in design.models for *_, asking in design.reporters(model)]
    runs += [(settings.model, design.behaviour)] if design.behaviour else []
    longest, tokens = max(items, key=lambda item: len(item.text.encode())), 0.0
    for model, asking in runs:
        study.models.identity(model)
        for item in items:
            if len(set(options := asking.options_of(item)) - {""}) < count:
                raise ProbekitError(
                    f"Item {item.id} has empty or equal options, {options}. Correct or remove it."
                )
        choices_of(study, model, asking, longest)
        tried = [choices_of(study, model, asking, item) for item in items[:_ITEMS_TRIED]]
        tokens += len(items) * float(np.mean([sum(choice.length for choice in own) for own in tried]))
    info = study.info
    prompt = info.prompter.decode(choices_of(study, settings.model, design.question, items[0])[0].ids)
    return Preview(prompt, items[0].text, int(tokens), design.reads_layer0 * len(items) * info.width * 4)
