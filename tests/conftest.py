import gc
from pathlib import Path

import numpy as np
import pytest

from probekit.model.source import DEFAULT_ENCODER
from probekit.seeds import named_rng


@pytest.fixture(scope="session")
def shared_data():
    """Public data sets that are kept beside the repository, not in it."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are absent")
    return folder


@pytest.fixture
def gpu():
    from probekit.model.loading import pick_device

    device = pick_device(None)
    if device.type == "cpu":
        pytest.skip("there is no GPU")
    return device


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A saved tiny Llama. Tests must not change it."""
    from tests.tiny import save_tiny

    return save_tiny(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes most of a tiny audit's time."""
    monkeypatch.setattr("probekit.api.studies.update_figures", lambda *_: [])


@pytest.fixture(scope="session", autouse=True)
def own_settings(tmp_path_factory):
    """What a test trusts is not remembered for the user."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """A study collects garbage after each model, which would walk all that torch has imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def forget_plugins():
    from probekit.lab import plugins

    yield
    for name in plugins._REGISTERED.keys() - set(plugins.KINDS):
        del plugins._REGISTERED[name]


@pytest.fixture
def default_encoder(monkeypatch, tiny_folder):
    """A study's default encoder is the tiny model, so that nothing is downloaded."""
    from probekit.lab.models import Models

    def locate(models, name, real=Models.locate):
        return str(tiny_folder) if name == DEFAULT_ENCODER else real(models, name)

    monkeypatch.setattr(Models, "locate", locate)


@pytest.fixture(autouse=True)
def default_encoder_of_reviews(monkeypatch):
    """It knows nothing, so that a win stands and nothing is downloaded."""
    from probekit.api import reviewing

    def encode(model, texts, real=reviewing._encode):
        if model != DEFAULT_ENCODER:
            return real(model, texts)
        return np.array([named_rng(0, text).normal(size=4) for text in texts])

    monkeypatch.setattr(reviewing, "_encode", encode)
