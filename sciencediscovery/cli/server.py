"""Running the server."""

import os
import re

import click

from sciencediscovery.cli.base import data_dir, data_dir_option, main, say


@main.command()
@click.option("--bind", default="127.0.0.1:8000", show_default=True, metavar="HOST:PORT")
@click.option(
    "--workers",
    type=click.IntRange(1),
    default=min(8, max(2, os.cpu_count() or 1)),
    help="Processes. [default: one a core, 2 to 8]",
)
@click.option("--demo", is_flag=True, help="Also record a small scripted agent, to have something to look at.")
@data_dir_option
def serve(bind: str, workers: int, demo: bool) -> None:
    """Serve the API and the browser. The first time, create the store and its admin."""
    from sciencediscovery import serve as server

    if not (address := re.fullmatch(r"(?:\[?(.*?)\]?:)?([0-9]{1,5})", bind)) or int(address[2]) >= 2**16:
        raise click.BadParameter("expected HOST:PORT, such as 127.0.0.1:8000", param_hint="--bind")
    server.serve(data_dir(), address[1] or "127.0.0.1", int(address[2]), workers=workers, demo=demo, say=say)
