"""One look for every figure: a colour-blind-safe colour per role, embedded fonts, text kept as text."""

import io
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from probekit.store.atomic import atomic_path
from probekit.store.tables import write_table

log = logging.getLogger(__name__)

# From Okabe and Ito's palette.
ROLE_COLOURS = {"self": "#D55E00", "observer": "#0072B2", "control": "#CC79A7", "ceiling": "#009E73"}
CHANCE_LINE: dict[str, Any] = {"color": "#555555", "linestyle": (0, (4, 3)), "linewidth": 0.8, "zorder": 1}

# With each one's metadata. Without a date, the same numbers give the same bytes.
FORMATS: dict[str, dict[str, Any]] = {"png": {}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}

_FONT, _SMALLEST_FONT = 8.0, 6.0
_width: ContextVar[float | None] = ContextVar("figure_width", default=None)
_kept: ContextVar[dict[str, "StyledFigure"] | None] = ContextVar("kept_figures", default=None)
_STYLE: dict[Any, Any] = {
    "axes.titlesize": "medium",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#E6E6E6",
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "svg.fonttype": "path",
    "svg.hashsalt": "probekit",
    "savefig.dpi": 200,
    # A dollar sign in a user's text must not start a formula.
    "text.parse_math": False,
    "text.usetex": False,
}


class StyledFigure(Figure):
    """Keeps its style when it is saved later, and shows itself in a notebook without pyplot."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._style: dict[Any, Any] = _STYLE | {"font.size": matplotlib.rcParams["font.size"]}

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with matplotlib.rc_context(self._style):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png", dpi=120)
        return image.getvalue()


def figures_of(draw: Callable[[Path], Any], *, width: float | None = None) -> dict[str, StyledFigure]:
    """The figures that `draw(folder)` would save, by name. No file is written."""
    token = _kept.set(kept := dict[str, StyledFigure]())
    try:
        with column_width(width):
            draw(Path())
    finally:
        _kept.reset(token)
    return kept


@contextmanager
def column_width(inches: float | None) -> Iterator[None]:
    """Every figure within is this wide. With None, each has its own natural width."""
    token = _width.set(inches)
    try:
        yield
    finally:
        _width.reset(token)


def fits(natural_width: float) -> bool:
    """Whether a figure of this width stays legible at the one that was asked for."""
    return _scale(natural_width) * _FONT >= _SMALLEST_FONT


@contextmanager
def figure_files(stem: Path, numbers: pd.DataFrame, *, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of this natural size in inches; then save it in every format, and `numbers` as CSV."""
    scale = _scale(width)
    if not fits(width):
        log.warning(
            "At this width, the text of %s is only %.1f pt. It is drawn for %.1f inches.",
            *(stem.name, scale * _FONT, width),
        )
    with matplotlib.rc_context(_STYLE | {"font.size": scale * _FONT}):
        figure = StyledFigure(figsize=(_width.get() or width, scale * height), layout="constrained")
        yield figure
        if (kept := _kept.get()) is not None:
            kept[stem.name] = figure
            return
        for suffix, metadata in FORMATS.items():
            with atomic_path(stem.with_name(f"{stem.name}.{suffix}")) as temporary:
                figure.savefig(temporary, format=suffix, metadata=metadata)
    write_table(stem.with_name(f"{stem.name}.csv"), numbers)


def _scale(natural_width: float) -> float:
    return min(1.0, (_width.get() or natural_width) / natural_width)
