"""The failures of a store's disk and database, as our own errors."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from django.db import DatabaseError, DataError, InterfaceError, OperationalError

from cas.errors import Damaged, Error, Invalid, NoSpace, TooLarge, Unavailable, file_errors

RESTORE_ADVICE = 'Stop its servers and runners, and restore a backup, as "Restore" in docs/operations.md describes.'

# When connecting fails, libpq gives no code. Its message names the host and the user, so we only look for these phrases
# in it, in this order, and pass on our own words.
_CONNECT_FAILURES = {
    "root certificate file": (
        "the file of trusted certificates is missing or unreadable. Add sslrootcert=FILE to the database's URL, "
        "with the certificate of the authority that signed the server's"
    ),
    "certificate verify failed": (
        "its certificate is not trusted, or has expired. Check that sslrootcert in the database's URL names the "
        "certificate of the authority that signed it"
    ),
    "does not match host name": "its certificate is for another host. Use the certificate's host name in the URL",
    "does not support SSL": "it does not offer TLS, which sslmode in the URL requires. Turn on `ssl` in PostgreSQL",
    "private key file": "the client's key is missing, wrong or open to other users. Check sslkey in the database's URL",
    "certificate": "the client's certificate is missing or was refused. Check sslcert and sslkey in the database's URL",
    "unknown ca": "it does not trust the client's certificate. Check sslcert in the database's URL",
    "authentication failed": "authentication failed",
    "pg_hba.conf": "its pg_hba.conf does not allow this user from this host, or does so only with another sslmode",
    "does not exist": "the database or its user does not exist",
    "too many clients": "too many clients",
    "timeout": "timeout",
    "Connection refused": "Connection refused",
}

# PostgreSQL's error codes.
_DISK_FULL = "53100"
_TOO_LARGE = "54000"
_READ_ONLY = "25006"  # We are connected to a standby, as after a failover.
_NOT_ALLOWED = "42501"  # The database user lacks a right.
_CORRUPT = ("XX001", "XX002")  # A table, an index.


@contextmanager
def store_errors() -> Iterator[None]:
    try:
        with file_errors():
            yield
    except (DatabaseError, InterfaceError, sqlite3.Error) as error:
        if ours := as_our_error(error):
            raise ours from error
        raise


def database_damaged(finding: str) -> Damaged:
    return Damaged("DATABASE_DAMAGED", f"The store's database is damaged: {finding}. {RESTORE_ADVICE}")


def as_our_error(error: Exception) -> Error | None:
    """Takes an error of Django's or of `sqlite3`. Returns None unless it is the database or the input that failed."""
    from_driver = error if isinstance(error, sqlite3.Error) else error.__cause__
    sqlstate = getattr(from_driver, "sqlstate", None)
    sqlite_code = getattr(from_driver, "sqlite_errorcode", 0) & 0xFF  # The higher bits only give details.
    if sqlite_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return database_damaged("SQLite cannot read a part of versioning/refs.sqlite")
    if sqlstate in _CORRUPT:
        return database_damaged("PostgreSQL cannot read a table or an index, which its log names")
    if sqlite_code == sqlite3.SQLITE_FULL or sqlstate == _DISK_FULL:
        return NoSpace("DISK_FULL", "The database's disk is full. Free some space and try again.")
    if sqlstate == _TOO_LARGE:
        return TooLarge(
            "LIMIT_EXCEEDED", "A name or id is too long for PostgreSQL to index. Keep it under 2,000 bytes."
        )
    if isinstance(error, DataError):
        return Invalid("INVALID_REQUEST", "A name holds a NUL character, or a number is out of range.")
    is_outage = isinstance(error, OperationalError | InterfaceError | sqlite3.OperationalError)
    if not is_outage and sqlstate not in (_READ_ONLY, _NOT_ALLOWED):
        return None
    cause = str(error)
    if type(from_driver).__module__.startswith("psycopg"):
        known = (words for phrase, words in _CONNECT_FAILURES.items() if phrase in cause)
        cause = next(known, type(from_driver).__name__)
    return Unavailable("DATABASE_UNAVAILABLE", f"The database did not answer, or refused: {cause}.")
