"""The failures of a store's disk and database, as our own errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import InterfaceError, OperationalError

from cas.errors import NoSpace, Unavailable, file_errors


@contextmanager
def store_errors() -> Iterator[None]:
    try:
        with file_errors():
            yield
    except (OperationalError, InterfaceError) as error:
        if "disk is full" in str(error):
            raise NoSpace("DISK_FULL", "The database's disk is full. Free some space and try again.") from error
        raise Unavailable("DATABASE_UNAVAILABLE", f"The database did not answer: {error}.") from error
