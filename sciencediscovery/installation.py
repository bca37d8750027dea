"""Making the current database and its blob store ready for use. Safe to repeat, and from many processes at once."""

import os
import secrets
from pathlib import Path

from django.apps import apps
from django.db import connection

from cas import sql
from cas.durability import locked, make_directory
from cas.errors import Conflict
from cas.models import Installation, Project
from cas.objects import current_store
from sciencediscovery.config import DEFAULT_PROJECT


def prepare(data_dir: Path) -> None:
    make_directory(data_dir / "versioning")
    if _needs_migrating() or not (store_id := _store_id()):
        from django.core.management import call_command  # slow to import, and rarely needed

        with locked(data_dir / "versioning"):
            call_command("migrate", verbosity=0, skip_checks=True)
            Project.objects.get_or_create(name=DEFAULT_PROJECT)
            fresh = {"store_id": secrets.token_hex(16), "secret_key": secrets.token_urlsafe(64)}
            store_id = Installation.objects.get_or_create(pk=1, defaults=fresh)[0].store_id
    if (found := current_store().claim(store_id)) != store_id:
        message = (
            f"The database belongs to store {store_id}, but the objects to store {found}. Restore the two together."
        )
        raise Conflict("STORE_MISMATCH", message)


def _store_id() -> str:
    return "".join(row[0] for row in sql.query("SELECT store_id FROM cas_installation"))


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
