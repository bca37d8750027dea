"""Pages of a long list, for `admin/parts/pager.html`."""

from typing import Any

from django.core.paginator import Page, Paginator
from django.http import HttpRequest


def paged(request: HttpRequest, items: Any, size: int = 50, *, default: int = 1) -> "Page[Any]":
    """The page that `?page=` names, of a sequence or an ordered queryset. A number past the end gives the last."""
    return Paginator(items, size).get_page(request.GET.get("page", default))
