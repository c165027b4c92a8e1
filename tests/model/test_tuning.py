import numpy as np
import pytest
import torch

from probekit.errors import ProbekitError
from probekit.model.adapters import attached
from probekit.model.jobs import Edit
from probekit.model.loading import wrap_model
from probekit.model.prompts import Choice
from probekit.model.scoring import score_choices
from probekit.model.tuning import Lesson, Tuner, accumulate_gradients
from tests.tiny import PACKED, tiny_network, tiny_tokenizer

START = list(range(10, 24))
PUSH = np.linspace(-1, 1, 32, dtype=np.float32)
LESSONS = [
    Lesson.of(Choice([*START, 30], [[5], [6, 7]], []), 1),
    Lesson.of(Choice([*START, 30], [[5], [6, 7]], []), 0, [Edit("add", 1, (12, 15), PUSH)]),
    Lesson(Choice([*START[:5], 31, 32], [[8], [9]], []), [0.25, 0.75]),
]


def model_of(family="llama"):
    return wrap_model(tiny_network(family), tiny_tokenizer())


def loss_by_transformers(model):
    total = 0
    for lesson in LESSONS:
        for option, probability in zip(lesson.choice.options, lesson.target, strict=True):
            ids = torch.tensor([[*lesson.choice.ids, *option]])
            labels = ids.clone()
            labels[0, : len(lesson.choice.ids)] = -100
            push = torch.zeros(ids.shape[1], 32)
            for edit in lesson.edits:
                push[slice(*edit.span)] = torch.tensor(edit.vector)

            def add(_, __, output, push=push):
                return output + push if torch.is_tensor(output) else (output[0] + push, *output[1:])

            with model.blocks[0].register_forward_hook(add):
                logprobs = model.network(input_ids=ids).logits[0, :-1].log_softmax(-1)
            total += probability * torch.nn.functional.nll_loss(logprobs, labels[0, 1:], reduction="sum")
    return total / len(LESSONS)


@pytest.mark.parametrize(
    ("family", "budget"), [*((name, 384) for name in PACKED), ("llama", 8), ("bloom", 384)]
)
def test_loss_and_gradients_equal_plain_transformers(family, budget):
    model = model_of(family)
    model.token_budget = budget
    with attached(model, rank=2, seed=0) as adapter:
        for weight in adapter.parameters.values():
            weight.data.normal_(0, 0.1)
        expected = loss_by_transformers(model)
        gradients = torch.autograd.grad(expected, list(adapter.parameters.values()))
        assert accumulate_gradients(model, LESSONS) == pytest.approx(expected.item(), rel=1e-4)
        for weight, gradient in zip(adapter.parameters.values(), gradients, strict=True):
            assert (weight.grad - gradient).abs().max() <= 1e-3 * gradient.abs().max()


def test_training_learns_the_targets_and_leaves_the_model_as_it_was():
    model = model_of()
    # After the final norm, a small head cannot make any token nearly certain.
    model.network.lm_head.weight.data *= 4
    before = model.identity()
    with attached(model, rank=4, seed=0) as adapter:
        tuner = Tuner(model, adapter)
        for rate in np.linspace(0.02, 0, 150):
            tuner.step(LESSONS, learning_rate=rate)
        scores = score_choices(model, [one.choice for one in LESSONS], edits=[one.edits for one in LESSONS])
        assert model.identity() != before
    for logprobs, lesson in zip(scores, LESSONS, strict=True):
        assert np.exp(logprobs) / np.exp(logprobs).sum() == pytest.approx(lesson.target, abs=0.05)
    assert model.identity() == before
    assert all(weight.requires_grad for weight in model.network.parameters())


def test_a_second_adapter_is_refused():
    model = model_of()
    with attached(model, rank=2, seed=0), pytest.raises(ProbekitError, match="has an adapter already"):
        attached(model, rank=2, seed=0).__enter__()
