"""What can be refused before the long work starts, and what a dry run shows."""

from probekit.kinds.bypass.design import Design, layers_of
from probekit.kinds.bypass.fine_tuning import FineTuning
from probekit.kinds.bypass.intervention import BEHAVIOUR
from probekit.study.study import Preview


def check(design: Design) -> Preview:
    study = design.study
    study.models.identity(study.settings.model)
    prompts, spans, tokens = {}, [], 0
    for one in design.interventions:
        layers, pairs = layers_of(one), one.pairs()
        for pair in pairs:
            run = pair.on
            one.study.info.check_length(len(run.ids) + one.written_tokens, f"Item {pair.item} of {one.name}")
            passes = (4 + len(layers)) * (pair.measure == BEHAVIOUR) if pair.chooses else 6
            tokens += passes * (len(run.ids) - run.span[0])
            if (name := f"{one.name}: {pair.measure}") not in prompts:
                prompts[name] = one.prompter.decode(run.ids)
                spans.append(one.prompter.decode(run.ids[slice(*run.span)]))
        if isinstance(one, FineTuning):
            # Two adapters, each forward and back.
            steps, span = study.settings.tuning.steps * study.settings.tuning.batch, pairs[0].on.span
            tokens += 4 * steps * (span[1] - span[0])
    return Preview("\n\n".join(f"[{name}]\n{text}" for name, text in prompts.items()), spans[0], tokens, 0)
