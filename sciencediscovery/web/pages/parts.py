"""Reading the parts of a page separately, so that one damaged object does not hide the whole page."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from cas.errors import Error, Unavailable

T = TypeVar("T")


@dataclass(frozen=True)
class Part(Generic[T]):
    """What one part of a page shows, or the error to show in its place with `browser/parts/fault.html`."""

    value: T | None = None
    error: Error | None = None


def part(read: Callable[[], T]) -> Part[T]:
    try:
        return Part(read())
    except Unavailable:
        raise  # An outage affects every part, so the whole page becomes an error page.
    except Error as error:
        return Part(error=error)
