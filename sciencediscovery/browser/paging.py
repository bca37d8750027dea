"""Pages of a long list, for `admin/parts/pager.html`."""

from typing import Any

from django.core.paginator import Page, Paginator
from django.http import HttpRequest


def paged(request: HttpRequest, items: Any, size: int = 50, *, default: int = 1) -> "Page[Any]":
    """The page that `?page=` names, of a sequence or an ordered queryset. A number past the end gives the last."""
    return Paginator(items, size).get_page(request.GET.get("page", default))


def whole_number(request: HttpRequest, name: str) -> int | None:
    """A query parameter that counts something. Anything else is as if it were absent."""
    text = request.GET.get(name, "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None
