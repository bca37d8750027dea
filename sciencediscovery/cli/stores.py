"""Adopting and backing up a whole data directory."""

from pathlib import Path

import click

from cas.errors import Invalid
from sciencediscovery.cli.base import (
    data_dir_option,
    json_option,
    local_data_dir,
    location,
    main,
    project_option,
    report,
    working,
)


def _local_store() -> Path:
    """The data directory, which must hold a store. If it has only the original system's data, our tables are added."""
    from cas.local.store import LocalStore
    from sciencediscovery import config
    from sciencediscovery.store.opening import Store

    if config.is_shared():
        raise Invalid(
            "LOCAL_STORE_ONLY",
            "This verb works on a data directory, and this store is in PostgreSQL and S3. To back it up, run "
            "pg_dump and then copy the bucket, with no `gc` in between. To adopt, do so locally and then `move`.",
        )
    folder = local_data_dir()
    if not LocalStore(folder).store_id():
        if not any((folder / name).exists() for name in ("versioning/refs.sqlite", "cas/sha256")):
            raise config.no_store(folder)
        Store(folder).close()
    return folder


@main.command()
@project_option
@data_dir_option
@json_option
def adopt(as_json: bool) -> None:
    """Take over a data directory that the original system wrote, in place. Exits with 1 if it finds damage."""
    from sciencediscovery import config
    from sciencediscovery.store.opening import Store

    store = Store(_local_store())
    from sciencediscovery.access.accounts import get_project  # models need Django set up
    from sciencediscovery.maintenance import adoption

    project = location().project or config.setting("PROJECT") or config.DEFAULT_PROJECT
    with working("Adopting") as progress:
        done = store.run(lambda: adoption.adopt(get_project(project), store.data_dir, progress))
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
@data_dir_option
@json_option
def backup(destination: Path, as_json: bool) -> None:
    """Copy the store to DEST while it is in use, or update an earlier copy. Exits with 1 if it finds damage."""
    from cas.db.errors import store_errors
    from cas.local.store import LocalStore
    from sciencediscovery.store.opening import set_up_django

    source = _local_store()
    set_up_django()  # The store is not opened, since that would migrate it.
    from sciencediscovery.maintenance.backup import back_up, database
    from sciencediscovery.store.setup import refuse_later_release

    with store_errors():
        refuse_later_release(database.applied_migrations(LocalStore(source)))
    with working("Backing up") as progress:
        done = back_up(source, destination, progress)
    lines = [
        f"{destination} holds {done.objects:,} objects.",
        f"Copied {done.copied:,} files ({done.bytes:,} bytes), and removed {done.removed:,}.",
    ]
    if done.not_copied:
        lines.append(f"Not part of the store, and not copied: {', '.join(done.not_copied)}")
    for lost in done.damaged:
        copy = "kept its earlier copy" if lost.copy_kept else "no intact copy"
        lines.append(f"Damaged: {lost.detail} The backup has {copy}.")
    report(done, "\n".join(lines), as_json=as_json)
    click.get_current_context().exit(1 if done.damaged else 0)
