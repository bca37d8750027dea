"""The failures of a store's disk and database, as our own errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import DataError, InterfaceError, InternalError, OperationalError, ProgrammingError

from cas.errors import Error, Invalid, NoSpace, TooLarge, Unavailable, file_errors

# libpq gives no code when connecting fails, only a message that names the host and the user.
_CONNECTING = ("authentication failed", "does not exist", "too many clients", "timeout", "Connection refused")
_DISK_FULL, _TOO_LARGE, _READ_ONLY, _NOT_ALLOWED = "53100", "54000", "25006", "42501"


@contextmanager
def store_errors() -> Iterator[None]:
    try:
        with file_errors():
            yield
    except (OperationalError, InterfaceError) as error:
        raise _outage(error) from error
    except (InternalError, ProgrammingError) as error:
        if _state(error) not in (_READ_ONLY, _NOT_ALLOWED):  # A standby after a failover; a role that lacks a right.
            raise
        raise _outage(error) from error
    except DataError as error:
        raise Invalid("INVALID_REQUEST", "A name holds a NUL character, or a number is out of range.") from error


def _outage(error: Exception) -> Error:
    if "disk is full" in str(error) or _state(error) == _DISK_FULL:
        return NoSpace("DISK_FULL", "The database's disk is full. Free some space and try again.")
    if _state(error) == _TOO_LARGE:
        return TooLarge(
            "LIMIT_EXCEEDED", "A name or id is too long for PostgreSQL to index. Keep it under 2,000 bytes."
        )
    cause = str(error)
    if (kind := type(error.__cause__)).__module__.startswith("psycopg"):
        cause = next((phrase for phrase in _CONNECTING if phrase in cause), kind.__name__)
    return Unavailable("DATABASE_UNAVAILABLE", f"The database did not answer, or refused: {cause}.")


def _state(error: Exception) -> str | None:
    return getattr(error.__cause__, "sqlstate", None)
