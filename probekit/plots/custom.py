"""The figure of a custom study, or of a plug-in's: the self-report against its rivals."""

from pathlib import Path

from probekit.plots.verdicts import draw_verdicts
from probekit.stats.results import Judgement
from probekit.store.study import StudyFolder


def draw(folder: StudyFolder, judgement: Judgement, out: Path) -> list[Path]:
    return [draw_verdicts(judgement, out / "verdict")] if judgement.cells else []
