"""The failures of a store's disk and database, as our own errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import DataError, InterfaceError, InternalError, OperationalError, ProgrammingError

from cas.errors import Error, Invalid, NoSpace, TooLarge, Unavailable, file_errors

# When connecting fails, libpq gives no code. Its message names the host and the user, so we pass on only these phrases.
_CONNECT_FAILURES = ("authentication failed", "does not exist", "too many clients", "timeout", "Connection refused")

# PostgreSQL's error codes.
_DISK_FULL = "53100"
_TOO_LARGE = "54000"
_READ_ONLY = "25006"  # We are connected to a standby, as after a failover.
_NOT_ALLOWED = "42501"  # The database user lacks a right.


@contextmanager
def store_errors() -> Iterator[None]:
    try:
        with file_errors():
            yield
    except (OperationalError, InterfaceError) as error:
        raise _as_our_error(error) from error
    except (InternalError, ProgrammingError) as error:
        if _sqlstate(error) not in (_READ_ONLY, _NOT_ALLOWED):
            raise
        raise _as_our_error(error) from error
    except DataError as error:
        raise Invalid("INVALID_REQUEST", "A name holds a NUL character, or a number is out of range.") from error


def _as_our_error(error: Exception) -> Error:
    if "disk is full" in str(error) or _sqlstate(error) == _DISK_FULL:
        return NoSpace("DISK_FULL", "The database's disk is full. Free some space and try again.")
    if _sqlstate(error) == _TOO_LARGE:
        return TooLarge(
            "LIMIT_EXCEEDED", "A name or id is too long for PostgreSQL to index. Keep it under 2,000 bytes."
        )
    cause = str(error)
    driver_error = type(error.__cause__)
    if driver_error.__module__.startswith("psycopg"):
        cause = next((phrase for phrase in _CONNECT_FAILURES if phrase in cause), driver_error.__name__)
    return Unavailable("DATABASE_UNAVAILABLE", f"The database did not answer, or refused: {cause}.")


def _sqlstate(error: Exception) -> str | None:
    return getattr(error.__cause__, "sqlstate", None)
