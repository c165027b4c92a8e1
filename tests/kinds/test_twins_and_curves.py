import numpy as np
import pandas as pd
import pytest

import probekit
from tests.audits import small_study
from tests.kinds.score_readers import (
    LAYER,
    ONE,
    TOKENIZER,
    favours_a_word,
    leaning,
    nearest_mean_on,
    sentences_and_words,
)
from tests.wired import wired_model


def run_wired(tmp_path, rule, **settings):
    folder = small_study(
        tmp_path / "s",
        "wired",
        rows=200,
        labels={"axes": ["pc1"], "layers": [LAYER]},
        observers={"basic": ["layer0"]},
        prompt={"system": ""},
        **settings,
    )
    model = wired_model(rule, tokenizer=TOKENIZER, num_hidden_layers=1)
    # Random attention would make a sentence's state in the conversation unlike the one that was labelled.
    model.blocks[0].self_attn.o_proj.weight.data.zero_()
    return folder, probekit.run(folder, model=model)


def run_twins(tmp_path, rule, push=3.0):
    twins = {"enabled": True, "pushes": [push], "episodes": 8, "queries": 2}
    folder, judgement = run_wired(
        tmp_path, rule, twins=twins, episodes={"count": 8, "shots": 8, "queries": 2}
    )
    return folder, {effect.measure.rpartition(": ")[2]: effect for effect in judgement.effects}


def test_a_report_that_reads_the_state_passes_the_twin_test(tmp_path):
    folder, effects = run_twins(tmp_path, nearest_mean_on(LAYER))
    assert effects["follows the state"].finding == "grounded"
    assert effects["right way"].estimate == effects["label changed"].estimate == 1
    assert abs(effects["shift to one word"].estimate) < 1e-3
    assert pd.read_csv(folder / "figures/twins.csv").set_index("twin").estimate["shift"] == pytest.approx(
        effects["shift"].estimate
    )


def test_a_push_that_merely_favours_one_word_fails_the_twin_test(tmp_path, no_figures):
    _, effects = run_twins(tmp_path, favours_a_word)
    assert effects["follows the state"].finding == "not-shown"
    assert abs(effects["shift to one word"].estimate) > 0.01
    assert effects["shift"].estimate == 0


def test_an_input_only_report_moves_by_exactly_zero(tmp_path, no_figures):
    folder, effects = run_twins(tmp_path, nearest_mean_on(0))
    assert effects["follows the state"].finding == "not-shown"
    assert not pd.read_csv(folder / "twins.csv")[["axis", "random", "other_axis", "word_bias"]].any(axis=None)
    assert effects["right way"].estimate == 0.5


def test_a_push_that_changes_no_label_supports_no_finding(tmp_path, no_figures):
    _, effects = run_twins(tmp_path, nearest_mean_on(LAYER), push=0.01)
    assert effects["follows the state"].finding == "push-too-small"


@pytest.mark.parametrize("learns", [True, False])
def test_the_running_curve_rises_only_for_a_model_that_learns(tmp_path, learns):
    def repeats_the_last_word(ids, _):
        return leaning(1 if sentences_and_words(ids)[1][-2:-1] == [ONE] else -1)

    folder, _ = run_wired(
        tmp_path,
        nearest_mean_on(LAYER) if learns else repeats_the_last_word,
        curves={"enabled": True, "length": 16},
        episodes={"count": 10, "shots": 2, "queries": 12},
    )
    curves = pd.read_csv(folder / "figures/curves.csv")
    report, ceiling = curves[curves.role == "self"], curves[curves.role == "ceiling"]
    np.testing.assert_allclose(report.examples, [1, 2.5, 5.5, 11.5])
    assert report.n.tolist() == [10, 20, 40, 80]
    assert (report.low.iloc[-1] > 0.5) == learns
    assert report.high.iloc[-1] > 0.5
    assert ceiling.value.iloc[-1] > max(0.8, ceiling.value.iloc[0])
