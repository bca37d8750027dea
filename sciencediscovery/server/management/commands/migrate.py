from typing import Any

from django.conf import settings
from django.core.management.base import CommandError
from django.core.management.commands import migrate

from cas.db.errors import store_errors
from cas.errors import Error
from sciencediscovery.store import setup


class Command(migrate.Command):
    """Django's `migrate`, with the checks and the lock of a server that is starting."""

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            with store_errors():
                setup.prepare_directory(settings.DATA_DIR)
                setup.refuse_later_release(setup.applied_migrations())
                with setup.setup_lock(settings.DATA_DIR):
                    setup.check_before_migrating()
                    super().handle(*args, **options)
                # After `--plan`, or a migration of one app, preparing the store would apply all the rest.
                if not setup.needs_migrating():
                    setup.prepare(settings.DATA_DIR)
        except Error as error:
            raise CommandError(error) from error
