"""Runs jobs on the packed path where it is proven, and on the plain path elsewhere."""

from collections.abc import Iterator, Sequence
from typing import Literal, NoReturn

import numpy as np

from probekit.errors import NonFiniteValues, ProbekitError
from probekit.model.architecture import why_not_packed
from probekit.model.forward import Forward
from probekit.model.jobs import Edit, Job, Result
from probekit.model.model import Model
from probekit.model.packed import run_packed
from probekit.model.plain import run_plain

Path = Literal["auto", "reference"]


def run_jobs(model: Model, jobs: Sequence[Job], *, path: Path = "auto") -> list[Result]:
    """The jobs' results, in order. The path "reference" is the plain one with torch's default kernels."""
    results = dict(stream_jobs(model, jobs, path=path))
    return [results[index] for index in range(len(jobs))]


def stream_jobs(model: Model, jobs: Sequence[Job], *, path: Path = "auto") -> Iterator[tuple[int, Result]]:
    """Yield (index, result) as each job is finished, so that memory does not grow with their number."""
    for index, job in enumerate(jobs):
        check_job(model, job, index)
    if not jobs:
        return
    packed = path == "auto" and why_not_packed(model.network) is None
    forward = Forward(model, jobs, fast_kernels=path == "auto")
    for index, result in (run_packed if packed else run_plain)(forward, jobs):
        states = list(result.states.values())
        if np.isnan(result.logprobs).any() or not np.isfinite(states).all():
            refuse_non_finite(model)
        yield index, result


def refuse_non_finite(model: Model) -> NoReturn:
    remedy = "Use bfloat16 or float32" if model.dtype == "float16" else "Check its weights and any edit"
    raise NonFiniteValues(f"{model.name} gave infinite or NaN values in {model.dtype}. {remedy}.")


def check_job(model: Model, job: Job, index: int) -> None:
    model.check_length(len(job.ids), f"Prompt {index}")
    if not 0 < job.reach <= len(job.ids) or any(position < 0 for position, _ in job.targets):
        raise ValueError(f"Job {index} reads nothing, or reads outside its {len(job.ids)} tokens.")
    largest = max([int(np.max(job.ids)), *(token for _, token in job.targets)])
    if largest >= model.vocabulary:
        raise ProbekitError(
            f"The tokenizer gave the id {largest}, but {model.name} has only {model.vocabulary} tokens. "
            "Use the model's own tokenizer."
        )
    if job.pool:
        model.check_layers(job.pool.layers)
        if not 0 <= job.pool.span[0] < job.pool.span[1]:
            raise ValueError(f"Job {index} pools the empty span {job.pool.span}.")
    for edit in job.edits:
        _check_edit(model, edit, len(job.ids))


def _check_edit(model: Model, edit: Edit, n_tokens: int) -> None:
    model.check_layers([edit.layer])
    start, stop = edit.span
    if not 0 <= start < stop <= n_tokens:
        raise ValueError(f"An edit's span {edit.span} is empty or outside its job's {n_tokens} tokens.")
    if edit.vector.shape not in ((model.width,), (stop - start, model.width)):
        raise ProbekitError(
            f"A vector has the shape {edit.vector.shape}, but the states of {model.name} have the width "
            f"{model.width}. Use a vector that was made for this model."
        )
    if edit.kind == "project_out" and not edit.vector.any(axis=-1).all():
        raise ProbekitError("A vector of zeros has no direction to project out.")
