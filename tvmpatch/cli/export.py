"""`tvmpatch export`."""

from pathlib import Path
from typing import Annotated

import typer

from ..deploy.exporter import export_entries
from ..deploy.selection import deployable
from . import options
from .options import Only, Shape, Source


def export(
    output: Annotated[Path, typer.Option("--output", "-o", help="The bundle's folder.")],
    source: Source = None,
    shape: Shape = None,
    only: Only = None,
    target: Annotated[
        str | None, typer.Option(help="As for tune. Default: any processor of this architecture.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="Part of the file names and C names. Default: the folder's.")] = None,
    dynamic: Annotated[bool, typer.Option("--dynamic", help="Leave the batch and the image's size free.")] = False,
) -> None:
    """Write a bundle: a library, its C header and a manifest."""
    listed = deployable(options.workloads(source, shape, only), dynamic)
    export_entries(listed, output, target, name)
    print(f"Wrote {output} with {', '.join(entry.name for entry in listed)}")
