"""The file that marks a data directory as a backup, and says what the last backup put in it."""

import sqlite3
from pathlib import Path

import msgspec

from cas.errors import Conflict
from cas.local.files import replace_file

NAME = "backup.json"
LOCK = "backup.lock"  # A running backup holds its `flock`.


class Marker(msgspec.Struct):
    # The database's `work_counter`. If it is ever past this, someone has used the backup as a store.
    reached: float = 0
    # The id of the last entry in the operators' log, or 0 if unknown. Later entries come from serving the backup.
    logged: int = 0
    # The objects, as POOL/HASH, that the store had with no row: those of `cas.bare`, and those that await adoption.
    without_rows: set[str] = set()


def read(data_dir: Path) -> Marker:
    try:
        return msgspec.json.decode((data_dir / NAME).read_bytes(), type=Marker)
    except msgspec.DecodeError:
        raise Conflict("BACKUP_DAMAGED", f"{data_dir / NAME} is damaged. Back up to a new folder.") from None


def write(data_dir: Path, marker: Marker) -> None:
    replace_file(data_dir / NAME, msgspec.json.encode(marker))


def work_counter(database: sqlite3.Connection) -> float:
    """A number that rises whenever anything is recorded, and that no deletion lowers."""
    query = "SELECT total(seq) FROM sqlite_sequence WHERE name IN ('cas_holding', 'versioning_refentry')"
    [(total,)] = database.execute(query)
    return float(total)
