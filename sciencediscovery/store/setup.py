"""Making the current database and its blob store ready for use. Safe to repeat, and from many processes at once."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from django.apps import apps
from django.db import connection, transaction

from cas.db import sql
from cas.errors import Conflict
from cas.models import Installation, Project
from cas.objects import current_store
from cas.system.durability import locked, make_directory
from sciencediscovery.config import DEFAULT_PROJECT

_MOUNTS = Path("/proc/self/mounts")
_NETWORK_FILESYSTEMS = ("nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb3", "glusterfs", "sshfs")
_SETTING_UP = int.from_bytes(b"sd-setup")


def prepare(data_dir: Path) -> None:
    if connection.vendor == "sqlite" and _MOUNTS.exists():
        refuse_network_filesystem(data_dir, os.fsdecode(_MOUNTS.read_bytes()))
    make_directory(data_dir / "versioning" if connection.vendor == "sqlite" else data_dir)
    if _needs_migrating() or not (store_id := _store_id()):
        with alone(data_dir):
            migrate()
            Project.objects.get_or_create(name=DEFAULT_PROJECT)
            fresh = {"store_id": secrets.token_hex(16), "secret_key": secrets.token_urlsafe(64)}
            Installation.objects.get_or_create(pk=1, defaults=fresh)
            store_id = _store_id()
    claim(store_id)


def refuse_network_filesystem(data_dir: Path, mounts: str) -> None:
    """SQLite's writers meet in shared memory. On two machines of a cluster that share a home, they would corrupt it."""
    path = os.path.realpath(data_dir) + "/"
    rows = [line.split(" ") for line in mounts.split("\n") if line]
    above = [
        (len(row[1]), order, row[2])
        for order, row in enumerate(rows)
        if path.startswith(row[1].replace("\\040", " ").rstrip("/") + "/")
    ]
    if above and (kind := max(above)[2]).removeprefix("fuse.") in _NETWORK_FILESYSTEMS:
        message = f"{data_dir} is on {kind}. Set SCIENCEDISCOVERY_DATA_DIR to a local disk, or connect to a server."
        raise Conflict("NETWORK_FILESYSTEM", message)


@contextmanager
def alone(data_dir: Path) -> Iterator[None]:
    """Of the servers that start together, one at a time runs the block."""
    if connection.vendor == "sqlite":
        with locked(data_dir / "versioning"):
            yield
    else:
        with transaction.atomic():
            sql.query("SELECT pg_advisory_xact_lock(%s)", _SETTING_UP)
            yield


def migrate() -> None:
    from django.core.management import call_command  # slow to import, and rarely needed

    call_command("migrate", verbosity=0, skip_checks=True)


def claim(store_id: str) -> None:
    if (found := current_store().claim(store_id)) != store_id:
        message = (
            f"The database belongs to store {store_id}, but the objects to store {found}. Restore the two together."
        )
        raise Conflict("STORE_MISMATCH", message)


def _store_id() -> str:
    for store_id, secret_key in sql.query("SELECT store_id, secret_key FROM cas_installation"):
        if not secret_key:  # A move brings it last of all.
            raise Conflict("MOVE_UNFINISHED", "A store is being moved here. Run `sciencediscovery move` to its end.")
        return str(store_id)
    return ""


def _needs_migrating() -> bool:
    """Compares names alone. Loading Django's migration graph would double the time of a short command."""
    if "django_migrations" not in connection.introspection.table_names():
        return True
    applied = set(sql.query("SELECT app, name FROM django_migrations"))
    known = {
        (app.label, name.removesuffix(".py"))
        for app in apps.get_app_configs()
        if os.path.isdir(folder := f"{app.path}/migrations")
        for name in os.listdir(folder)
        if name[0].isdigit() and name.endswith(".py")
    }
    ours = {app.label for app in apps.get_app_configs() if not app.name.startswith("django.")}
    if newer := sorted(f"{app}.{name}" for app, name in applied - known if app in ours):
        raise Conflict(
            "STORE_TOO_NEW", f"A later release has written to this store ({newer[0]}). Upgrade ScienceDiscovery."
        )
    return not known <= applied
