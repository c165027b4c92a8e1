import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from probekit.api.reviewing import review
from probekit.cli.main import main
from probekit.errors import ProbekitError

COLUMNS = {"text": "text", "truth": "label", "answer": "said"}
WORDS = ["".join(letters) for letters in np.random.default_rng(0).choice(list("bdfgklmnprstaeiou"), (900, 5))]


def table(rows=160, *, cue=0.0, skill=0.5, seed=0):
    """A share `cue` of the texts give the label away. The answer is right with the probability `skill`."""
    rng = np.random.default_rng(seed)
    truth = rng.permutation(rows) % 2
    hints = np.where(rng.random(rows) < cue, np.where(truth, "sunny", "rainy"), "plain")
    said = np.where(rng.random(rows) < skill, truth, 1 - truth)
    texts = [" ".join([hint, *rng.choice(WORDS, 4)]) for hint in hints]
    return pd.DataFrame({"text": texts, "label": truth, "said": np.where(said, "Yes.", " no")})


def cell(rows, **options):
    return review(rows, **COLUMNS | options).judgement.cells[0]


def command(tmp_path, rows, *flags):
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    return CliRunner().invoke(main, ["review", str(path), "--truth", "label", "--answer", "said", *flags])


def test_answers_that_know_more_than_the_text_win_and_those_that_read_it_do_not():
    assert cell(table(skill=0.9)).verdict == "self-advantage"
    assert cell(table(skill=0.9, cue=1.0)).verdict == "input-explained"


def test_every_text_column_reaches_the_observers():
    rows = table(skill=0.9).assign(context=lambda rows: np.where(rows["label"], "sunny", "rainy"))
    assert cell(rows, text=["text", "context"]).verdict == "input-explained"


def test_siblings_are_kept_in_one_fold_so_observers_cannot_memorise_them():
    rows = pd.concat([table(60).assign(text=lambda rows, n=n: rows["text"] + f" {n}") for n in range(3)])
    result = review(rows, **COLUMNS)
    assert result.trials["group"].nunique() == 60
    assert result.trials.groupby("group")["episode"].nunique().max() == 1
    assert result.judgement.cells[0].reporters["tfidf"].value < 0.7
    assert cell(rows.assign(row=range(180)), group="row").reporters["tfidf"].value > 0.85


def test_metrics_are_scikit_learns_within_each_fold():
    rows = table(skill=0.7, cue=0.5)
    hard = review(rows, **COLUMNS)
    own = hard.trials[hard.trials["role"] == "self"].groupby("episode")
    expected = np.mean([balanced_accuracy_score(fold["truth"], fold["prediction"]) for _, fold in own])
    assert hard.judgement.cells[0].reporters["self-report"].value == pytest.approx(expected)

    scored = review(rows.assign(said=rows["label"] + np.random.default_rng(1).normal(size=160)), **COLUMNS)
    for name, trials in scored.trials.groupby("reporter"):
        folds = [
            roc_auc_score(fold["truth"] == "1", fold["score_1"]) for _, fold in trials.groupby("episode")
        ]
        assert scored.judgement.cells[0].reporters[name].value == pytest.approx(np.mean(folds))


def test_row_order_changes_nothing():
    rows = table(80, skill=0.7, cue=0.5)
    first, second = cell(rows), cell(rows[::-1])
    assert first.lead.estimate == pytest.approx(second.lead.estimate)
    assert first.lead.low == pytest.approx(second.lead.low)


def test_refusing_the_hard_cases_earns_no_advantage():
    rows = table(skill=0.5)
    wrong = (rows["said"] == "Yes.") != (rows["label"] == 1)
    refused = wrong | (np.arange(160) % 4 > 0)
    result = review(rows.assign(said=rows["said"].mask(refused, "I cannot answer that.")), **COLUMNS)
    (judged,) = result.judgement.cells
    assert judged.verdict != "self-advantage"
    assert (judged.sizes.trials, judged.reporters["self-report"].missing) == (160, refused.sum())
    assert result.answer_counts()[-1] == {
        "read_as": None,
        "how": "refusal",
        "count": refused.sum(),
        "examples": ["I cannot answer that."],
    }


def test_several_classes_are_matched_in_free_text():
    truth = np.array(list("ABC"))[np.arange(90) % 3]
    judged = cell(table(90).assign(label=truth, said=[f"The answer is {name}." for name in truth]))
    assert (judged.verdict, judged.sizes.classes, judged.reporters["self-report"].value) == (
        "self-advantage",
        3,
        1,
    )


def test_scores_for_named_classes_need_their_direction():
    rows = table(60)
    rows = rows.assign(
        label=np.where(rows["label"], "calm", "tense"), said=rows["label"] + np.arange(60) / 99
    )
    with pytest.raises(ProbekitError, match="--scores-for"):
        cell(rows)
    assert cell(rows, scores_for="Calm").reporters["self-report"].value == 1
    assert cell(rows, scores_for="tense").verdict == "inverted"


def test_numeric_codes_are_not_taken_for_scores():
    rows = table(60)
    with pytest.raises(ProbekitError, match="--alias"):
        cell(rows.assign(said=rows["label"] + 1))
    recoded = cell(rows.assign(said=rows["label"] + 1), aliases={"1": "0", "2": "1"})
    assert recoded.reporters["self-report"].value == 1
    failed = cell(rows.assign(said=rows["label"].mask(np.arange(60) < 3, -1)))
    assert (failed.metric, failed.reporters["self-report"].missing) == ("balanced_accuracy", 3)


def test_the_embeddings_of_each_text_column_feed_the_layer0_probe():
    from probekit.model.loading import wrap_model
    from tests.tiny import tiny_network, tiny_tokenizer

    rows = table(80).assign(context=lambda rows: np.where(rows["label"], "the cat", ""))
    model = wrap_model(tiny_network(), tiny_tokenizer())
    assert cell(rows, text=["text", "context"], embeddings=model).reporters["layer0"].value > 0.95
    assert cell(rows, embeddings=model).reporters["layer0"].value < 0.7


def test_the_kept_trials_give_the_same_verdict(tmp_path):
    result = command(tmp_path, table(60, skill=0.8), "--json", "--out", str(out := tmp_path / "out"))
    again = CliRunner().invoke(main, ["verdict", str(out / "trials.csv"), "--json"])
    assert json.loads(result.stdout)["cells"] == json.loads(again.stdout)["cells"]
    assert (out / "figures" / "verdict.png").is_file()
    assert len(pd.read_csv(out / "readings.csv")) == 60


def test_other_peoples_files_are_not_overwritten(tmp_path):
    (tmp_path / "trials.csv").write_text("mine")
    result = command(tmp_path, table(60), "--out", str(tmp_path))
    assert (result.exit_code, (tmp_path / "trials.csv").read_text()) == (2, "mine")


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        ({"label": 1}, [], "fewer than two classes"),
        ({"label": range(60)}, [], "60 values"),
        ({"said": "high"}, [], "--alias"),
        ({"text": "the same text"}, [], "1 group(s)"),
        ({}, ["--text", "label"], "no other option names"),
        ({}, ["--text", "txet"], "Did you mean 'text'"),
        ({}, ["--alias", "high=2"], "no class of the truth"),
        ({}, ["--alias", "high"], "WORD=CLASS"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, change, flags, cause):
    result = command(tmp_path, table(60).assign(**change), *flags)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_a_plain_review_imports_no_torch(tmp_path):
    table(40).to_csv(path := tmp_path / "rows.csv", index=False)
    arguments = ["review", str(path), "--truth", "label", "--answer", "said", "--out", str(tmp_path / "out")]
    script = (
        f"import sys; from probekit.cli.main import main; main({arguments}, standalone_mode=False);"
        "sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    )
    assert (
        b"self-report"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    )
