"""Refusals. The class says what sort of refusal it is; the code says exactly which."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Error(Exception):
    """A refusal with a stable `code`, and JSON `facts` that a program can act on."""

    def __init__(self, code: str, message: str, /, **facts: Any) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.facts = facts

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class Invalid(Error):
    """The input breaks a rule. Sending it again will not help."""


class TooLarge(Error):
    """The input is past one of `cas.limits`."""


class NotFound(Error):
    """There is no such thing, or it belongs to a project that the caller cannot see."""


class Conflict(Error):
    """The input is well formed, but does not fit what is there now."""


class Unauthenticated(Error):
    """The token is absent, wrong, expired or revoked."""


class Forbidden(Error):
    """The caller's role does not allow this."""


class Damaged(Error):
    """Stored bytes are lost, or do not match their address."""


class NoSpace(Error):
    """A disk or quota is full."""


class Unavailable(Error):
    """A server, database or disk did not answer. Trying again later may help."""


@contextmanager
def file_errors() -> Iterator[None]:
    """Turn the operating system's refusals into ours."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise NoSpace("DISK_FULL", f"{error}. Free some space and try again.") from error
        raise Invalid("FILE_ERROR", str(error)) from error
