"""Columns that several `ModelAdmin`s share."""

from typing import Any

from django.contrib import admin
from django.db.models import Model

from sciencediscovery.web.templatetags.browser import when


def time_column(field: str, label: str) -> Any:
    """A sortable entry for `list_display` or `fields` that shows a time the way our other pages do."""

    @admin.display(description=label, ordering=field)
    def column(self: object, row: Model) -> str:
        return when(getattr(row, field))

    return column
