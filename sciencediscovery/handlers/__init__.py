"""Performing operations. A handler unpacks one, calls a service, and packs the result."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, TypeVar, get_type_hints

import msgspec
from django.core.exceptions import ValidationError
from django.db.models import Model, QuerySet

from cas.blobs import Blob
from cas.errors import Forbidden, Invalid
from cas.models import Project
from cas.objects import ProjectObjects
from cas.references import Ref
from sciencediscovery.operations import Item, Listing, Operation, Page, Result, Role
from versioning.payloads.masking import without_tokens

Row = TypeVar("Row", bound=Model)
Handler = TypeVar("Handler", bound=Callable[..., Any])

_handlers: dict[type, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Caller:
    """Who asks, in which project, and what they sent along. It is also a backend for the SDK's recorder."""

    name: str
    own_project: Project | None
    role: Role | None
    is_operator: bool = False
    token: str = field(default="", repr=False)
    blobs: Iterable[Blob] = ()

    @property
    def project(self) -> Project:
        if self.own_project is None:
            raise Forbidden("ROLE_REQUIRED", "This needs a role in a project.")
        return self.own_project

    def require(self, role: Role | None) -> None:
        order = list(Role)
        if role and not (
            self.is_operator if role is Role.OPERATOR else self.role and order.index(self.role) >= order.index(role)
        ):
            raise Forbidden("ROLE_REQUIRED", f"This needs the {role} role.", role=role)

    def call(self, operation: Operation[Result], blobs: Iterable[Blob] = ()) -> Result:
        self.require(operation.role)
        kind = type(operation)
        if kind not in _handlers:
            import_module(kind.__module__.replace(".operations.", ".handlers."))
        result: Result = _handlers[kind](_without_our_tokens(operation), replace(self, blobs=blobs))
        return result

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        return ProjectObjects(self.project).fetch(refs)


def _without_our_tokens(operation: Operation[Result]) -> Operation[Result]:
    """A token that was pasted into a name, a description or an error is not kept. A file's content is never altered."""
    masked = {
        name: hidden
        for name in operation.__struct_fields__
        if type(text := getattr(operation, name)) is str
        and name != "content"
        and (hidden := without_tokens(text)) != text
    }
    return msgspec.structs.replace(operation, **masked) if masked else operation


def handles(function: Handler) -> Handler:
    """Register a function for the operation that its `op` parameter is annotated with."""
    _handlers[get_type_hints(function)["op"]] = function
    return function


def from_row(row: Model, kind: type[Item], **given: Any) -> Item:
    """A result struct whose other fields are the row's attributes of the same names."""
    names = kind.__struct_fields__  # type: ignore[attr-defined]
    return kind(**{name: getattr(row, name) for name in names if name not in given}, **given)


def page(op: Listing[Item], rows: QuerySet[Row], key: str, pack: Callable[[Row], Item]) -> Page[Item]:
    """One page of `rows` in the order of `key`, a unique field with a leading '-' for descending."""
    column = key.removeprefix("-")
    try:
        if op.cursor is not None:
            rows = rows.filter(**{f"{column}__{'lt' if key != column else 'gt'}": op.cursor})
        found = list(rows.order_by(key)[: op.limit + 1])
    except (ValueError, ValidationError):
        raise Invalid("INVALID_REQUEST", "The cursor is not one that this list gave out.") from None
    more = len(found) > op.limit
    return Page([pack(row) for row in found[: op.limit]], str(getattr(found[-2], column)) if more else None)
