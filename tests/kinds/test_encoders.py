"""Sentence encoders as rivals. A tiny model stands in for one, and a missing folder for an offline node."""

import shutil

import numpy as np
import pytest
import torch
import transformers

import probekit
from probekit.model.encoder import Encoder
from probekit.study.pipeline import Pipeline
from tests.audits import invoke, small_study, write_study
from tests.tiny import save_tiny

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def encoder(tmp_path):
    return save_tiny(tmp_path / "encoder", seed=1)


@pytest.fixture
def embedded(monkeypatch):
    rows, embed = [], Encoder.embed
    monkeypatch.setattr(Encoder, "embed", lambda self, new, **k: rows.extend(new) or embed(self, new, **k))
    return rows


def study_with(folder, model, encoder, *, rows=120, axes=("pc1",), **observers):
    observers = {"basic": ["layer0"], "encoder": encoder, **observers}
    return small_study(folder, model, rows, labels={"axes": list(axes)}, observers=observers)


def test_each_text_is_encoded_once_across_studies(tmp_path, tiny_folder, encoder, embedded):
    probekit.run(study_with(tmp_path / "a", tiny_folder, str(encoder)))
    probekit.run(study_with(tmp_path / "b", tiny_folder, str(encoder), rows=130))
    assert len(embedded) == 130
    ids = transformers.AutoTokenizer.from_pretrained(encoder)(probekit.read_items()[5].text).input_ids
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(encoder)(torch.tensor([ids]))[0][0].mean(0)
    np.testing.assert_allclose(np.load(tmp_path / "b/steps/encode.npy")[5], expected, atol=1e-4)
    assert invoke("cache", "verify", "--cache-dir", tmp_path / "cache").exit_code == 0

    save_tiny(encoder, seed=2)
    probekit.run(tmp_path / "a")
    assert len(embedded) == 250


def test_several_encoders_are_rivals_and_the_first_keeps_its_name(tmp_path, tiny_folder, encoder):
    svm = [{"estimator": "sklearn.svm.SVC", "features": "encoder"}]
    folder = study_with(tmp_path / "s", tiny_folder, str(encoder), classifiers=svm)
    alone = probekit.run(folder).cells[0].reporters
    outcome = Pipeline(write_study(folder, observers={"encoder": [str(encoder), str(tiny_folder)]})).run()
    (cell,) = outcome.judgement.cells
    assert outcome.ran == ["encode-2", "baseline"] and cell.rivals == "pretrained"
    assert {name: cell.reporters[name] for name in alone} == alone
    assert cell.reporters["encoder 2 (full)"] != alone["encoder (full)"]


@pytest.mark.parametrize("lost", ["config.json", "model.safetensors"])
def test_an_optional_encoder_is_skipped_and_joins_later_without_changing_a_label(
    tmp_path, tiny_folder, encoder, caplog, lost
):
    svm = [{"estimator": "sklearn.svm.SVC", "features": "encoder"}]
    folder = study_with(
        tmp_path / "s", tiny_folder, str(encoder), axes=["opaque"], encoder_optional=True, classifiers=svm
    )
    write_study(folder, mirror={"enabled": True})
    shutil.move(encoder / lost, tmp_path)
    (cell,) = probekit.run(folder).cells
    assert cell.rivals == "word-level" and not any("encoder" in name for name in cell.reporters)
    assert "Going on without" in caplog.text and "word-level" in invoke("verdict", folder).stdout
    assert Pipeline(folder).runner.outdated() == []

    labels = (folder / "labels.csv").read_bytes()
    shutil.move(tmp_path / lost, encoder)
    outcome = Pipeline(folder).run()
    assert (outcome.ran, outcome.judgement.cells[0].rivals) == (["encode", "baseline"], "pretrained")
    probekit.run(
        study_with(tmp_path / "online", tiny_folder, str(encoder), axes=["opaque"], encoder_optional=True)
    )
    assert (tmp_path / "online/labels.csv").read_bytes() == labels

    (encoder / "config.json").unlink()
    again = Pipeline(folder).run()
    assert (again.ran, again.judgement.cells[0].rivals) == ([], "pretrained")


def test_an_encoder_that_the_user_names_still_shapes_the_opaque_axis(tmp_path, tiny_folder, encoder):
    axes = []
    for optional in (True, False):
        folder = study_with(
            tmp_path / "s", tiny_folder, str(encoder), axes=["opaque"], encoder_optional=optional
        )
        probekit.run(folder)
        axes.append((folder / "axes.json").read_bytes())
    assert axes[0] != axes[1]


def test_a_users_classifier_is_a_supplied_rival(tmp_path, tiny_folder):
    observers = {"basic": ["length"], "classifiers": [{"estimator": "sklearn.svm.SVC"}]}
    folder = small_study(tmp_path / "s", tiny_folder, labels={"axes": ["pc1"]}, observers=observers)
    assert probekit.run(folder).cells[0].rivals == "supplied"
