"""`probekit audit`: write a biofeedback study from flags, and run it."""

from pathlib import Path
from typing import Any

import click

from probekit.cli.options import (
    FOLDER,
    MODEL_KEYWORDS,
    cache_dir_option,
    data_options,
    default_out,
    dry_run_option,
    layers_option,
    model_options,
)
from probekit.cli.output import details_option, json_option
from probekit.cli.study import print_outcome, print_preview
from probekit.model.source import DEFAULT_ENCODER


@click.command()
@model_options
@click.option("--data", metavar="FILE", help="The texts.  [default: the built-in sentences]")
@data_options
@click.option(
    "--out",
    type=FOLDER,
    help="The study's folder.  [default: analyses/MODEL-DATA]",
)
@cache_dir_option
@layers_option("a saved probe's own, else the middle one")
@click.option(
    "--axes",
    metavar="LIST",
    help="Of logistic, pc<N>, relabel, opaque, random, kmeans<K>, or the file of a probe or a vector.  "
    "[default: logistic,pc1,relabel]",
)
@click.option(
    "--pool",
    type=click.Choice(["mean", "last"]),
    help="A text's state: its tokens' mean, or its last token's.  [default: a saved probe's own, else mean]",
)
@click.option("--shots", type=click.IntRange(min=2), help="Demonstrations in an episode.  [default: 32]")
@click.option("--queries", type=click.IntRange(min=2), help="Queries in an episode.  [default: 32]")
@click.option("--episodes", type=click.IntRange(min=1), help="Episodes in a cell.  [default: 24]")
@click.option("--seed", type=int, help="Every random choice follows from it.  [default: 0]")
@click.option(
    "--observer", metavar="MODEL", multiple=True, help="Another language model as a rival. Repeatable."
)
@click.option("--crossed", is_flag=True, help="Have every model report on every model's labels.")
@click.option(
    "--encoder",
    metavar="MODEL",
    multiple=True,
    help=f"A probe on this sentence encoder as a rival. Repeatable.  [default: {DEFAULT_ENCODER}]",
)
@click.option("--no-encoder", is_flag=True, help="Leave the sentence encoder out.")
@click.option(
    "--mirror/--no-mirror",
    default=None,
    help="The mirror test: the same tokens, with the state moved into each class.  [default: on]",
)
@click.option(
    "--shuffled", is_flag=True, help="The same model with shuffled demonstration labels as a rival."
)
@click.option("--twins", is_flag=True, help="Measure how far pushes of a fixed size move the report.")
@click.option("--curves", is_flag=True, help="Draw learning curves.")
@dry_run_option
@details_option
@json_option
def audit(out: Path | None, dry_run: bool, details: bool, as_json: bool, **flags: Any) -> None:
    """Label a model's states, ask it to predict the labels, and say what its answers show.

    A folder that already holds a study keeps its encoder and its mirror test, unless a flag changes them.
    """
    from probekit.api.studies import run_and_draw
    from probekit.study.pipeline import Pipeline

    if flags["encoder"] and flags["no_encoder"]:
        raise click.UsageError("Give either --encoder or --no-encoder, not both.")
    folder = out or default_out(flags["model"], flags["data"])
    pipeline = Pipeline(folder, settings=_settings(flags, _choices_so_far(folder)))
    if dry_run:
        print_preview(pipeline, as_json)
        return
    pipeline.check()
    pipeline.save_settings()
    print_outcome(pipeline.folder.path, run_and_draw(pipeline), details=details, as_json=as_json)


def _choices_so_far(folder: Path) -> dict[str, Any]:
    """The tables that hold the choice of encoder and of the mirror test: the folder's own, or a new study's."""
    from probekit.kinds.biofeedback.settings import BiofeedbackSettings
    from probekit.store.study import StudyFolder

    study, new = StudyFolder(folder), BiofeedbackSettings.new_defaults
    if not study.settings_path.is_file():
        return new
    stored = {name: table for name, table in study.read_settings().items() if isinstance(table, dict)}
    return {name: {key: stored.get(name, {}).get(key) for key in keys} for name, keys in new.items()}


def _settings(flags: dict[str, Any], so_far: dict[str, Any]) -> dict[str, Any]:
    take = flags.pop
    encoders, no_encoder, mirror = (
        [_anchored(name) for name in take("encoder")],
        take("no_encoder"),
        take("mirror"),
    )
    encoder = {"encoder": encoders[0] if len(encoders) == 1 else encoders or None}
    model = {"name": take("model")} | {key: take(key) for key in MODEL_KEYWORDS}
    axes, cache_dir = take("axes"), take("cache_dir")
    settings = {
        "kind": "biofeedback",
        "seed": take("seed"),
        "cache_dir": cache_dir and str(cache_dir.resolve()),
        "model": model | {key: _anchored(model[key]) for key in ("name", "adapter")},
        "labels": {
            "layers": take("layers"),
            "pool": take("pool"),
            "axes": axes and [_axis(name.strip()) for name in axes.split(",")],
        },
        "episodes": {"count": take("episodes"), "shots": take("shots"), "queries": take("queries")},
        "observers": {
            "models": [_anchored(name) for name in take("observer")],
            "crossed": take("crossed"),
            **(encoder if encoders or no_encoder else so_far["observers"]),
        },
        "mirror": so_far["mirror"] if mirror is None else {"enabled": mirror},
        "controls": {"shuffled": take("shuffled")},
        "twins": {"enabled": take("twins")},
        "curves": {"enabled": take("curves")},
    }
    data = take("data")
    is_local = data is not None and "://" not in data
    return _without_unset(
        settings | {"data": {"file": str(Path(data).absolute()) if is_local else data, **flags}}
    )


def _anchored(name: str | None) -> str | None:
    """A path on the command line is relative to here, but one in study.toml is relative to the study."""
    return str(Path(name).absolute()) if name and Path(name).exists() else name


def _axis(name: str) -> str:
    return str(Path(name).absolute()) if Path(name).suffix else name


def _without_unset(table: dict[str, Any]) -> dict[str, Any]:
    return {k: _without_unset(v) if isinstance(v, dict) else v for k, v in table.items() if v is not None}
