import shutil

import pytest

from tests.lab.mishaps import START, World


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("world"), "biofeedback")


@pytest.fixture
def study(world, tmp_path):
    """A copy of a finished audit, with its data, its model and its cache inside it."""
    return shutil.copytree(world.fresh(START)[0], tmp_path / "study")
