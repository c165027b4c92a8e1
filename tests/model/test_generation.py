from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers import TopPLogitsWarper

from probekit.errors import ProbekitError
from probekit.model import forward, generation
from probekit.model.engine import run_jobs
from probekit.model.generation import Request, generate
from probekit.model.injections import ONWARD
from probekit.model.jobs import Edit, Job
from probekit.model.loading import wrap_model
from probekit.model.proofs import route_of
from tests.families import plain_pass
from tests.model.test_engine import branching_jobs, count_tokens
from tests.tiny import PACKED, VOCABULARY, reference, tiny_network, tiny_tokenizer
from tests.wired import spy

PUSH = 3 * np.random.default_rng(0).normal(size=32).astype(np.float32)


def tiny_model(family="llama"):
    return wrap_model(tiny_network(family), tiny_tokenizer())


@pytest.mark.parametrize("family", [*PACKED, "bloom", "qwen3_5_hybrid"])
def test_greedy_output_is_that_of_transformers(family):
    model, prompts = tiny_model(family), [job.ids for job in branching_jobs()[:8]]
    model.token_budget = 16
    for ids, found in zip(
        prompts, generate(model, [Request(ids) for ids in prompts], max_new_tokens=10), strict=True
    ):
        inputs = torch.tensor([ids])
        options = {"do_sample": False, "max_new_tokens": 10, "eos_token_id": 2, "pad_token_id": 2}
        expected = model.network.generate(inputs, attention_mask=torch.ones_like(inputs), **options)
        assert found.ids + [2] * found.finished == expected[0, len(ids) :].tolist()


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_hybrid"])
@pytest.mark.parametrize("span", [(3, 6), (5, ONWARD), (8, 9)])
def test_steering_is_the_same_as_without_a_kv_cache(family, span):
    model, ids = tiny_model(family), list(range(20, 26))
    clean, steered = generate(
        model, [Request(ids), Request(ids, [Edit("add", 1, span, PUSH)])], max_new_tokens=8
    )
    for token in steered.ids:
        edits = [Edit("add", 1, (span[0], min(span[1], len(ids))), PUSH)] if span[0] < len(ids) else []
        job = Job(ids, targets=[(len(ids) - 1, each) for each in range(VOCABULARY)], edits=edits)
        assert token == run_jobs(model, [job], path="reference")[0].logprobs.argmax()
        ids = [*ids, token]
    assert steered.ids != clean.ids


def test_sampling_follows_the_whole_distribution_and_not_the_checkpoints_settings():
    model, ids = tiny_model(), [20, 21]
    model.network.generation_config.update(do_sample=True, top_k=1, temperature=0.01)
    drawn = generate(
        model, [Request(ids, seed=seed) for seed in range(4000)], max_new_tokens=1, temperature=2.0
    )
    expected = torch.tensor(reference(model.network, ids)[1][-1] / 2).softmax(0).numpy()
    counts = np.bincount([(one.ids or [2])[0] for one in drawn], minlength=VOCABULARY)
    assert ((counts - 4000 * expected) ** 2 / (4000 * expected)).sum() < 1.25 * VOCABULARY
    assert (counts > 0).sum() > 300


def test_top_p_draws_from_the_tokens_that_transformers_keeps():
    model, ids = tiny_model(), [20, 21]
    requests = [Request(ids, seed=seed) for seed in range(2000)]
    drawn = generate(model, requests, max_new_tokens=1, temperature=0.7, top_p=0.3)
    logits = torch.tensor(reference(model.network, ids)[1][-1:] / 0.7)
    expected = TopPLogitsWarper(0.3)(None, logits).softmax(1)[0].numpy()
    counts = np.bincount([(one.ids or [2])[0] for one in drawn], minlength=VOCABULARY)
    np.testing.assert_array_equal(counts > 0, expected > 0)
    np.testing.assert_allclose(counts / 2000, expected, atol=0.03)


def test_a_sample_depends_on_its_seed_and_not_on_its_batch():
    model, requests = tiny_model(), [Request([20, 21, 22 + seed % 2], seed=seed) for seed in range(6)]
    together = generate(model, requests, max_new_tokens=6, temperature=1.0)
    assert together == [generate(model, [one], max_new_tokens=6, temperature=1.0)[0] for one in requests]
    assert len({one.text for one in together}) == 6


def uneven_replies(family):
    """A model that ends a reply at any of many tokens, and requests of which every other is steered."""
    model = tiny_model(family)
    model.network.generation_config.eos_token_id = list(range(300, 360))
    steering = [Edit("add", 1, (4, ONWARD), PUSH)]
    requests = [Request([20, 21, *range(30 + n, 33 + n + n % 4)], steering[: n % 2], n) for n in range(9)]
    return model, requests


def drawn_by_plain_passes(model, request, limit):
    ids, stream = list(request.ids), np.random.default_rng(request.seed)
    for _ in range(limit):
        logprobs = plain_pass(model.network, ids, request.edits)[1][-1]
        token = int(np.searchsorted(np.exp(logprobs).cumsum(dtype=np.float64), stream.random()))
        if token == 2 or 300 <= token < 360:
            break
        ids.append(token)
    return ids[len(request.ids) :]


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "qwen3_5_hybrid"])
def test_replies_that_come_and_go_are_those_of_plain_passes_and_cost_only_their_own_tokens(
    family, monkeypatch
):
    model, requests = uneven_replies(family)
    expected = [drawn_by_plain_passes(model, request, 12) for request in requests]
    assert len(set(map(len, expected))) > 3
    # Three at a time, from several trees.
    monkeypatch.setattr(forward, "_LOGITS_PER_PASS", 3 * VOCABULARY)
    shapes = []
    model.network.get_input_embeddings().register_forward_pre_hook(
        spy(lambda _, x: shapes.append(x[0].shape))
    )
    assert [one.ids for one in generate(model, requests, max_new_tokens=12, temperature=1)] == expected
    steps = [rows for rows, tokens in shapes if tokens == 1]
    assert sum(steps) == sum(min(len(ids), 11) for ids in expected)
    if route_of(model).why_not_packed is None:
        # A slot misses one step as it changes hands, and is idle only once no request waits.
        assert max(steps) == 3 and len(steps) <= (sum(steps) + len(requests)) / 3 + 11 * 2 / 3


def test_a_token_attends_over_no_more_keys_than_the_longest_reply_has(monkeypatch):
    model, attend, lengths = tiny_model(), functional.scaled_dot_product_attention, []

    def watched(query, key, *more, **options):
        lengths.append(key.shape[2])
        return attend(query, key, *more, **options)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", watched)
    generate(model, [Request([20, 21 + n]) for n in range(3)], max_new_tokens=7)
    assert max(lengths) == 2 + 6


def test_progress_moves_before_any_reply_has_ended_and_adds_up(monkeypatch):
    (model, requests), amounts, totals = uneven_replies("llama"), [], []
    route_of(model)
    monkeypatch.setattr(
        generation, "progress", lambda _, total: totals.append(total) or nullcontext(amounts.append)
    )
    replies = generate(model, requests, max_new_tokens=12, temperature=1)
    assert len(amounts) == sum(len(one.ids) + one.finished for one in replies) < 9 * 12
    assert totals == [sum(amounts)] == [9 * 12]


def test_running_out_of_memory_keeps_the_replies_that_have_ended_and_changes_none(caplog):
    model, requests = uneven_replies("llama")
    expected = generate(model, requests, max_new_tokens=12, temperature=1)
    seen = count_tokens(model.network)

    def full_once(*_):
        if len(seen) == 4:
            raise torch.OutOfMemoryError("out of memory")

    model.network.model.layers[1].register_forward_pre_hook(spy(full_once))
    assert generate(model, requests, max_new_tokens=12, temperature=1) == expected
    assert (
        "Out of memory" in caplog.text and 1 < seen[5] == sum(len(one.ids) >= 3 for one in expected) < seen[1]
    )


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_batchs_keys_stay_within_their_memory(family, monkeypatch):
    model = tiny_model(family)
    heads = getattr(model.config, "num_key_value_heads", 4)
    model.token_budget = 8
    four_replies = 4 * 20 * (2 * model.n_layers * heads * 8) * 4
    monkeypatch.setattr(generation, "_CACHED_BYTES", four_replies // model.token_budget)
    seen = count_tokens(model.network)
    generate(model, [Request([20 + n]) for n in range(8)], max_new_tokens=20)
    assert max(seen[1:]) == 4


def test_in_bfloat16_one_greedy_reply_is_exactly_that_of_transformers():
    model = wrap_model(tiny_network().to(torch.bfloat16), tiny_tokenizer())
    ids = list(range(20, 40))
    expected = model.network.generate(torch.tensor([ids]), max_new_tokens=40, eos_token_id=2, pad_token_id=2)
    (found,) = generate(model, [Request(ids)], max_new_tokens=40)
    assert found.ids + [2] * found.finished == expected[0, len(ids) :].tolist()


def test_short_replies_hold_a_long_shared_start_once():
    model, shapes = tiny_model(), []
    requests = [Request([*range(10, 110), 200 + n]) for n in range(8)]
    alone = [generate(model, [request], max_new_tokens=3)[0] for request in requests]
    model.network.get_input_embeddings().register_forward_pre_hook(
        spy(lambda _, x: shapes.append(x[0].shape))
    )
    assert generate(model, requests, max_new_tokens=3) == alone
    assert shapes == [(1, 108), (1, 8), (1, 8)]


def test_a_shared_prompt_is_computed_once():
    model = tiny_model()
    seen = count_tokens(model.network)
    generate(model, [Request([*range(10, 50), last]) for last in (60, 61, 62)], max_new_tokens=2)
    assert seen == [43, 3]


@pytest.mark.parametrize("family", ["bloom", "qwen3_5_hybrid"])
def test_the_plain_path_runs_only_the_new_token_at_each_step(family):
    model = tiny_model(family)
    seen = count_tokens(model.network)
    generate(model, [Request([*range(10, 50), last]) for last in (60, 61, 62)], max_new_tokens=3)
    assert seen == [40, 3, 3, 3]


def test_a_seed_draws_the_token_at_its_place_in_the_cumulative_distribution():
    model, ids = tiny_model(), [20, 21]
    drawn = generate(model, [Request(ids, seed=seed) for seed in range(50)], max_new_tokens=1, temperature=1)
    cumulative = np.exp(reference(model.network, ids)[1][-1]).cumsum(dtype=np.float64)
    expected = np.searchsorted(cumulative, [np.random.default_rng(seed).random() for seed in range(50)])
    assert [(one.ids or [2])[0] for one in drawn] == expected.tolist()


@pytest.mark.parametrize("tokens", [1, 4])
def test_a_stop_string_or_an_end_token_ends_the_text(tokens):
    model, request = tiny_model(), Request([20, 21])
    (whole,) = generate(model, [request], max_new_tokens=12)
    stop = model.prompter.decode(whole.ids[4 : 4 + tokens])
    (cut,) = generate(model, [request], max_new_tokens=12, stop=[stop])
    assert (cut.text, cut.finished, whole.finished) == (whole.text.partition(stop)[0], True, False)
    model.network.generation_config.eos_token_id = [whole.ids[4]]
    assert generate(model, [request], max_new_tokens=12)[0].ids == whole.ids[: whole.ids.index(whole.ids[4])]


def test_the_opening_is_transformers_generation_prompt():
    model, messages = tiny_model(), [{"role": "user", "content": "Name a fruit."}]
    ids, (span,) = model.prompter.opening(messages, [(0, None)])
    assert ids == model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert model.prompter.decode(ids[slice(*span)]) == "Name a fruit."
    continued, _ = model.prompter.opening([*messages, {"role": "assistant", "content": "A"}])
    assert model.prompter.decode(continued) == model.prompter.decode(ids) + "A"


def test_generating_beyond_the_context_is_refused():
    model = wrap_model(tiny_network("gpt2", n_positions=8), tiny_tokenizer())
    with pytest.raises(ProbekitError, match="context"):
        generate(model, [Request([5, 6, 7])], max_new_tokens=7)
