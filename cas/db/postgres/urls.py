"""A connection URL as an entry of Django's `DATABASES`."""

from typing import Any

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict

from cas.errors import Invalid

# Left to itself, libpq waits for minutes on a host that has gone. The URL may override each of these.
_DEFAULTS = {
    "connect_timeout": 3,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
    "application_name": "sciencediscovery",
}


def settings_of(url: str) -> dict[str, Any]:
    try:
        options = conninfo_to_dict(url) if url.startswith(("postgres://", "postgresql://")) else {}
    except ProgrammingError:  # Its message quotes the URL, password and all.
        options = {}
    if not options.get("dbname"):
        message = "The database's URL must look like postgres://USER:PASSWORD@HOST:PORT/NAME, with percent-encoding."
        raise Invalid("INVALID_SETTING", message)
    return {
        "ENGINE": "cas.db.postgres",
        # `dbshell` looks for these five here, and not among the options.
        "NAME": options.pop("dbname"),
        "USER": options.pop("user", ""),
        "PASSWORD": options.pop("password", ""),
        "HOST": options.pop("host", ""),
        "PORT": options.pop("port", ""),
        "OPTIONS": _DEFAULTS | options,
        "CONN_MAX_AGE": None,
    }
