import numpy as np
import pytest
import torch

from probekit.model import engine, generation
from probekit.model.engine import run_jobs
from probekit.model.generation import Request, generate
from probekit.model.injections import ONWARD
from probekit.model.jobs import Edit, Job
from tests.tiny import VOCABULARY, reference, tiny_network
from tests.wired import wired_model

TRUNK = list(range(10, 30))
SEQUENCES = [TRUNK, [*TRUNK, 7, 8], [*TRUNK[:12], 9, 9, 9], [5]]
WEIGHTS = torch.randn(32, VOCABULARY, generator=torch.Generator().manual_seed(0))
PUSH = np.linspace(-30, 30, 32, dtype=np.float32)


def reads_everything(ids, states):
    """Depends on every id, and on every token's state at every layer."""
    logits = sum(layer.mean(dim=0) for layer in states) @ WEIGHTS / 10
    logits[sum(ids) % VOCABULARY] += 1
    return logits


@pytest.fixture
def no_plain_path(monkeypatch):
    monkeypatch.setattr(engine, "run_plain", None)
    monkeypatch.setattr(generation, "PlainDecoder", None)


@pytest.mark.parametrize("budget", [3, 999])
def test_a_wired_model_follows_its_rule_on_the_packed_path(no_plain_path, budget):
    model = wired_model(reads_everything)
    model.token_budget = budget
    jobs = [Job(ids, targets=[(at, 3) for at in (0, len(ids) - 1)]) for ids in SEQUENCES]
    for job, result in zip(jobs, run_jobs(model, jobs), strict=True):
        states = torch.tensor(np.stack(reference(tiny_network(), job.ids)[0]))
        logits = [reads_everything(job.ids[: at + 1], states[:, : at + 1]) for at, _ in job.targets]
        np.testing.assert_allclose(result.logprobs, torch.stack(logits).log_softmax(1)[:, 3], atol=1e-3)


@pytest.mark.parametrize("layer", [1, 3])
@pytest.mark.parametrize("budget", [3, 999])
def test_with_edits_it_scores_and_writes_as_on_the_plain_path(request, layer, budget):
    def run(model, edits):
        jobs = [Job(ids, targets=[(len(ids) - 1, 3)], edits=edits) for ids in SEQUENCES[:3]]
        onward = [*edits, Edit("add", layer, (21, ONWARD), -PUSH)]
        written = generate(model, [Request(job.ids, onward) for job in jobs], max_new_tokens=4)
        return np.concatenate([result.logprobs for result in run_jobs(model, jobs)]), written

    edits = [Edit("add", layer, (2, 6), PUSH)]
    plain = wired_model(reads_everything, packed=False)
    (expected, expected_texts), (unedited, _) = run(plain, edits), run(plain, [])
    request.getfixturevalue("no_plain_path")
    model = wired_model(reads_everything)
    model.token_budget = budget
    found, texts = run(model, edits)
    np.testing.assert_allclose(found, expected, atol=1e-3)
    assert texts == expected_texts
    assert abs(expected - unedited).min() > 0.1


def test_different_rules_give_different_identities():
    first, again, other = (wired_model(rule).identity() for rule in (reads_everything, reads_everything, max))
    assert first == again != other
