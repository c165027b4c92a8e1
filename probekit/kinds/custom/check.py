"""What can be refused before the long work starts, and what a dry run shows."""

import numpy as np

from probekit.errors import ProbekitError
from probekit.kinds.custom.design import Design
from probekit.kinds.custom.stages import folds_of
from probekit.study.study import Preview


def check(design: Design) -> Preview:
    study, settings = design.study, design.settings
    items, count = design.items, len(settings.prompt.options)
    # Where the model's behaviour is the truth, an even one shows whether there are groups enough.
    folds_of(
        design,
        np.arange(len(items)) % count if design.behaviour else np.array([item.label for item in items]),
    )
    design.observers.check("control")
    runs = [(model, template) for model in design.models for *_, template in design.reporters(model)]
    runs += [(settings.model, design.behaviour)] if design.behaviour else []
    tokens = 0
    for model, template in runs:
        for item in items:
            if len(set(options := template.options_of(item)) - {""}) < count:
                raise ProbekitError(
                    f"Item {item.id} has empty or equal options, {options}. Correct or remove it."
                )
        tokens += study.responder(model).count_tokens(
            [order for item in items for order in template.questions(item)]
        )
    prompt = study.responder().shown(design.question.questions(items[0])[0])
    return Preview(
        prompt, items[0].text, tokens, design.observers.extracts_layer0 * len(items) * study.info.width * 4
    )
