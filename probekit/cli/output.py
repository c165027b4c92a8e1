"""Results go to stdout, as text for people or as one versioned JSON document."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

from probekit.stats.results import JSON_VERSION

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document on stdout.")
details_option = click.option("--details", is_flag=True, help="Print all that the short answer leaves out.")


def print_json(document: Mapping[str, Any]) -> None:
    click.echo(json.dumps({"version": JSON_VERSION, **document}, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, title: str | None = None) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(name, overflow="fold") for name in header)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    if title:
        console.print(printable(title), style="bold")
    console.print(table)


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)
