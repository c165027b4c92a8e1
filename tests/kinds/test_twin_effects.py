"""The twin test's finding, on tables in which each condition fails alone."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from probekit.kinds.biofeedback.twin_effects import twin_effects
from probekit.kinds.biofeedback.twins import _unrelated_labels
from probekit.probes.axes import Axis
from probekit.reporters.episodes import Episode


def finding(n_tests=1, **means):
    noise = np.random.default_rng(0).normal(0, 0.5, (4, 64))
    means = {"axis": 0.5, "other_axis": 0.0, "random": 0.0, "word_bias": 0.0} | means
    rows = pd.DataFrame({name: mean + own for (name, mean), own in zip(means.items(), noise, strict=False)})
    rows = rows.assign(cell="c", episode=np.arange(64) // 8, group=np.arange(64), push=2.0, relative_norm=0.1)
    rows["label_changed"] = means.get("label_changed", 1.0)
    return twin_effects(rows, n_tests=n_tests)["finding"].iloc[-1]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, "grounded"),
        ({"other_axis": 0.5, "random": 0.5}, "grounded"),
        ({"axis": 0.0, "other_axis": -1.0, "random": -1.0}, "not-shown"),
        ({"n_tests": 10**6}, "not-shown"),
        ({"label_changed": 0.25}, "push-too-small"),
    ],
)
def test_a_grounded_report_beats_zero_after_correction_whatever_the_controls_drew(change, expected):
    assert finding(**change) == expected


def test_the_other_axis_is_as_likely_as_its_opposite_so_its_shift_averages_zero():
    rng = np.random.default_rng(0)
    states, drawn = rng.normal(size=(40, 6)), rng.normal(size=6)
    axis = Axis("pc1", np.eye(1, 6), 0.0, 1.0)
    episode = Episode(0, axis.label(states), np.arange(40), np.arange(16), np.arange(16, 24), (0, 1))
    one, opposite = (
        _unrelated_labels(axis, states, episode, SimpleNamespace(standard_normal=lambda _, s=sign: s * drawn))
        for sign in (1, -1)
    )
    # Opposite labels are the other naming of the same prompt, which turns the shift's sign.
    assert (one + opposite == 1).all()
