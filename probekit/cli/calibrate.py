"""`probekit calibrate`: a finished study's false-alarm rate and power."""

import math
import textwrap
from pathlib import Path

import click

from probekit.cli.options import cache_dir_option, study_argument
from probekit.cli.output import json_option, print_json, print_table, printable


@click.command()
@study_argument
@click.option(
    "--simulations", type=int, default=500, show_default=True, help="Simulated repeats of the study."
)
@click.option("--seed", type=int, default=0, show_default=True, help="Decides the simulations.")
@cache_dir_option
@json_option
def calibrate(folder: Path, simulations: int, seed: int, cache_dir: Path | None, as_json: bool) -> None:
    """Find a study's false-alarm rate, and the smallest lead that it would detect."""
    from probekit.api import calibrating

    result = calibrating.calibrate(folder, simulations=simulations, seed=seed, cache_dir=cache_dir)
    if as_json:
        print_json(result.to_dict())
        return
    alarms = (
        [row["reporter"], f"{row['rate']:.1%}", f"{row['low']:.1%} to {row['high']:.1%}"]
        for row in result.rates.false_alarms.to_dict("records")
    )
    print_table(["a reporter that", "rate", "95% interval"], alarms, title="False alarms, in any cell")
    click.echo()
    leads = (
        [
            row["cell"],
            row["best_rival"],
            f"{row['rival_auroc']:.3f}",
            *map(_lead, (row["lead_steady"], row["lead_uneven"])),
        ]
        for row in result.rates.cells.to_dict("records")
    )
    header = ["cell", "best rival", "its AUROC", "steady skill", "uneven skill"]
    print_table(header, leads, title="The smallest lead that is found 80% of the time")
    click.echo(
        printable(f"\n{textwrap.fill(result.sentence, 80)}\n\nThe tables and figure are in {result.folder}.")
    )


def _lead(lead: float) -> str:
    return "none" if math.isnan(lead) else f"{lead:.3f}"
