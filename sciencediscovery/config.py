"""Where a store is, and the part of Django's settings that follows from that."""

import os
import re
from pathlib import Path
from typing import Any

from cas.errors import Conflict, Invalid, NotFound
from cas.local.store import LocalStore

DEFAULT_PROJECT = "default"

# The apps that an embedded store needs. The server adds those that it needs for its pages.
STORE_APPS = [
    "django.contrib.contenttypes",
    "django.contrib.auth",
    "cas",
    "versioning",
    "artifacts",
    "sciencediscovery.access",
    "sciencediscovery.checkpoints",
    "sciencediscovery.exchange",
    "sciencediscovery.maintenance",
    "sciencediscovery.recording",
    "sciencediscovery.search",
]


def setting(name: str) -> str | None:
    """The environment variable `SCIENCEDISCOVERY_name`, or None if it is unset or blank."""
    return os.environ.get(f"SCIENCEDISCOVERY_{name}", "").strip() or None


def looks_like_address(location: str) -> bool:
    """Whether this is like `localhost:8000`: a server's address without its `http://`, and not a folder to create."""
    return bool(re.fullmatch(r"[\w.-]+:[0-9]{2,5}/?", location))


def data_directory(given: str | os.PathLike[str] | None = None) -> Path:
    if chosen := given or setting("DATA_DIR"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_data_path("sciencediscovery")


def no_store(data_dir: Path) -> NotFound:
    advice = "Check the path, and that its disk is mounted. Recording a run or `sciencediscovery serve` creates one."
    return NotFound("STORE_NOT_FOUND", f"{data_dir} holds no store. {advice}")


def is_shared() -> bool:
    """Whether the store is in PostgreSQL and a bucket. The data directory is then only scratch space."""
    return bool(setting("DATABASE_URL") or setting("S3_URL"))


def database_settings(data_dir: Path) -> dict[str, Any]:
    """An entry of `DATABASES`. Its extra key `STORE` is the blob store, which always goes with its database."""
    if not is_shared():
        return _local_settings(data_dir)
    if (data_dir / "versioning" / "refs.sqlite").exists():
        raise Conflict(
            "TWO_STORES",
            f"{data_dir} holds a store, and SCIENCEDISCOVERY_DATABASE_URL or _S3_URL names another. Unset them, or "
            "give an empty data directory as scratch space. `sciencediscovery move` copies the one to the other.",
        )
    return shared_settings(setting("DATABASE_URL"), setting("S3_URL"))


def shared_settings(database_url: str | None, s3_url: str | None) -> dict[str, Any]:
    if not (database_url and s3_url):
        raise Invalid("INVALID_SETTING", "Set both SCIENCEDISCOVERY_DATABASE_URL and SCIENCEDISCOVERY_S3_URL.")
    try:
        from cas.db.postgres.urls import settings_of
        from cas.s3.bucket import Bucket
        from cas.s3.store import S3Store
    except ModuleNotFoundError as error:
        message = f"{error.name} is not installed. In the checkout, run: pip install '.[postgres,s3]'"
        raise Invalid("EXTRA_REQUIRED", message) from None
    return settings_of(database_url) | {"STORE": S3Store(Bucket.at(s3_url))}


def _local_settings(data_dir: Path) -> dict[str, Any]:
    return {
        "ENGINE": "cas.db.sqlite",
        "NAME": str(data_dir / "versioning" / "refs.sqlite"),
        "OPTIONS": {
            "transaction_mode": "IMMEDIATE",
            "timeout": 60,
            "init_command": (
                "PRAGMA fullfsync=ON;"  # Only macOS needs it.
                "PRAGMA secure_delete=ON;"  # The default depends on how SQLite was built.
                "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA cache_size=-16000"
            ),
        },
        "CONN_MAX_AGE": None,
        "STORE": LocalStore(data_dir),
        "CREATE_FOLDER": True,
    }
