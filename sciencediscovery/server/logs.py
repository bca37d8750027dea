"""Log lines that hold no payload and no token."""

import logging
import re
import traceback
from typing import Any

from cas.errors import Error

# Our tokens, whatever follows an authentication scheme, and a URL's query, which may be a search for a payload.
_PRIVATE = re.compile(r"(sdt_[0-9a-f]{8})_\w+|((?i:bearer)) +\S+|(/\S*?\?)\S+")


class PrivateFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("[%(asctime)s] [%(process)d] [%(levelname)s] %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        record.exc_text = None
        return _PRIVATE.sub(lambda found: f"{found[1] or found[2] or found[3]}[hidden]", super().format(record))

    def formatException(self, ei: Any) -> str:  # noqa: N802
        """Where it was raised, and its type. Not its message, which may quote whatever was being handled."""
        parts, error, seen = [], ei[1], set()
        while error and id(error) not in seen:
            seen.add(id(error))
            cause = error.code if isinstance(error, Error) else getattr(error, "strerror", None)
            name = type(error).__qualname__ + (f": {cause}" if cause else "")
            parts.append(
                f"Traceback (most recent call last):\n{''.join(traceback.format_tb(error.__traceback__))}{name}"
            )
            error = error.__cause__ or error.__context__
        return "\nwhich led to:\n".join(reversed(parts))


def protect(*loggers: str) -> None:
    """Make these loggers write to standard error, through the formatter."""
    handler = logging.StreamHandler()
    handler.setFormatter(PrivateFormatter())
    for logger in map(logging.getLogger, loggers):
        logger.handlers = [handler]
