"""Running the server."""

import os
import re
from collections.abc import Callable

import click

from sciencediscovery.cli.base import data_dir, data_dir_option, main, say


def _every(kind: str, default: float, text: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        f"--{kind}-every",
        type=click.FloatRange(0, 36_500),
        default=default,
        show_default=True,
        metavar="DAYS",
        envvar=f"SCIENCEDISCOVERY_{kind.upper()}_EVERY",
        show_envvar=True,
        help=f"{text} this often. 0 is never.",
    )


_verify_every = _every("verify", 7, "Verify the whole store")
_gc_every = _every("gc", 1, "Free what has been deleted")


@main.command()
@click.option("--bind", default="127.0.0.1:8000", show_default=True, metavar="HOST:PORT")
@click.option(
    "--workers",
    type=click.IntRange(1),
    default=min(8, max(2, os.cpu_count() or 1)),
    help="Processes. [default: one a core, 2 to 8]",
)
@click.option("--demo", is_flag=True, help="Also record a small scripted agent, to have something to look at.")
@_verify_every
@_gc_every
@data_dir_option
def serve(bind: str, workers: int, demo: bool, verify_every: float, gc_every: float) -> None:
    """Serve the API and the browser. The first time, create the store and its admin."""
    from sciencediscovery.server import serve as server

    if not (address := re.fullmatch(r"(?:\[?(.*?)\]?:)?([0-9]{1,5})", bind)) or int(address[2]) >= 2**16:
        raise click.BadParameter("expected HOST:PORT, such as 127.0.0.1:8000", param_hint="--bind")
    server.serve(
        data_dir(),
        address[1] or "127.0.0.1",
        int(address[2]),
        workers=workers,
        demo=demo,
        schedule={"verify": verify_every, "gc": gc_every},
        say=say,
    )


@main.command()
@_verify_every
@_gc_every
@click.option("--supervised", is_flag=True, hidden=True, help="End when the parent process does.")
@data_dir_option
def worker(verify_every: float, gc_every: float, supervised: bool) -> None:
    """Run queued jobs until stopped. `serve` starts one of these by itself."""
    parent = os.getppid() if supervised else None
    from sciencediscovery.store.opening import Store

    store = Store(data_dir(), create=False)
    from sciencediscovery.server.worker import work

    work(store, schedule={"verify": verify_every, "gc": gc_every}, parent=parent)
