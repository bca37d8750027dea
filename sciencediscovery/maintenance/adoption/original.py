"""The original system's two tables, which are only ever read."""

import os
import sqlite3
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from cas.db import sql
from cas.db.connections import current_store
from cas.db.sqlite.integrity import read_only_uri
from cas.errors import Error
from cas.local.store import LocalStore
from cas.references import Ref, StateRef
from sciencediscovery.maintenance.adoption.report import Adopted, Fault

_HISTORY = "SELECT id, name, target, row_number() OVER (PARTITION BY name, target ORDER BY id) FROM history_refs"
_WITHOUT_HISTORY = """
SELECT 1, name, target, 1 FROM live_refs live
WHERE NOT EXISTS (SELECT 1 FROM history_refs WHERE name = live.name AND target = live.target)
"""


class Move(NamedTuple):
    """One move of one of the original system's refs."""

    number: int  # The id of its history row.
    name: str
    target: StateRef
    occurrence: int  # 2 for the second time that this name had this target.
    was_adopted: bool


def awaits_adoption() -> bool:
    """Whether the original system has moved a ref in the current store since that was last adopted."""
    store = current_store()
    if not isinstance(store, LocalStore) or not sql.query("SELECT 1 FROM sqlite_master WHERE name = 'history_refs'"):
        return False
    return bool(sql.query("SELECT 1 FROM history_refs WHERE id > %s LIMIT 1", _adopted_up_to(store)))


def _adopted_up_to(store: LocalStore) -> int:
    """If we have no entry for a history row up to this id, a user has deleted its ref. It is not adopted again."""
    return int(store.watermark.read_text()) if store.watermark.exists() else 0


class OriginalStore:
    def __init__(self, store: LocalStore) -> None:
        self._store = store
        self._database = sqlite3.connect(read_only_uri(store.root / "refs.sqlite"), uri=True, timeout=60)
        self._database.text_factory = lambda text: text.decode(errors="backslashreplace")
        self.has_refs = bool(self._database.execute("PRAGMA table_info(history_refs)").fetchall())
        self.legacy_folder = store.data_dir / "cas" / "sha256"
        self.adopted_up_to = _adopted_up_to(store)

    def moves(self, report: Adopted) -> Iterator[Move]:
        """Oldest first. A move whose target cannot be parsed is added to `report` instead."""
        if not self.has_refs:
            return
        for query in (f"{_HISTORY} ORDER BY id", _WITHOUT_HISTORY):
            for number, name, text, occurrence in self._database.execute(query):
                try:
                    target = msgspec.json.decode(text, type=StateRef)
                except (msgspec.DecodeError, Error) as error:
                    report.damaged.append(Fault(name, "INVALID_REF", f"A target of {name} is no reference: {error}."))
                else:
                    yield Move(number, name, target, occurrence, number <= self.adopted_up_to)

    def starts(self) -> Iterator[tuple[str, StateRef]]:
        """The ref of each run's start, oldest first."""
        for move in self.moves(Adopted()):
            if move.name.startswith("trajectories/") and move.name.endswith("/start"):
                yield move.name, move.target

    def close(self) -> None:
        self._database.close()

    def written_at(self, ref: Ref) -> datetime:
        """The original system records no times, so we use the time at which the object's file was written."""
        return datetime.fromtimestamp(os.path.getmtime(self._store.path(ref)), UTC)
