"""`probekit verdict` and `probekit figure`, which need neither model nor cache."""

from pathlib import Path
from typing import Any

import click

from probekit.cli.options import FOLDER, file_options
from probekit.cli.output import details_option, json_option, print_json, printable
from probekit.cli.verdict_text import print_judgement

_EXISTING = click.Path(exists=True, path_type=Path)


@click.command()
@click.argument("paths", metavar="DIR... | TRIALS.csv", nargs=-1, required=True, type=_EXISTING)
@click.option(
    "--margin", type=float, help="The smallest lead that matters.  [default: the study's, else 0.05]"
)
@click.option(
    "--format",
    "style",
    type=click.Choice(["text", "latex", "markdown", "csv"]),
    default="text",
    show_default=True,
    help="How the result is printed. LaTeX needs the packages booktabs and longtable.",
)
@file_options
@details_option
@json_option
def verdict(
    paths: tuple[Path, ...], margin: float | None, style: str, details: bool, as_json: bool, **options: Any
) -> None:
    """Judge a study, several studies together, or any table of trials.

    Holm's correction covers all the cells together.
    """
    from probekit.api.verdicts import judge, load_study
    from probekit.plots.tables import as_csv, as_latex, as_markdown

    if as_json and style != "text":
        raise click.UsageError("Give either --json or --format, not both.")
    if not all(path.is_dir() for path in paths):
        if len(paths) > 1:
            raise click.UsageError("Name study folders, or one table of trials.")
        judgement = judge(paths[0], **({} if margin is None else {"margin": margin}), **options)
    else:
        judgement = load_study(*paths, margin=margin).judgement
    if as_json:
        print_json(judgement.to_dict())
    elif style == "text":
        print_judgement(judgement, details=details)
    else:
        write = {"latex": as_latex, "markdown": as_markdown, "csv": as_csv}[style]
        # Bytes, so that a file gets UTF-8 and its own line ends on every system.
        click.echo(write(judgement).encode(), nl=False)


@click.command()
@click.argument("folders", metavar="DIR...", nargs=-1, required=True, type=FOLDER)
@click.option(
    "--out",
    type=FOLDER,
    help="Where the figures go.  [default: DIR/figures; for several studies, ./figures]",
)
@click.option(
    "--width",
    type=click.FloatRange(min=2, max=40),
    metavar="INCHES",
    help="The column's width, such as 3.3 or 6.9.  [default: each figure's own]",
)
@json_option
def figure(folders: tuple[Path, ...], out: Path | None, width: float | None, as_json: bool) -> None:
    """Draw a study's figures, or several studies' cells in one, as PDF, SVG and PNG."""
    from probekit.api.verdicts import load_study

    paths = load_study(*folders).save_figures(out, width=width)
    if as_json:
        print_json({"figures": [str(path) for path in paths]})
    else:
        click.echo(printable("\n".join(map(str, paths))))
