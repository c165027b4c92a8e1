"""How a result shows itself in a notebook: as its table and its first figure."""

import base64
import html
from pathlib import Path
from typing import TYPE_CHECKING, Any

from probekit.errors import ProbekitError, suggest

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Displayed:
    """A subclass has a `table`, and draws its figures in `_draw`."""

    def figure(self, name: str | None = None, *, width: float | None = None) -> "Figure":
        """A matplotlib figure, by default the first. `width` is in inches. No file is written."""
        from probekit.plots.style import figures_of

        figures = figures_of(self._draw, width=width)
        if not figures or name not in (None, *figures):
            known = suggest(str(name), figures) if figures else "This result has none."
            raise ProbekitError(f"There is no figure{f' {name!r}' if name else ''}. {known}")
        return figures[name] if name else next(iter(figures.values()))

    def _draw(self, out: Path) -> Any:
        raise NotImplementedError

    def _shown(self) -> tuple[str, Any]:
        """A sentence, and a table."""
        return repr(self), self.table  # type: ignore[attr-defined]

    def _repr_html_(self) -> str:
        from probekit.plots.style import figures_of

        sentence, table = self._shown()
        parts = [
            f"<p>{html.escape(sentence)}</p>",
            table.to_html(index=False, na_rep="", float_format="{:.3g}".format),
        ]
        for name, figure in list(figures_of(self._draw).items())[:1]:
            image = base64.b64encode(figure._repr_png_()).decode()
            parts.append(f'<img alt="The figure {html.escape(name)}" src="data:image/png;base64,{image}">')
        # Or a notebook would read a user's dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
