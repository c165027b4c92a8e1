"""Gradient steps on an adapter, through the engine: with edits, and with shared starts computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from probekit.errors import ProbekitError
from probekit.model.adapters import Adapter, Arrays
from probekit.model.architecture import why_not_packed
from probekit.model.edits import EditCodes
from probekit.model.engine import check_job
from probekit.model.forward import Forward
from probekit.model.jobs import Edit, Job
from probekit.model.model import Model
from probekit.model.packed import packed_inputs
from probekit.model.plain import batches, padded_inputs
from probekit.model.prompts import Choice
from probekit.model.trie import Trie

_LONGEST_GRADIENT = 1.0


@dataclass(frozen=True)
class Lesson:
    """Under these edits, give each of the choice's options its probability in `target`."""

    choice: Choice
    target: Sequence[float]
    edits: Sequence[Edit] = ()

    @classmethod
    def of(cls, choice: Choice, answer: int, edits: Sequence[Edit] = ()) -> "Lesson":
        return cls(choice, [float(index == answer) for index in range(len(choice.options))], edits)


class Tuner:
    """Adam on the lessons' mean cross-entropy, over the whole vocabulary. There is no dropout."""

    def __init__(self, model: Model, adapter: Adapter) -> None:
        self._model, self._parameters = model, adapter.parameters
        self._optimiser = torch.optim.Adam(self._parameters.values(), foreach=True)

    def step(self, lessons: Sequence[Lesson], *, learning_rate: float) -> float:
        """Returns the loss before the step."""
        self._optimiser.zero_grad()
        loss = accumulate_gradients(self._model, lessons)
        length = torch.nn.utils.clip_grad_norm_(self._parameters.values(), _LONGEST_GRADIENT, foreach=True)
        if not (np.isfinite(loss) and length.isfinite()):
            raise ProbekitError(
                f"Training {self._model.name} in {self._model.dtype} gave an infinite or NaN loss. Lower the "
                "learning rate, and use bfloat16 or float32."
            )
        self._optimiser.param_groups[0]["lr"] = learning_rate
        self._optimiser.step()
        return loss

    def moments(self) -> dict[str, np.ndarray]:
        """The optimiser's state, with which training goes on exactly as if it had never stopped."""
        return {
            f"{index}:{name}": tensor.cpu().numpy().copy()
            for index, state in self._optimiser.state_dict()["state"].items()
            for name, tensor in state.items()
        }

    def restore(self, moments: Arrays) -> None:
        state: dict[int, dict[str, Tensor]] = {}
        for key, array in moments.items():
            index, name = key.split(":")
            state.setdefault(int(index), {})[name] = torch.tensor(array)
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": state})


@torch.enable_grad()
def accumulate_gradients(model: Model, lessons: Sequence[Lesson]) -> float:
    """Add the mean loss's gradient to the weights that take one, and return that loss."""
    jobs, weights = [], []
    for lesson in lessons:
        start = lesson.choice.ids
        for option, probability in zip(lesson.choice.options, lesson.target, strict=True):
            if probability > 0:
                targets = list(enumerate(option, start=len(start) - 1))
                jobs.append(Job(np.array([*start, *option[:-1]]), targets=targets, edits=lesson.edits))
                weights.append(probability / len(lessons))
    for index, job in enumerate(jobs):
        check_job(model, job, index)
    forward = Forward(model, jobs, fast_kernels=True, gradients=True)
    is_plain = why_not_packed(model.network) is not None
    total = 0.0
    for batch in batches(forward, jobs, range(len(jobs))) if is_plain else _packs(model, jobs):
        logprobs = (_plain if is_plain else _packed)(forward, [jobs[index] for index in batch])
        loss = -torch.stack(
            [weights[i] * found.sum() for i, found in zip(batch, logprobs, strict=True)]
        ).sum()
        loss.backward()
        total += loss.item()
    return total


def _packs(model: Model, jobs: Sequence[Job]) -> Iterator[list[int]]:
    """Group the jobs into packs within the token budget. Jobs stay whole: gradients cannot cross passes."""
    pack: list[int] = []
    for index in Trie(jobs).order:
        if pack and len(Trie([jobs[member] for member in (*pack, index)])) > model.token_budget:
            yield pack
            pack = []
        pack.append(index)
    yield pack


def _packed(forward: Forward, jobs: Sequence[Job]) -> list[Tensor]:
    trie = Trie(jobs)
    nodes = np.arange(len(trie))
    inputs = packed_inputs(forward, trie.tokens, trie.positions, trie.visible(nodes, nodes), None)
    targets = [trie.targets[trie.target_rows[rank]] for rank in np.argsort(trie.order)]
    return _logprobs(forward, inputs, trie.edit_codes.by_layer(trie.codes), targets)


def _plain(forward: Forward, jobs: Sequence[Job]) -> list[Tensor]:
    width, edit_codes = max(len(job.ids) for job in jobs), EditCodes()
    inputs, codes = padded_inputs(forward, [job.ids for job in jobs], [edit_codes.of(job) for job in jobs])
    targets = [np.array(job.targets) + np.array([row * width, 0]) for row, job in enumerate(jobs)]
    return _logprobs(forward, inputs, edit_codes.by_layer(codes), targets)


def _logprobs(forward: Forward, inputs: dict, edits: dict, targets: Sequence[np.ndarray]) -> list[Tensor]:
    """The log-probabilities of each job's targets, which are (row of the flattened batch, token) pairs."""
    rows = np.unique(np.concatenate(targets)[:, 0])
    logits = forward.logits(inputs, edits=edits, rows=rows)
    logprobs = cast(Tensor, logits).log_softmax(dim=1)
    return [logprobs[np.searchsorted(rows, pairs[:, 0]).tolist(), pairs[:, 1].tolist()] for pairs in targets]
