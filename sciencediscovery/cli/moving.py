"""Moving a data directory's store to PostgreSQL and S3."""

import click

from sciencediscovery.cli.base import data_dir, data_dir_option, json_option, main, report, working


@main.command()
@data_dir_option
@json_option
def move(as_json: bool) -> None:
    """Copy the data directory's store to PostgreSQL and S3, and verify the copy. Exits with 1 if it finds damage.

    SCIENCEDISCOVERY_DATABASE_URL and SCIENCEDISCOVERY_S3_URL say where to. The directory is left as it is.
    If the move is interrupted, run it again and it goes on.
    """
    import tempfile
    from pathlib import Path

    from cas.errors import Invalid
    from cas.local.store import LocalStore
    from sciencediscovery import config
    from sciencediscovery.store.opening import Store

    if not config.is_shared():
        raise Invalid(
            "INVALID_SETTING", "Set SCIENCEDISCOVERY_DATABASE_URL and SCIENCEDISCOVERY_S3_URL to the new place."
        )
    if not LocalStore(data_dir()).store_id():
        raise config.no_store(data_dir())
    with tempfile.TemporaryDirectory() as scratch, working("Moving") as progress:
        store = Store(Path(scratch), prepared=False)
        from sciencediscovery.store import moving  # models need Django set up

        done = store.run(lambda: moving.move(data_dir(), progress))
    lines = [
        "This store was moved before, so nothing was copied."
        if done.was_moved_before
        else f"Copied {done.copied:,} objects ({done.bytes:,} bytes) and {done.rows:,} rows.",
        f"Verified {done.objects:,} objects.",
        *(f"Damaged: {detail}" for detail in done.damaged),
        "Start the servers with the same two variables, and an empty data directory as scratch space.",
    ]
    report(done, "\n".join(lines), as_json=as_json)
    click.get_current_context().exit(1 if done.damaged else 0)
