"""Our own model fields."""

from typing import TYPE_CHECKING, Any, Generic, TypeVar

from django.db import models

from cas.references import Ref, ref_from_line

R = TypeVar("R")

# Django's `Field` is generic only in its type stubs.
if TYPE_CHECKING:

    class _TypedField(models.Field[R, R]): ...
else:

    class _TypedField(models.Field, Generic[R]): ...


class RefField(_TypedField[R]):
    """A reference, stored as text. It does not keep its object from collection: that takes a key to the holding."""

    def get_internal_type(self) -> str:
        return "TextField"

    def from_db_value(self, value: str | None, *_context: Any) -> Ref | None:
        return None if value is None else ref_from_line(value)

    def get_prep_value(self, value: Ref | None) -> str | None:
        return None if value is None else value.to_line()


class QueriedJSONField(models.JSONField):
    """JSON that queries can look inside: jsonb on PostgreSQL, where our back end makes a plain `JSONField` text."""

    def db_type(self, connection: Any) -> str | None:
        return "jsonb" if connection.vendor == "postgresql" else super().db_type(connection)
