"""The models that this package queries. They are imported on use, since the settings import this package."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from django.db.models import QuerySet

    from cas.models import Object, Upload


def objects() -> "QuerySet[Object]":
    from cas.models import Object

    return Object.objects.all()


def uploads() -> "QuerySet[Upload]":
    from cas.models import Upload

    return Upload.objects.all()
