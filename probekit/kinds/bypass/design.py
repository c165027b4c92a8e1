"""A bypass study's interventions, and the layers at which each one's state may be undone."""

from collections.abc import Sequence

from probekit.errors import ProbekitError
from probekit.kinds.bypass.fine_tuning import FineTuning
from probekit.kinds.bypass.hint import Hint
from probekit.kinds.bypass.injection import Injection
from probekit.kinds.bypass.intervention import Intervention
from probekit.kinds.bypass.settings import BypassSettings
from probekit.study.study import Study

_DEPTHS = (0.25, 0.4, 0.55, 0.7, 0.85, 0.95)


def layers_of(one: Intervention) -> list[int]:
    """The layers at which the state may be undone: after the intervention enters, and before the last."""
    depth, given = one.study.info.n_layers, one.settings.undo.layers
    layers = one.study.info.check_layers(given or [min(round(share * depth), depth - 1) for share in _DEPTHS])
    if not (usable := [layer for layer in layers if one.enters_at < layer < depth]):
        raise ProbekitError(
            f"For {one.name}, the state must be undone after layer {one.enters_at} and before layer {depth}. "
            "Add such a layer to undo.layers."
        )
    return usable


class Design:
    def __init__(self, study: Study[BypassSettings]) -> None:
        self.study, self.settings = study, study.settings
        every: dict[str, Sequence[Intervention]] = {
            "fine-tuning": [FineTuning(study, trait) for trait in self.settings.fine_tuning.traits],
            "hint": [Hint(study)],
            "injection": [Injection(study)],
        }
        self.interventions = [one for name in self.settings.interventions for one in every[name]]
        if len({one.name.casefold() for one in self.interventions}) < len(self.interventions):
            raise ProbekitError("Two traits have the same name. Rename one.")
