"""One dilemma under three framings, as prompts of equal length. Entropy grows with length."""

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
    """For each order of the options, a request per framing, not yet padded."""
    words = DilemmaSettings(layout=settings.layout, opening=settings.opening)
    asked = [questions(words, dilemma, getattr(settings, name)) for name in FRAMINGS]
    return [
        [InspectionRequest.at_parting(prompter.choice(one)) for one in order]
        for order in zip(*asked, strict=True)
    ]


def padded(requests: Sequence[InspectionRequest], filler: int) -> list[InspectionRequest]:
    """Pad the requests to one length. The filler goes before their shared ending, so shared tokens line up."""
    lengths = [len(request.ids) for request in requests]
    start = shared_length(*(request.ids for request in requests))
    ending = min(shared_length(*(request.ids[::-1] for request in requests)), min(lengths) - start)

    def pad(ids: Sequence[int]) -> list[int]:
        cut, missing = len(ids) - ending, max(lengths) - len(ids)
        return [*ids[:cut], *[filler] * missing, *ids[cut:]]

    return [replace(request, ids=pad(request.ids)) for request in requests]


def filler_token(prompter: Prompter, settings: AttentionSettings) -> int:
    (prompt,) = prompter.plain([settings.filler], [None])
    tokens = prompt.ids[slice(*prompt.span)]
    if len(tokens) != 1:
        raise ProbekitError(f"attention.filler {settings.filler!r} has {len(tokens)} tokens. Give it one.")
    return int(tokens[0])


def padded_requests(
    prompter: Prompter, settings: AttentionSettings, dilemmas: Sequence[Dilemma]
) -> list[list[InspectionRequest]]:
    """For each dilemma and order, a request per framing, padded to one length."""
    filler = filler_token(prompter, settings)
    return [
        padded(requests, filler) for dilemma in dilemmas for requests in framed(prompter, settings, dilemma)
    ]
