"""report.html: a study on one page that needs no other file, and runs no script."""

import base64
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from probekit.plots.methods import ABOUT, methods_paragraph, plugged_in
from probekit.plots.tables import effect_table, reporter_table, verdict_table
from probekit.stats.ladder import ladders, overall_sentence
from probekit.stats.results import Judgement
from probekit.store.atomic import write_if_changed
from probekit.store.study import PARADIGM, PROVENANCE, StudyFolder

# Of a figure's own pixels, so that its text is about as large as the page's.
_SHOWN_SIZE = 0.6


def write_report(folder: StudyFolder, judgement: Judgement, figures: Sequence[Path]) -> None:
    settings = folder.read_settings()
    kind, model = settings["kind"], _model_name(settings.get("model", {}))
    others = [_model_name(other) for other in settings.get("observers", {}).get("models", [])]
    encoder = settings.get("observers", {}).get("encoder", [])
    encoders = [encoder] if isinstance(encoder, str) else encoder
    about = ABOUT.get(kind) or plugged_in(folder.read_json(PARADIGM) or {})
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("probekit.plots", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = pages.get_template("report.html.jinja").render(
        kind=kind,
        model=model,
        about=about,
        answer=overall_sentence(judgement),
        ladders=ladders(judgement),
        cells={cell.cell: cell for cell in judgement.cells},
        notes=judgement.notes,
        warnings=[f"{cell.cell}: {warning}" for cell in judgement.cells for warning in cell.warnings],
        figures=[_embedded(path) for path in figures],
        verdicts=verdict_table(judgement),
        reporters={cell.cell: reporter_table(cell) for cell in judgement.cells},
        effects=effect_table(judgement),
        prompt=_text(folder, "prompt.txt"),
        methods=methods_paragraph(
            kind, about, judgement, models=[model, *others], encoders=encoders, seed=settings.get("seed", 0)
        ),
        provenance=_provenance(folder),
        settings=_text(folder, "study.toml"),
    )
    write_if_changed(folder.path / "report.html", page)


def _model_name(model: str | dict[str, Any]) -> str:
    if isinstance(model, str):
        return model
    name = str(model.get("name", "the default model"))
    name += f" at revision {model['revision']}" if model.get("revision") else ""
    return name + (f" with the adapter {model['adapter']}" if model.get("adapter") else "")


def _embedded(path: Path) -> dict[str, Any]:
    content = path.read_bytes()
    # A PNG holds its width in bytes 16 to 20.
    width = round(_SHOWN_SIZE * int.from_bytes(content[16:20]))
    return {"name": path.stem, "width": width, "data": base64.b64encode(content).decode()}


def _text(folder: StudyFolder, name: str) -> str:
    return (folder.path / name).read_text(encoding="utf-8-sig", errors="replace") if folder.has(name) else ""


def _provenance(folder: StudyFolder) -> dict[str, list[str]]:
    """Each library's version and each model's identity, with the steps that used it."""
    found: dict[str, list[str]] = {}
    records = folder.read_json(PROVENANCE) or {}
    for step, record in records.items():
        libraries = ", ".join(f"{name} {version}" for name, version in record["libraries"].items())
        for fact in dict.fromkeys([*_identities(record["sources"]), libraries]):
            found.setdefault(fact, []).append(step)
    return {fact: ["all"] if len(steps) == len(records) else steps for fact, steps in found.items()}


def _identities(sources: Any) -> Iterator[str]:
    if isinstance(sources, dict) and "engine" in sources:
        parts = {"model": sources["model"], "adapter": sources.get("adapter") or {}}
        named = [
            f"{part} {key} {value}" for part, identity in parts.items() for key, value in identity.items()
        ]
        yield ", ".join([*named, f"dtype {sources['dtype'] or 'default'}"])
    elif isinstance(sources, dict) and sources.keys() & {"commit", "files"}:
        yield ", ".join(f"encoder {key} {value}" for key, value in sources.items())
    elif isinstance(sources, dict | list):
        for inner in sources.values() if isinstance(sources, dict) else sources:
            yield from _identities(inner)
