"""Where results go when the user names no folder."""

import re
from pathlib import Path


def default_out(model: str, data: str | None, *, prefix: str = "") -> Path:
    name = f"{prefix}{Path(model).name}-{Path(data or 'builtin').stem}"
    return Path("analyses", re.sub(r"[^\w.-]+", "-", name))
