"""The `baton` command."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from baton.errors import BatonError, TrainingError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"baton {version('baton-rl')}")
        raise typer.Exit


@app.callback()
def _baton(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Train language models with reinforcement learning."""


@app.command(context_settings={"ignore_unknown_options": True})
def train(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONFIG.yaml] [KEY=VALUE]...",
            help="A config file, settings that override it, or both.",
            show_default=False,
        ),
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Check config, data and reward without loading weights."),
    ] = False,
) -> None:
    """Train a model. model.path, data.train and reward.function are enough to start."""
    from baton.config import load_config

    overrides = list(arguments or [])
    if flag := next((argument for argument in overrides if argument.startswith("-")), None):
        raise typer.BadParameter(f"{flag} is no option. Settings are written as key=value.")
    has_file = overrides and ("=" not in overrides[0] or _is_config_file(overrides[0]))
    with _exit_statuses():
        config = load_config(overrides.pop(0) if has_file else None, overrides)
        from baton.cli.launch import launch  # imports torch, so a config error comes first

        launch(config, dry_run=dry_run)


@app.command()
def export(
    checkpoint: Annotated[
        str,
        typer.Argument(
            metavar="CHECKPOINT",
            help="A checkpoint of baton's or verl's, or a folder of them or a run for its newest.",
        ),
    ],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A folder that is new or empty.")],
    dtype: Annotated[
        str | None,
        typer.Option(help="float32, bfloat16 or float16. Else the one that the model computed in."),
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run code that comes with the model.")
    ] = False,
) -> None:
    """Turn a checkpoint into a folder for from_pretrained."""
    with _exit_statuses():
        from baton.checkpoint.export import export_model
        from baton.cli.display import Display

        with Display() as display:
            source = export_model(checkpoint, out, dtype=dtype, trust_remote_code=trust_remote_code)
            display.say(f"The model of {source} is in {out}")


@app.command()
def doctor(
    address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="A Ray cluster. Else RAY_ADDRESS, or an embedded one."
        ),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=1, help="How many to try. Else every accelerator, or every CPU node."),
    ] = None,
) -> None:
    """Check devices, versions and the cluster, and say what to fix."""
    from baton.cli.doctor import examine

    with _exit_statuses():
        problems = examine(address, workers, lambda topic, text: typer.echo(f"{topic:<10}{text}"))
    for problem in problems:
        typer.echo(f"problem: {problem}", err=True)
    if problems:
        raise typer.Exit(1)
    typer.echo("All is well.")


@contextmanager
def _exit_statuses() -> Iterator[None]:
    try:
        yield
    except BatonError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1 if isinstance(error, TrainingError) else 2) from None
    except KeyboardInterrupt:
        typer.echo("Interrupted.", err=True)
        raise typer.Exit(130) from None


def _is_config_file(argument: str) -> bool:
    """Sweeps name their folders like `lr=1e-5/`."""
    return argument.endswith((".yaml", ".yml")) and Path(argument).is_file()


def main() -> None:
    app(prog_name="baton")
