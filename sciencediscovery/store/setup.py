"""Making the current database and its blob store ready for use. Safe to repeat, and from many processes at once."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from django.apps import apps
from django.db import connection, connections, transaction
from django.db.migrations.recorder import MigrationRecorder

from cas.db import sql
from cas.db.connections import current_store
from cas.db.errors import database_damaged, store_errors
from cas.db.sqlite import integrity
from cas.errors import Conflict, NotFound
from cas.models import Installation, Project
from cas.system.durability import locked, make_directory
from sciencediscovery.config import DEFAULT_PROJECT, no_store
from sciencediscovery.store import filesystems

_SETUP_LOCK_ID = int.from_bytes(b"sd-setup")


@store_errors()
def prepare(data_dir: Path, *, create: bool = True) -> None:
    """Create or migrate the store, and check that its database and its blob store belong together."""
    if not create:
        require_store(data_dir)
    prepare_directory(data_dir)
    refuse_later_release(applied_migrations())
    installation = None if needs_migrating() else Installation.objects.first()
    if installation is None:
        with setup_lock(data_dir):
            check_before_migrating()
            migrate()
            Project.objects.get_or_create(name=DEFAULT_PROJECT)
            fresh = {"store_id": secrets.token_hex(16), "secret_key": secrets.token_urlsafe(64)}
            installation, _is_new = Installation.objects.get_or_create(pk=1, defaults=fresh)
    if not installation.secret_key:  # A move copies the key in its last transaction.
        raise Conflict("MOVE_UNFINISHED", "A store is being moved here. Run `sciencediscovery move` to its end.")
    claim_blob_store(installation.store_id)


def require_store(data_dir: Path) -> None:
    """Creates nothing. A store that has lost its database or its objects is there, and gets an error of its own."""
    if connection.vendor == "sqlite":
        has_database = os.path.exists(connection.settings_dict["NAME"])
        if current_store().store_id() or (has_database and _has_installation()):
            return
        if has_database:
            raise NotFound(
                "STORE_NOT_FOUND", f"{data_dir} holds no store yet. If the original system wrote it, `adopt` it."
            )
        raise no_store(data_dir)
    if not _has_installation() and not current_store().store_id():
        message = "The database and the bucket hold no store. Check both URLs. `sciencediscovery serve` creates one."
        raise NotFound("STORE_NOT_FOUND", message)


def check_before_migrating() -> None:
    """Refuse to migrate a damaged database, or to start a new one beside the objects of a store."""
    if not current_store().store_id():  # A blob store gets its id after the database does, so this store is new.
        return
    if not _has_installation():
        raise database_damaged("it is empty, or is the wrong one, while the objects belong to a store")
    if connection.vendor == "sqlite" and needs_migrating():
        integrity.check(integrity.read_only_uri(connection.settings_dict["NAME"]), quick=False)


def _has_installation() -> bool:
    return Installation._meta.db_table in connection.introspection.table_names() and Installation.objects.exists()


def prepare_directory(data_dir: Path) -> None:
    if connection.vendor == "sqlite":
        filesystems.require_local(data_dir)
    make_directory(data_dir / "versioning" if connection.vendor == "sqlite" else data_dir)


@contextmanager
def setup_lock(data_dir: Path) -> Iterator[None]:
    """Of the processes that start on a store together, one at a time runs the block."""
    if connection.vendor == "sqlite":
        with locked(data_dir / "versioning"):
            yield
    else:
        with transaction.atomic():
            sql.query("SELECT pg_advisory_xact_lock(%s)", _SETUP_LOCK_ID)  # The ORM has no advisory locks.
            yield


def migrate() -> None:
    """Call it under `setup_lock`. This is Django's own command, since `manage.py migrate` takes that lock itself."""
    from django.core.management import call_command  # slow to import, and rarely needed
    from django.core.management.commands.migrate import Command

    call_command(Command(), verbosity=0, skip_checks=True)


def claim_blob_store(store_id: str) -> None:
    """Give a new blob store the database's store id, and refuse one that has another."""
    found = current_store().claim(store_id)
    if found != store_id:
        message = (
            f"The database belongs to store {store_id}, but the objects to store {found}. Restore the two together."
        )
        raise Conflict("STORE_MISMATCH", message)


def needs_migrating() -> bool:
    """Compares names alone. Loading Django's migration graph would double the time of a short command."""
    return not _known_migrations() <= applied_migrations()


def refuse_later_release(applied: set[tuple[str, str]]) -> None:
    our_apps = {app.label for app in apps.get_app_configs() if not app.name.startswith("django.")}
    for app, name in sorted(applied - _known_migrations()):
        if app in our_apps:
            raise Conflict(
                "STORE_TOO_NEW", f"A later release has written to this store ({app}.{name}). Upgrade ScienceDiscovery."
            )


def applied_migrations() -> set[tuple[str, str]]:
    """The app label and name of each migration that the database has had."""
    return set(MigrationRecorder(connections["default"]).applied_migrations())


def _known_migrations() -> set[tuple[str, str]]:
    return {
        (app.label, file.stem) for app in apps.get_app_configs() for file in Path(app.path).glob("migrations/[0-9]*.py")
    }
