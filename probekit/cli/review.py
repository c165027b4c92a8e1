"""`probekit review`: the verdict on someone else's table of inputs, labels and answers."""

import textwrap
from pathlib import Path
from typing import Any

import click

from probekit.cli.options import FOLDER, file_options, loading_options
from probekit.cli.output import details_option, json_option, print_json, print_table, printable
from probekit.cli.verdict_text import print_judgement
from probekit.model.source import MODEL_KEYWORDS

_SHOWN_CHARACTERS = 36


def _parse_aliases(
    context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> dict[str, str]:
    aliases: dict[str, str] = {}
    for text in texts:
        word, _, name = text.rpartition("=")
        if not word.strip():
            raise click.BadParameter(f"{text!r} is not WORD=CLASS. Write, for example, high=1.")
        if aliases.setdefault(word.strip().lower(), name) != name:
            raise click.BadParameter(f"{word!r} is given two meanings. Remove one.")
    return aliases


@click.command()
@click.argument("file")
@click.option("--text", metavar="COLUMN", multiple=True, help="What the model was shown. Repeat for several.")
@click.option("--truth", metavar="COLUMN", required=True, help="The true label of each row.")
@click.option("--answer", metavar="COLUMN", required=True, help="The model's answer: free text, or a score.")
@click.option("--group", metavar="COLUMN", help="Rows that stay together.  [default: near-duplicates]")
@click.option(
    "--alias",
    "aliases",
    metavar="WORD=CLASS",
    multiple=True,
    callback=_parse_aliases,
    help="An answer that means this class; with no CLASS, one that means no answer. Repeatable.",
)
@click.option("--scores-for", metavar="CLASS", help="The answers are scores, and a higher one means CLASS.")
@click.option("--embeddings", metavar="MODEL", help="Add a probe on this model's layer-0 embeddings.")
@click.option("--margin", type=float, default=0.05, show_default=True, help="The smallest lead that matters.")
@click.option("--seed", type=int, default=0, show_default=True, help="Decides the folds.")
@click.option(
    "--out",
    type=FOLDER,
    help="A folder for the trials, the reading of each answer, the verdict and its figure.",
)
@file_options
@loading_options
@details_option
@json_option
def review(
    file: str, embeddings: str | None, out: Path | None, details: bool, as_json: bool, **options: Any
) -> None:
    """Judge a table of any model's answers against observers fitted on its texts."""
    from probekit.api import reviewing

    loading, model = {key: options.pop(key) for key in MODEL_KEYWORDS}, None
    if out is not None:
        if Path(file).resolve() in (out.resolve() / "trials.csv", out.resolve() / "readings.csv"):
            raise click.UsageError("--out would overwrite FILE. Choose another folder.")
        reviewing.check_folder(out)
    if embeddings is not None:
        from probekit.model.loading import load_model

        model = load_model(embeddings, **loading)
    elif any(loading.values()):
        raise click.UsageError("Options for loading a model need --embeddings MODEL.")
    result = reviewing.review(file, embeddings=model, **options)
    if out is not None:
        result.save(out)
    if as_json:
        print_json(result.to_dict())
        return
    rows = (
        [row["read_as"] or "(missing)", row["how"], row["count"], _shown(row["examples"])]
        for row in result.answer_counts()
    )
    print_table(["read as", "how", "answers", "such as"], rows, title="Answers")
    click.echo()
    if out is not None:
        click.echo(printable(f"The trials, readings and figure are in {out}.\n"))
    print_judgement(result.judgement, details=details)


def _shown(examples: list[str]) -> str:
    quoted = [
        repr(text if len(text) < _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "...") for text in examples
    ]
    return textwrap.fill(", ".join(quoted), _SHOWN_CHARACTERS + 6)
