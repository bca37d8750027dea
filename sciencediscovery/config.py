"""Where a store is, and the part of Django's settings that follows from that. Imports no Django."""

import os
import re
from pathlib import Path
from typing import Any

from cas.local import LocalStore

DEFAULT_PROJECT = "default"

# The apps that own a store's tables. The server adds those that it needs for its pages.
STORE_APPS = [
    "django.contrib.contenttypes",
    "django.contrib.auth",
    "cas",
    "versioning",
    "artifacts",
    "sciencediscovery.access",
    "sciencediscovery.checkpoints",
    "sciencediscovery.search",
]


def setting(name: str) -> str | None:
    return os.environ.get(f"SCIENCEDISCOVERY_{name}", "").strip() or None


def looks_like_address(location: str) -> bool:
    """`localhost:8000` is a server that lacks its `http://`, not a folder to create."""
    return bool(re.fullmatch(r"[\w.-]+:[0-9]{2,5}/?", location))


def data_directory(given: str | os.PathLike[str] | None = None) -> Path:
    if chosen := given or setting("DATA_DIR"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_data_path("sciencediscovery")


def database_settings(data_dir: Path) -> dict[str, Any]:
    """An entry of `DATABASES`. It names the blob store too, since neither means anything without the other."""
    return {
        "ENGINE": "cas.sqlite",
        "NAME": str(data_dir / "versioning" / "refs.sqlite"),
        "OPTIONS": {
            "transaction_mode": "IMMEDIATE",
            "timeout": 60,
            "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA cache_size=-16000",
        },
        "CONN_MAX_AGE": None,
        "STORE": LocalStore(data_dir),
    }
