"""Long lists, a page at a time: by cursor where a list may be too long to count, and otherwise by page number."""

from collections.abc import Callable
from typing import Any, TypeVar

from django.core import paginator
from django.core.exceptions import ValidationError
from django.db.models import Model, QuerySet
from django.http import HttpRequest

from cas.errors import Invalid
from sciencediscovery.protocol import Item, Listing, Page

Row = TypeVar("Row", bound=Model)


def by_cursor(rows: QuerySet[Row], order: str, cursor: str | int | None, size: int) -> Page[Row]:
    """The `size` rows after `cursor`. `order` is a unique field, with a leading '-' for descending."""
    field = order.removeprefix("-")
    lookup = f"{field}__lt" if order.startswith("-") else f"{field}__gt"
    try:
        if cursor is not None:
            rows = rows.filter(**{lookup: cursor})
        found = list(rows.order_by(order)[: size + 1])
    except (ValueError, ValidationError):
        raise Invalid("INVALID_REQUEST", "The cursor is not one that this list gave out.") from None
    if len(found) <= size:
        return Page(found, None)
    return Page(found[:size], str(getattr(found[size - 1], field)))


def listed(op: Listing[Item], rows: QuerySet[Row], order: str, pack: Callable[[Row], Item]) -> Page[Item]:
    """The answer to a listing operation: its page of `rows`, each turned into a result by `pack`."""
    found = by_cursor(rows, order, op.cursor, op.limit)
    return Page([pack(row) for row in found.results], found.next)


def by_number(request: HttpRequest, items: Any, size: int = 50, *, default: int = 1) -> "paginator.Page[Any]":
    """The page that `?page=` names, for `browser/parts/pager.html`. A number past the end gives the last page."""
    return paginator.Paginator(items, size).get_page(request.GET.get("page", default))


def whole_number(request: HttpRequest, name: str) -> int | None:
    """A query parameter that counts something. Any other value is treated as absent."""
    text = request.GET.get(name, "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None
