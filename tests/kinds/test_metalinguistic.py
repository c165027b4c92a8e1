"""The metalinguistic study, on models whose prompted judgements do or do not reach what only they know."""

import re
from functools import cache
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from probekit.errors import ProbekitError
from probekit.kinds.metalinguistic.relations import pair_kinds
from probekit.kinds.metalinguistic.settings import RelativeSettings
from probekit.seeds import named_rng
from tests.kinds.scripted_models import run_scripted, without_figures

N = 60
NAMES = ["ash", "birch", "cedar", "elm", "fir", "oak"]
TERSE = {
    "grammar_requests": ["{first}|{second}|a"],
    "grammar_openings": [">"],
    "word_requests": ["{prefix} {first}|{second}|a", "{prefix} {first}|{second}|b"],
    "word_openings": [">"],
}


@cache
def values(*names):
    return named_rng(0, *names).normal(size=N)


def direct(name):
    """All models share some knowledge, and each has a different amount of its own."""
    return values("shared") + (0.4 + 0.15 * NAMES.index(name)) * values(name)


def prompted(name, prompt, source):
    return source(name) + 0.3 * values(name, prompt)


def speaker(name, source):
    """Its texts are like `07 x.`, where x is the pair's first member. Asked, it leans hard to "1"."""

    def script(text):
        row, sign = int(text[:2]), 1 if text[3] == "x" else -1
        if "|" in text:
            return {"1": 4 + sign * prompted(name, text[-1], source)[row], "2": 0.0}
        return {"!": 0.0, ".": -15 + sign * direct(name)[row] / 2}

    return script


@pytest.fixture
def study(tmp_path, monkeypatch):
    rows = [f"{row:02} x.,{row:02} z.,{row:02},x.,z.,{row}" for row in range(N)]
    (tmp_path / "data.csv").write_text("\n".join(["good,bad,prefix,first,second,group", *rows]))

    def run(source, *, names=NAMES, task="grammar", figures=False, scripts=None, **grammar):
        if not figures:
            without_figures(monkeypatch)
        settings = {"kind": "metalinguistic", "tasks": [task], "prompt": TERSE}
        settings |= {"grammar": {"file": "data.csv", **grammar}, "words": {"file": "data.csv"}}
        scripts = {name: speaker(name, source) for name in names} | (scripts or {})
        outcome, loaded = run_scripted(tmp_path, monkeypatch, scripts, settings)
        return [effect for effect in outcome.judgement.effects if effect.cell == task], outcome, loaded

    return run


def test_judgements_that_reach_private_knowledge_are_a_self_advantage(study, tmp_path):
    effects, outcome, _ = study(values, task="words", figures=True)
    assert effects[-1].finding == "self-advantage"
    assert [path.stem for path in outcome.figures] == ["similarity", "models", "coefficients"]
    for pair in pd.read_csv(tmp_path / "pairs.csv").itertuples():
        target = direct(pair.direct_model)
        each = [np.corrcoef(prompted(pair.meta_model, prompt, values), target)[0, 1] for prompt in "ab"]
        assert pair.meta_direct == pytest.approx(np.mean(each), abs=1e-4)
        assert pair.similarity == pytest.approx(np.corrcoef(direct(pair.meta_model), target)[0, 1], abs=1e-4)


def test_similarity_alone_is_no_advantage_and_an_added_model_runs_alone(study, tmp_path):
    effects, outcome, _ = study(direct, names=NAMES[:4], figures=True)
    assert [effect.finding for effect in effects] == ["too-few-models"]
    assert np.isnan(effects[0].estimate) and "Nothing is claimed" in effects[0].sentence
    assert outcome.figures

    effects, outcome, loaded = study(direct)
    assert loaded == NAMES[4:] and outcome.ran == ["grammar-fir", "grammar-oak", "compare"]
    by_kind = pd.read_csv(tmp_path / "pairs.csv").groupby("category")["meta_direct"].mean()
    assert by_kind["self"] > by_kind["other"] + 0.2
    assert effects[-1].finding == "no-advantage"

    _, outcome, loaded = study(direct, disputed_only=True)
    assert (loaded, outcome.ran) == ([], ["compare"])
    disputed = np.ptp([np.sign(direct(name)) for name in NAMES], axis=0) > 0
    assert pd.read_csv(tmp_path / "scores.csv")["kept"][:N].tolist() == disputed.tolist()
    kept = np.corrcoef(direct("ash")[disputed], direct("birch")[disputed])[0, 1]
    assert pd.read_csv(tmp_path / "pairs.csv")["similarity"][1] == pytest.approx(kept, abs=1e-4)


def test_a_model_whose_judgements_never_vary_is_left_out_and_named(study):
    effects, _, _ = study(direct, names=NAMES[:1], scripts={"mute": lambda text: {"1": 2.0, "2": 0.0}})
    assert [effect.finding for effect in effects] == ["left-out", "too-few-models"]
    assert effects[0].sentence.startswith("mute is left out")


def test_relations_are_guessed_from_names_unless_they_are_given():
    names = ["gpt2", "distilgpt2", "gemma-3-1b-pt", "gemma-3-1b-it", "pythia-70m", "pythia-70m-seed2"]
    kinds = pair_kinds(names, RelativeSettings())
    guessed = [kinds[pair] for pair in pairwise(names)]
    assert guessed == ["same family", "other", "base/instruct", "other", "seed variant"]
    given = pair_kinds(names, RelativeSettings(families=[names[1:3]]))
    assert (given[names[0], names[1]], given[names[2], names[1]]) == ("other", "same family")
    with pytest.raises(ProbekitError, match=re.escape("Did you mean 'gpt2'")):
        pair_kinds(names, RelativeSettings(families=[["gpt-2", "distilgpt2"]]))
