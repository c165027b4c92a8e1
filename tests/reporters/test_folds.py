import numpy as np
import pytest

from probekit.errors import ProbekitError
from probekit.reporters.folds import fold_episodes
from probekit.reporters.registry import Observers


def test_every_row_is_asked_once_and_never_with_a_sibling_among_the_demonstrations():
    groups = np.arange(120) // 3
    labels = (groups < 6).astype(int)
    episodes = fold_episodes(labels, groups, rng=np.random.default_rng(0))
    assert sorted(np.concatenate([each.queries for each in episodes])) == list(range(120))
    for each in episodes:
        assert not set(groups[each.queries]) & set(groups[each.demonstrations])
        assert set(labels[each.queries]) == {0, 1}


def test_a_class_in_one_group_is_refused():
    with pytest.raises(ProbekitError, match="two groups"):
        fold_episodes(np.array([1, 1, 0, 0, 0]), list("aabcd"), rng=np.random.default_rng(0))


@pytest.mark.parametrize("name", ["length", "tfidf"])
def test_a_query_teaches_the_observer_nothing(name):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(["red", "green", "blue", "grey"], rng.integers(2, 7))) for _ in range(40)]
    labels = np.arange(40) % 2
    episode = fold_episodes(labels, np.arange(40), rng=rng)[0]
    before = Observers.word_level(texts).on_folds(name).answer([episode])[0]
    texts[episode.queries[0]] = "red mauve " * 50
    labels[episode.queries] ^= 1
    np.testing.assert_allclose(
        Observers.word_level(texts).on_folds(name).answer([episode])[0][1:], before[1:], atol=1e-6
    )
