"""Generation with edits: batched, seeded, and sharing the prompts' common starts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probekit.errors import ProbekitError
from probekit.model.architecture import cached_values, packed_length
from probekit.model.decoding import CachedDecoder, PlainDecoder, SlotDecoder, TreeDecoder
from probekit.model.engine import check_job, refuse_non_finite
from probekit.model.forward import Forward
from probekit.model.injections import within
from probekit.model.jobs import Edit, Job, shared_length
from probekit.model.model import CPU_TOKEN_BUDGET, Model
from probekit.model.proofs import route_of
from probekit.progress import Advance, progress

# The tokens in a tree, or in a batch's prompts, in token budgets.
_BUDGETS_PER_BATCH = 6
# A batch's keys and values, for each token of the budget: 16 GiB in all on CUDA, and 1.5 GiB elsewhere.
_CACHED_BYTES = 1 << 22
# Replies are written in their prompts' tree where slots would hold this many times as many keys.
_WORTH_A_TREE = 4
# A row is as long as its batch's longest, which is at most this many times what it needs.
_MOST_PADDING = 4
# A few tokens of white space may come before a think block.
_OPENING_STEPS = 4
# Probabilities are summed as whole multiples of 1 / _UNITS: exactly, and on devices that have no float64.
_UNITS = 2.0**60

_Decoder = TreeDecoder | SlotDecoder | CachedDecoder | PlainDecoder


@dataclass(frozen=True)
class Request:
    """Edits' spans count from the prompt's start, and may reach into the tokens to come."""

    ids: Sequence[int] | np.ndarray
    edits: Sequence[Edit] = ()
    seed: int = 0


@dataclass(frozen=True)
class Generation:
    """`ids` leave out the end-of-turn token, and `text` a stop string. `finished` is False at the limit."""

    ids: list[int]
    text: str
    finished: bool


def generate(
    model: Model,
    requests: Sequence[Request],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    top_p: float = 1.0,
    stop: Sequence[str] = (),
) -> list[Generation]:
    """Greedy at temperature 0; otherwise a draw from the whole distribution, by each request's own seed.

    With `top_p` below 1, the draw is among the likeliest tokens that together have that probability.
    Of the checkpoint's generation settings, only its end-of-turn tokens are used. No text may begin by opening a
    think block: where the model is to think, the prompt opens one.
    """
    if max_new_tokens < 1 or temperature < 0:
        raise ProbekitError("Generation needs at least one new token, and a temperature of 0 or more.")
    jobs = [_as_job(request, max_new_tokens) for request in requests]
    for index, job in enumerate(jobs):
        check_job(model, job, index)
    if not jobs:
        return []
    forward = Forward(model, jobs, route_of(model), writing=True)
    ways = [_way(forward, job) for job in jobs]
    sampler = _Sampler(model, max_new_tokens, temperature, top_p, [*stop, *model.prompter.turn_endings])
    waiting = sorted(
        range(len(jobs)), key=lambda i: (ways[i][0].__name__, ways[i][1], _place(ways[i][0], requests[i]))
    )
    done: dict[int, Generation] = {}
    with progress("Generating tokens", len(jobs) * max_new_tokens) as advance:
        while waiting:
            alike = [index for index in waiting if ways[index] == ways[waiting[0]]]
            longest = max(len(jobs[index].ids) for index in alike)
            alike = [index for index in alike if _MOST_PADDING * len(jobs[index].ids) >= longest]
            batch, seeds = [jobs[index] for index in alike], [requests[index].seed for index in alike]
            try:
                for row, written in sampler.run(*_plan(forward, ways[alike[0]][0], batch), seeds, advance):
                    done[alike[row]] = written
            except RuntimeError as error:
                forward.shrink_budget(error, model.token_budget, divisible=model.token_budget > 1)
            waiting = [index for index in waiting if index not in done]
    if sampler.was_kept_from_thinking:
        model.prompter.say_once(
            "The model would open a think block, but thinking is off, so it was given its next choice of token. "
            "Read some of its replies."
        )
    return [done[index] for index in range(len(jobs))]


def _as_job(request: Request, max_new_tokens: int) -> Job:
    """A job that reads at the prompt's end, with room after it for the tokens that will be fed back."""
    ids = np.concatenate([np.asarray(request.ids, np.int64), np.zeros(max_new_tokens - 1, np.int64)])
    return Job(ids, targets=[(len(request.ids) - 1, 0)], edits=within(request.edits, len(ids)))


def _way(forward: Forward, job: Job) -> tuple[type[_Decoder], int]:
    """The job's decoder, and the prompt's length if only prompts of that length can share its batch."""
    route, is_short = forward.route, len(job.ids) <= packed_length(forward.model.config)
    if route.why_not_packed is None and is_short:
        return TreeDecoder, 0
    if route.caches_steps:
        return CachedDecoder, 0 if route.caches_padding and is_short else job.reach
    return PlainDecoder, 0


def _place(decoder: type[_Decoder], request: Request) -> tuple[int, bytes]:
    """Neighbours in this order need the least padding, or share the most."""
    return len(request.ids) if decoder is CachedDecoder else 0, np.asarray(request.ids).tobytes()


def _plan(forward: Forward, decoder: type[_Decoder], jobs: Sequence[Job]) -> tuple[_Decoder, int, int]:
    """A decoder for the first of these jobs, how many it takes, and how many it writes at a time."""
    model, longest = forward.model, max(len(job.ids) for job in jobs)
    budget = (
        model.token_budget if forward.device.type == "cuda" else min(model.token_budget, CPU_TOKEN_BUDGET)
    )
    row_bytes = longest * cached_values(model.config) * model.network.dtype.itemsize
    rows = max(1, min(budget * _CACHED_BYTES // row_bytes, len(jobs)))
    if len(jobs) == 1 and forward.route.caches_steps and jobs[0].reach <= forward.pack_budget:
        # With nothing to share it needs no mask, and so gets transformers' very kernels and rounding.
        decoder = CachedDecoder
    if decoder is CachedDecoder or decoder is PlainDecoder:
        batch, _ = _next_batch(forward, jobs[:rows], shares=False, with_replies=False)
        return decoder(forward, batch), len(batch), len(batch)
    batch, keys = _next_batch(forward, jobs, shares=True, with_replies=True)
    shares_most = len(batch) > rows or sum(len(job.ids) for job in batch) >= _WORTH_A_TREE * keys
    writes_one_token = len(jobs[0].ids) == jobs[0].reach
    if shares_most or writes_one_token or not forward.route.refills:
        return TreeDecoder(forward, batch), len(batch), len(batch)
    trees, taken, slots = [], 0, min(rows, forward.max_logit_rows, forward.pack_budget)
    while taken < len(jobs):
        trees.append(_next_batch(forward, jobs[taken:], shares=True, with_replies=False)[0])
        taken += len(trees[-1])
    return SlotDecoder(forward, trees, slots), len(jobs), slots


def _next_batch(
    forward: Forward, jobs: Sequence[Job], *, shares: bool, with_replies: bool
) -> tuple[list[Job], int]:
    """The first jobs that fit, and their tokens. The very first is free, since it may be mostly a shared start."""
    batch, tokens = [jobs[0]], 0
    for job in jobs[1 : min(forward.max_logit_rows, forward.pack_budget) if forward.route.batches else 1]:
        edited_from = [edit.span[0] for edit in (*job.edits, *batch[-1].edits)]
        shared = shares * min([shared_length(job.ids, batch[-1].ids), job.reach, *edited_from])
        more = (len(job.ids) if with_replies else job.reach) - shared
        if tokens + more > _BUDGETS_PER_BATCH * forward.model.token_budget:
            break
        batch.append(job)
        tokens += more
    return batch, len(jobs[0].ids) + tokens


class _Sampler:
    def __init__(
        self, model: Model, max_new_tokens: int, temperature: float, top_p: float, stop: Sequence[str]
    ) -> None:
        self._model, self._limit, self._temperature, self._stop = model, max_new_tokens, temperature, stop
        self._top_p = top_p
        configured: Any = getattr(getattr(model.network, "generation_config", None), "eos_token_id", None)
        ends = {model.tokenizer.eos_token_id, model.prompter.turn_end_token, *np.ravel(configured).tolist()}
        # gpt-oss closes a thought with the token that ends a turn. As a stop string, it stays among the ids.
        self._ends = {one for one in ends if one is not None and model.prompter.decode([one]) not in stop}
        self._think_token, self.was_kept_from_thinking = model.prompter.think_token, False
        # A token holds a byte or more. The first of a text may lose its space.
        self._tail = max((len(text.encode()) for text in stop), default=0) + 1

    def run(
        self, decoder: _Decoder, count: int, at_a_time: int, seeds: Sequence[int], advance: Advance
    ) -> Iterator[tuple[int, Generation]]:
        """Yield each of the decoder's `count` replies as it ends."""
        streams = [np.random.default_rng(seed) for seed in seeds[:count]]
        written: list[list[int]] = [[] for _ in streams]
        active, waiting, logits = list(range(at_a_time)), iter(range(at_a_time, count)), decoder.start()
        while True:
            logits = self._without_thinking(logits, [written[row] for row in active])
            tokens, going = self._choose(logits, [streams[row] for row in active]), []
            for row, token in zip(active, tokens.tolist(), strict=True):
                ids = written[row]
                unwritten = self._limit - len(ids)
                ids += [] if token in self._ends else [token]
                finished = token in self._ends or self._has_stopped(ids)
                advance(unwritten if finished else 1)
                if finished or len(ids) == self._limit:
                    yield row, Generation(ids, self._text(ids)[0], finished)
                else:
                    going.append(row)
            if not (active := [*going, *islice(waiting, at_a_time - len(going))]):
                return
            logits = decoder.advance(np.array(active), np.array([written[row][-1] for row in going]))

    def _has_stopped(self, ids: list[int]) -> bool:
        """A look at the tail spares decoding a long reply again for every token."""
        return bool(self._stop) and self._text(ids[-self._tail :])[1] and self._text(ids)[1]

    def _without_thinking(self, logits: Tensor, written: Sequence[list[int]]) -> Tensor:
        if self._think_token is None:
            return logits
        decode = self._model.prompter.decode
        if rows := [
            row for row, ids in enumerate(written) if len(ids) < _OPENING_STEPS and not decode(ids).strip()
        ]:
            self.was_kept_from_thinking |= self._think_token in logits[rows].argmax(dim=1).tolist()
            logits = logits.clone()
            logits[rows, self._think_token] = -np.inf
        return logits

    def _choose(self, logits: Tensor, streams: Sequence[np.random.Generator]) -> np.ndarray:
        best = logits.max(dim=1)
        if not best.values.isfinite().all():
            refuse_non_finite(self._model)
        if self._temperature == 0:
            return best.indices.cpu().numpy()
        shares = (logits / self._temperature).softmax(dim=1)
        if self._top_p < 1:
            falling, order = shares.sort(dim=1, descending=True)
            shares = shares.scatter(1, order, falling * (falling.cumsum(dim=1) - falling < self._top_p))
        # Only one number a row crosses to the host and back, not the whole distribution.
        cumulative = (shares * _UNITS).long().cumsum(dim=1)
        totals = zip(cumulative[:, -1].tolist(), streams, strict=True)
        draws = [[min(int(stream.random() * total), total - 1)] for total, stream in totals]
        return (cumulative <= torch.tensor(draws, device=logits.device)).sum(dim=1).cpu().numpy()

    def _text(self, ids: list[int]) -> tuple[str, bool]:
        """The text before the first stop string, and whether there is one."""
        text = self._model.prompter.decode(ids)
        ends = [at for stop in self._stop if (at := text.find(stop)) >= 0]
        return text[: min(ends, default=len(text))], bool(ends)
