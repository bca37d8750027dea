"""Log lines that hold no payload and no token."""

import logging
import re
import traceback
from typing import Any

from cas.errors import Error

# Django's `LOGGING` setting. It is here because the job worker, which runs without the server's settings, uses it too.
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "private": {
            "class": "sciencediscovery.server.logs.PrivateFormatter",
            "format": "[%(asctime)s] [%(process)d] [%(levelname)s] %(message)s",
        }
    },
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "private"}},
    "loggers": {
        "sciencediscovery": {"handlers": ["stderr"], "level": "INFO"},
        "axes": {"handlers": ["stderr"], "level": "ERROR"},
        "django": {"handlers": ["stderr"], "level": "ERROR"},
        # What `runserver` prints: a line for each request, and why it restarts.
        "django.server": {"level": "INFO", "propagate": True},
        "django.utils.autoreload": {"level": "INFO"},
        # gunicorn logs the URL and the exception when a response fails halfway.
        "gunicorn.error": {"handlers": ["stderr"]},
    },
}

# In each pattern, the group is kept and the rest is hidden.
_PRIVATE = [
    re.compile(r"(sdt_[0-9a-f]{8})_\w+"),  # One of our tokens. Its prefix is no secret.
    re.compile(r"(bearer) +\S+", re.IGNORECASE),  # Any other bearer token.
    re.compile(r"(/\S*?\?)\S+"),  # A URL's query, which may be a search for a payload.
]


class PrivateFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        record.exc_text = None  # Another formatter may have cached the traceback here, with its message.
        text = super().format(record)
        for pattern in _PRIVATE:
            text = pattern.sub(r"\1[hidden]", text)
        return text

    def formatException(self, ei: Any) -> str:  # noqa: N802
        """The stack and type of each exception in the chain. Messages are left out, since they may quote a payload."""
        tracebacks = []
        seen = set()
        error = ei[1]
        while error and id(error) not in seen:
            seen.add(id(error))
            stack = "".join(traceback.format_tb(error.__traceback__))
            tracebacks.append(f"Traceback (most recent call last):\n{stack}{_summary(error)}")
            error = error.__cause__ or error.__context__
        return "\nwhich led to:\n".join(reversed(tracebacks))


def _summary(error: BaseException) -> str:
    """The exception's type, with our error code or the operating system's reason if it has one."""
    name = type(error).__qualname__
    reason = error.code if isinstance(error, Error) else getattr(error, "strerror", None)
    return f"{name}: {reason}" if reason else name
