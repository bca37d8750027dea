"""What every verb shares: where the store is, how results are printed, and how errors end the process."""

import functools
import json
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from cas.errors import Error, file_errors
from sciencediscovery import __version__

if TYPE_CHECKING:
    from pathlib import Path

    from sciencediscovery.sdk.project import Project

Command = Callable[..., Any]

_CLEAR_LINE = "\x1b[K"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass
class Location:
    data_dir: str | None = None
    url: str | None = None
    token: str | None = None
    project: str | None = None


def _location_option(name: str, metavar: str, text: str) -> Callable[[Command], Command]:
    """An option that says where the store is. It may come before the verb or after it."""

    def remember(context: click.Context, option: click.Parameter, value: str | None) -> None:
        if value is not None:
            setattr(context.find_root().ensure_object(Location), str(option.name), value)

    variable = "SCIENCEDISCOVERY_" + name.upper().replace("-", "_")
    return click.option(
        f"--{name}", metavar=metavar, expose_value=False, callback=remember, help=f"{text} [env: {variable}]"
    )


data_dir_option = _location_option("data-dir", "DIR", "The store's directory.")
project_option = _location_option("project", "NAME", "The project.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def location_options(command: Command) -> Command:
    url, token = _location_option("url", "URL", "A server to use."), _location_option("token", "TOKEN", "Its token.")
    return data_dir_option(url(token(project_option(command))))


def location() -> Location:
    return click.get_current_context().find_root().ensure_object(Location)


def data_dir() -> "Path":
    from sciencediscovery import config

    return config.data_directory(location().data_dir)


def local_data_dir() -> "Path":
    """The data directory, for a verb that cannot use a server."""
    from sciencediscovery import config

    if location().url or (config.setting("URL") and not (location().data_dir or config.setting("DATA_DIR"))):
        raise click.UsageError("This verb does not go over REST. Run it on the server's machine, with --data-dir.")
    return data_dir()


def with_project(command: Command, *, create: bool = False) -> Command:
    """Give a client verb its project, over REST or from the data directory, as its first argument."""

    @location_options
    @functools.wraps(command)
    def connected(**arguments: Any) -> Any:
        return command(connect(create=create), **arguments)

    return connected


# Only a verb that brings something new may create a store. For any other, that would hide a wrong or unmounted path.
with_project_creating_store = functools.partial(with_project, create=True)


def connect(*, create: bool = False) -> "Project":
    from sciencediscovery import config
    from sciencediscovery.sdk import project

    where = location()
    url = where.url or (None if where.data_dir else config.setting("URL"))
    if url and "://" not in url:
        raise click.UsageError(f"The URL must start with http:// or https://, as in http://{url}")
    return project.connect(url or data_dir(), token=where.token, project=where.project, create=create)


def say(text: str = "", *, err: bool = False) -> None:
    """Print text, with control characters as escapes, so that recorded text cannot control the terminal."""
    click.echo(safe(text), err=err)


def safe(text: str) -> str:
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def print_json(value: Any) -> None:
    import msgspec

    say(json.dumps(msgspec.to_builtins(value), indent=2))


def report(value: Any, text: str, *, as_json: bool) -> None:
    if as_json:
        print_json(value)
    else:
        say(text)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns, one line a row. Only a terminal has its lines cut to fit."""
    import shutil

    lines = [list(headings), *([safe(" ".join(str(cell).split())) for cell in row] for row in rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(headings))]
    room = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    click.echo("\n".join("  ".join(map(str.ljust, line, widths))[:room].rstrip() for line in lines))


@contextmanager
def working(description: str) -> Iterator[Callable[[str], None]]:
    """Show on a terminal that long work goes on. The block may update the text.

    A timer draws it, since a thread would keep `cas.system.parallel` from using processes.
    """
    started = time.monotonic()

    def update(text: str) -> None:
        nonlocal description
        description = text

    def draw(*_signal: object) -> None:
        line = f"{time.monotonic() - started:.0f} s  {safe(' '.join(description.split()))}"
        os.write(2, f"\r{line[: (os.get_terminal_size(2).columns or 80) - 1]}{_CLEAR_LINE}".encode())

    if on_terminal := os.isatty(2):
        signal.signal(signal.SIGALRM, draw)
        signal.setitimer(signal.ITIMER_REAL, 0.5, 0.25)
    try:
        yield update
    finally:
        if on_terminal:
            signal.setitimer(signal.ITIMER_REAL, 0)
            os.write(2, f"\r{_CLEAR_LINE}".encode())


class _Main(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with file_errors():
                try:
                    return super().invoke(ctx)
                except BrokenPipeError:  # As in `| head`, which is no fault.
                    sys.stdout = sys.stderr
                    ctx.exit(141)
        except Error as error:
            say(f"Error {error}", err=True)
            ctx.exit(1)


@click.group(cls=_Main, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
@location_options
def main() -> None:
    """The flight recorder and time machine for AI agents that do science.

    A TARGET is a run (its last turn), RUN@TURN, a ref's name or a digest. The start of an id or digest will do.
    """
