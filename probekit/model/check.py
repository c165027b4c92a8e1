"""Compares the fast path with the plain one, on the user's own model."""

from dataclasses import dataclass

import numpy as np

from probekit.model import kernels
from probekit.model.architecture import why_not_packed
from probekit.model.engine import run_jobs
from probekit.model.items import DEFAULT_REQUEST
from probekit.model.jobs import Job, Pool
from probekit.model.model import Model
from probekit.model.templates import conversation

_TEXTS = (
    "The kettle boiled over.",
    "The kettle was still cold when the guests arrived, so we offered them lemonade.",
    "Nobody had told the goats.",
    "Yes.",
)
# The largest differences that rounding explains: in states, relative to their length; in log-probabilities.
_TOLERANCES = {"float32": (1e-4, 1e-3), "float16": (2e-2, 0.2), "bfloat16": (1e-1, 1.0)}
# Small enough that the texts above need several packs.
_TOKEN_BUDGET = 24


@dataclass(frozen=True)
class Example:
    prompt: str
    span: str


@dataclass(frozen=True)
class Check:
    """`reason` says why the path is the plain one, where it is."""

    model: str
    layers: int
    width: int
    dtype: str
    device: str
    path: str
    reason: str | None
    kernel: str
    state_difference: float
    logprob_difference: float
    agrees: bool
    start_token: str
    templates: dict[str, Example]


def check_model(model: Model) -> Check:
    """Compare the fast path with the plain one, run one text at a time with torch's default kernels.

    Args:
        model: from `load_model` or `wrap_model`.

    Returns:
        The fields of `probekit check --json`, such as `agrees`, `path` and `templates`.

    Example:
        assert probekit.check_model(model).agrees
    """
    prompter, spans = model.prompter, [None] * len(_TEXTS)
    prompts = {
        "chat": prompter.chat([conversation(DEFAULT_REQUEST, text) for text in _TEXTS], spans),
        "plain": prompter.plain(_TEXTS, spans),
    }
    layers = model.check_layers(None)
    jobs = [
        Job(prompt.ids, Pool(prompt.span, layers), list(enumerate(prompt.ids[1:].tolist())))
        for prompt in (*prompts["chat"], *prompts["plain"])
    ]
    budget, model.token_budget = model.token_budget, _TOKEN_BUDGET
    try:
        fast = run_jobs(model, jobs)
    finally:
        model.token_budget = budget
    pairs = list(zip(fast, (run_jobs(model, [job], path="reference")[0] for job in jobs), strict=True))
    states = max(
        float(np.linalg.norm(one.states[k] - other.states[k]) / (np.linalg.norm(other.states[k]) or 1))
        for one, other in pairs
        for k in layers
    )
    logprobs = max(float(np.abs(one.logprobs - other.logprobs).max(initial=0)) for one, other in pairs)
    reason, tolerances = why_not_packed(model.network), _TOLERANCES.get(model.dtype, _TOLERANCES["float32"])
    return Check(
        model=model.name,
        layers=model.n_layers,
        width=model.width,
        dtype=model.dtype,
        device=", ".join(sorted({str(weight.device) for weight in model.network.parameters()})).replace(
            "meta", "offloaded"
        ),
        path="plain" if reason else "packed",
        reason=reason,
        kernel="onednn"
        if kernels.fast_cpu_kernels(model.network) and kernels.has_onednn_linear()
        else "default",
        state_difference=states,
        logprob_difference=logprobs,
        agrees=states <= tolerances[0] and logprobs <= tolerances[1],
        start_token=prompter.decode(prompter.documents([""])[0]),
        templates={
            name: Example(
                prompter.decode(encoded[0].ids), prompter.decode(encoded[0].ids[slice(*encoded[0].span)])
            )
            for name, encoded in prompts.items()
        },
    )
