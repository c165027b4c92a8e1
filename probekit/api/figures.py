"""Joins studies' results to their plots. Each function returns PNG files; the other formats lie beside them."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from probekit import __version__
from probekit.errors import ProbekitError
from probekit.stats.results import Judgement
from probekit.store.study import StudyFolder
from probekit.study.registry import module_name
from probekit.study.results import judge_study, judge_together

_DRAWN = "steps/figures.json"


def draw_studies(paths: Sequence[Path], *, out: Path | None = None, width: float | None = None) -> list[Path]:
    from probekit.plots.style import column_width

    with column_width(width):
        return _draw_studies([StudyFolder(path) for path in paths], out)


def _draw_studies(folders: Sequence[StudyFolder], out: Path | None) -> list[Path]:
    from probekit.plots.verdicts import draw_verdicts

    if len(folders) == 1:
        judgement = judge_study(folders[0])
        return (
            _draw(folders[0], judgement, out) if out else update_figures(folders[0], judgement, always=True)
        )
    judgement = judge_together(folders)
    if not judgement.cells:
        raise ProbekitError("These studies have no trials to combine. Draw each on its own.")
    return [draw_verdicts(judgement, (out or Path("figures")) / "combined").with_suffix(".png")]


def update_figures(folder: StudyFolder, judgement: Judgement, *, always: bool = False) -> list[Path]:
    """Redraw a study's own figures if its results have changed, and write its report around them."""
    from probekit.plots.report import write_report
    from probekit.plots.style import FORMATS

    tables = {path.name: folder.file_digest(path.name) for path in sorted(folder.path.glob("*.csv"))}
    inputs = [__version__, folder.file_digest("verdict.json"), tables]
    last = folder.read_json(_DRAWN) or {"inputs": None, "files": []}
    if always or last["inputs"] != inputs or not all(map(folder.has, last["files"])):
        drawn = _draw(folder, judgement, folder.path / "figures")
        files = [f"figures/{path.stem}.{suffix}" for path in drawn for suffix in (*FORMATS, "csv")]
        for name in set(last["files"]) - set(files):
            folder.remove(name)
        folder.write_json(_DRAWN, last := {"inputs": inputs, "files": files})
    figures = [folder.path / name for name in last["files"] if name.endswith(".png")]
    write_report(folder, judgement, figures)
    return figures


def _draw(folder: StudyFolder, judgement: Judgement, out: Path) -> list[Path]:
    plots = import_module(f"probekit.plots.{module_name(folder.read_settings().get('kind'))}")
    return [stem.with_suffix(".png") for stem in plots.draw(folder, judgement, out)]
