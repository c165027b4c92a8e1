"""The reference path, for every architecture: sorted by length, right-padded, no KV cache."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from probekit.model.architecture import rope_threshold
from probekit.model.edits import EditCodes
from probekit.model.forward import Forward
from probekit.model.jobs import Job, Result
from probekit.model.pooling import Pooler


def run_plain(forward: Forward, jobs: Sequence[Job]) -> Iterator[tuple[int, Result]]:
    waiting = set(range(len(jobs)))
    while waiting:
        reset_rope(forward)
        for batch in batches(forward, jobs, sorted(waiting)):
            try:
                results = _run_batch(forward, [jobs[index] for index in batch])
            except RuntimeError as error:
                forward.shrink_budget(error, len(batch) * len(jobs[batch[-1]].ids), divisible=len(batch) > 1)
                break
            waiting.difference_update(batch)
            yield from zip(batch, results, strict=True)


def batches(forward: Forward, jobs: Sequence[Job], indices: Iterable[int]) -> Iterator[list[int]]:
    """These jobs' indices, from the shortest to the longest, within the token budget."""
    threshold = rope_threshold(forward.model.network.config)
    batch: list[int] = []
    logit_rows = 0
    for index in sorted(indices, key=lambda index: len(jobs[index].ids)):
        length, job_rows = len(jobs[index].ids), len({position for position, _ in jobs[index].targets})
        if batch and (
            length * (len(batch) + 1) > forward.model.token_budget
            or logit_rows + job_rows > forward.max_logit_rows
            # Past the threshold, padding would change the shorter sequences' rotary frequencies.
            or (threshold is not None and length > max(threshold, len(jobs[batch[0]].ids)))
        ):
            yield batch
            batch, logit_rows = [], 0
        batch.append(index)
        logit_rows += job_rows
    yield batch


def reset_rope(forward: Forward) -> None:
    """Run one token to reset dynamic rope, which remembers the longest sequence that it has seen."""
    if rope_threshold(forward.model.network.config) is not None:
        _run_batch(forward, [Job([0])])


def padded_inputs(
    forward: Forward, sequences: Sequence[Any], codes: Sequence[np.ndarray]
) -> tuple[dict[str, Any], np.ndarray]:
    """The model's arguments, and the edit code of each row of the flattened batch."""
    ids, mask, padded_codes = np.zeros((3, len(sequences), max(map(len, sequences))), dtype=np.int64)
    for row, (sequence, sequence_codes) in enumerate(zip(sequences, codes, strict=True)):
        ids[row, : len(sequence)], mask[row, : len(sequence)], padded_codes[row, : len(sequence)] = (
            sequence,
            1,
            sequence_codes,
        )
    inputs = {
        "input_ids": torch.as_tensor(ids, device=forward.device),
        "attention_mask": torch.as_tensor(mask, device=forward.device),
        "use_cache": False,
    }
    return inputs, padded_codes.ravel()


def _run_batch(forward: Forward, jobs: Sequence[Job]) -> list[Result]:
    width, edit_codes = max(len(job.ids) for job in jobs), EditCodes()
    inputs, codes = padded_inputs(forward, [job.ids for job in jobs], [edit_codes.of(job) for job in jobs])
    pooler = Pooler(
        [job.pool for job in jobs],
        [row * width + job.pool.positions if job.pool else np.zeros(0) for row, job in enumerate(jobs)],
    )
    targets = [(row * width + at, token) for row, job in enumerate(jobs) for at, token in job.targets]
    logprobs = forward.run(
        inputs,
        edits=edit_codes.by_layer(codes),
        read=pooler.read,
        targets=np.array(targets, dtype=np.int64).reshape(-1, 2),
    )
    per_job = np.split(logprobs, np.cumsum([len(job.targets) for job in jobs])[:-1])
    return [
        Result(states, job_logprobs) for states, job_logprobs in zip(pooler.states(), per_job, strict=True)
    ]
