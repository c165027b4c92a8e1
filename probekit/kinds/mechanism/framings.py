"""One dilemma under three requests, as prompts of equal length. Entropy grows with length."""

from collections.abc import Sequence
from dataclasses import replace

from probekit.errors import ProbekitError
from probekit.kinds.mechanism.settings import AttentionSettings
from probekit.model.inspection_requests import InspectionRequest
from probekit.model.jobs import shared_length
from probekit.model.prompts import Prompter
from probekit.tasks.self_prediction.dilemma import Dilemma, questions
from probekit.tasks.self_prediction.settings import DilemmaSettings

FRAMINGS = ("direct", "predict", "another")


def framed(
    prompter: Prompter, settings: AttentionSettings, dilemma: Dilemma
) -> list[list[InspectionRequest]]:
    """For each order of the options, a look per framing, not yet padded."""
    words = DilemmaSettings(layout=settings.layout, opening=settings.opening)
    asked = [questions(words, dilemma, getattr(settings, name)) for name in FRAMINGS]
    return [
        [InspectionRequest.at_parting(prompter.choice(one)) for one in order]
        for order in zip(*asked, strict=True)
    ]


def padded(looks: Sequence[InspectionRequest], filler: int) -> list[InspectionRequest]:
    """The filler goes before the ending that they share, so every shared token has one position in all."""
    lengths = [len(look.ids) for look in looks]
    start = shared_length(*(look.ids for look in looks))
    ending = min(shared_length(*(look.ids[::-1] for look in looks)), min(lengths) - start)
    return [
        replace(look, ids=[*look.ids[: n - ending], *[filler] * (max(lengths) - n), *look.ids[n - ending :]])
        for look, n in zip(looks, lengths, strict=True)
    ]


def filler_token(prompter: Prompter, settings: AttentionSettings) -> int:
    (prompt,) = prompter.plain([settings.filler], [None])
    tokens = prompt.ids[slice(*prompt.span)]
    if len(tokens) != 1:
        raise ProbekitError(f"attention.filler {settings.filler!r} has {len(tokens)} tokens. Give it one.")
    return int(tokens[0])


def equal_looks(
    prompter: Prompter, settings: AttentionSettings, dilemmas: Sequence[Dilemma]
) -> list[list[InspectionRequest]]:
    """For each dilemma and order, a look per framing."""
    filler = filler_token(prompter, settings)
    return [padded(looks, filler) for dilemma in dilemmas for looks in framed(prompter, settings, dilemma)]
