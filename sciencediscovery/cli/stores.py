"""Adopting and backing up a whole data directory."""

import functools
from pathlib import Path
from typing import Any

import click

from cas.errors import Invalid, NotFound
from sciencediscovery.cli.accounts import on_store
from sciencediscovery.cli.base import Command, data_dir, location, main, project_option, report, working


def _of_existing_store(command: Command) -> Command:
    """Other verbs create the data directory on first use. Here that would hide a mistyped path."""

    @functools.wraps(command)
    def checked(**arguments: Any) -> Any:
        from sciencediscovery import config

        if config.is_shared():
            raise Invalid(
                "LOCAL_STORE_ONLY",
                "This verb works on a data directory, and this store is in PostgreSQL and S3. To back it up, run "
                "pg_dump and then copy the bucket, with no `gc` in between. To adopt, do so locally and then `move`.",
            )
        if not location().url and not any((data_dir() / name).is_dir() for name in ("versioning", "cas")):
            raise NotFound("STORE_NOT_FOUND", f"{data_dir()} is not a data directory. Give one with --data-dir.")
        return command(**arguments)

    return checked


@main.command()
@project_option
@_of_existing_store
@on_store
def adopt(as_json: bool) -> None:
    """Take over a data directory that the original system wrote, in place. Exits with 1 if it finds damage."""
    from sciencediscovery import config
    from sciencediscovery.access.accounts import get_project
    from sciencediscovery.maintenance import adoption

    project = get_project(location().project or config.setting("PROJECT") or config.DEFAULT_PROJECT)
    with working("Adopting") as progress:
        done = adoption.adopt(project, data_dir(), progress)
    lines = [
        f"Checked {done.objects:,} objects. New in {project}: {len(done.runs):,} runs, {done.ref_moves:,} ref moves.",
        f"Newly pinned: {done.pinned:,} that no ref reaches, {done.legacy:,} of the legacy layout.",
        "Not read: the original's catalog.sqlite and audit files. The objects that they name are kept.",
    ]
    if done.not_read:
        lines.append(f"Left as they are: {', '.join(done.not_read)}")
    if done.damaged:
        lines += [f"Damaged: {fault.code}: {fault.detail}" for fault in done.damaged]
        lines.append("Run `verify` to see what the damage affects. After a repair, adopt again.")
    report(done, "\n".join(lines), as_json=as_json)
    click.get_current_context().exit(1 if done.damaged else 0)


@main.command()
@click.argument("destination", metavar="DEST", type=click.Path(file_okay=False, path_type=Path))
@_of_existing_store
@on_store
def backup(destination: Path, as_json: bool) -> None:
    """Copy the store to DEST while it is in use, or update an earlier copy. Exits with 1 if it finds damage."""
    from sciencediscovery.maintenance.backup import back_up

    with working("Backing up") as progress:
        done = back_up(data_dir(), destination, progress)
    lines = [
        f"{destination} holds {done.objects:,} objects.",
        f"Copied {done.copied:,} files ({done.bytes:,} bytes), and removed {done.removed:,}.",
    ]
    if done.not_copied:
        lines.append(f"Not part of the store, and not copied: {', '.join(done.not_copied)}")
    for lost in done.damaged:
        copy = "kept its earlier copy" if lost.copy_kept else "no copy"
        lines.append(f"Damaged: {lost.detail} The backup has {copy}.")
    report(done, "\n".join(lines), as_json=as_json)
    click.get_current_context().exit(1 if done.damaged else 0)
