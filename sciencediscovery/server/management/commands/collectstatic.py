from typing import Any

from django.conf import settings
from django.contrib.staticfiles.management.commands import collectstatic
from django.core.management.base import CommandError


class Command(collectstatic.Command):
    """Django's `collectstatic`. Its own refusal names a setting, where an operator needs the variable."""

    def handle(self, *args: Any, **options: Any) -> str | None:
        if not settings.STATIC_ROOT:
            raise CommandError(
                "The application serves its own static files, so they need not be collected. "
                "To copy them for a proxy, set SCIENCEDISCOVERY_STATIC_ROOT to a folder."
            )
        return super().handle(*args, **options)
