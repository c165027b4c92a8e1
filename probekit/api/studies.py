"""Writing and running studies."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from probekit.api.figures import update_figures
from probekit.errors import ProbekitError
from probekit.stats.results import Judgement
from probekit.store.study import StudyFolder
from probekit.study.pipeline import Outcome, Pipeline
from probekit.study.registry import load_kind
from probekit.study.slurm.study import run_on_slurm

if TYPE_CHECKING:
    from probekit.model.model import Model


def run_and_draw(pipeline: Pipeline, *, slurm: bool = False) -> Outcome:
    outcome = run_on_slurm(pipeline) if slurm else pipeline.run()
    return replace(outcome, figures=update_figures(pipeline.folder, outcome.judgement))


def run(
    study_dir: str | Path, *, model: "Model | None" = None, cache_dir: str | Path | None = None
) -> Judgement:
    """Run whatever is out of date in a study, and judge it. `model` stands in for the one in study.toml."""
    return run_and_draw(Pipeline(study_dir, model=model, cache_dir=cache_dir)).judgement


def init(kind: str, study_dir: str | Path) -> Path:
    """Write a commented study.toml that runs as it is, and return its path."""
    if (path := StudyFolder(study_dir).settings_path).exists():
        raise ProbekitError(f"{path} exists already. Edit it, or choose another folder.")
    Pipeline(study_dir, settings={"kind": kind, **load_kind(kind).settings.new_defaults}).save_settings()
    return path
