"""Columns of our own."""

from typing import TYPE_CHECKING, Any, Generic, TypeVar

from django.db import models

from cas.references import Ref, ref_from_line

R = TypeVar("R")

if TYPE_CHECKING:

    class _Column(models.Field[R, R]): ...
else:

    class _Column(models.Field, Generic[R]): ...


class RefField(_Column[R]):
    """Names an object, and keeps nothing alive: a root also needs a foreign key to the holding."""

    def get_internal_type(self) -> str:
        return "TextField"

    def from_db_value(self, value: str | None, *_context: Any) -> Ref | None:
        return None if value is None else ref_from_line(value)

    def get_prep_value(self, value: Ref | None) -> str | None:
        return None if value is None else value.to_line()


class QueriedJSONField(models.JSONField):
    """JSON that queries may look inside. Other JSON columns are text on PostgreSQL too, and keep every value exact."""

    def db_type(self, connection: Any) -> str | None:
        return "jsonb" if connection.vendor == "postgresql" else super().db_type(connection)
