"""The `tvmpatch` command."""

import sys

import typer

from . import bench, export, info, tune

app = typer.Typer(
    help="Tune, time and export window operators.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (tune.tune, bench.bench, export.export, info.compile, info.info, info.cache, tune.kit, tune.adopt):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="tvmpatch")
    except (ValueError, TypeError, OSError, RuntimeError, MemoryError, ArithmeticError) as error:
        sys.exit(f"tvmpatch: {error}")
