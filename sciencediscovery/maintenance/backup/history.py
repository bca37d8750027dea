"""Whether a store has gone on from its earlier backup, or is an older copy or one that has taken another course.

Ids only rise and are never used again. So each row of the backup is still in the store with the same contents, or has
an id that the store has passed, and was deleted. The backup's database is attached to the store's as `backup`.
"""

import sqlite3

from sciencediscovery.maintenance.backup.database import has_table

# Tables whose rows never change, with what we call a row, and the columns that tell two rows with one id apart.
_TABLES = {
    "versioning_refentry": ("moves of refs", ["created_at", "target"]),
    "artifacts_version": ("artifact versions", ["holding_id"]),
    "artifacts_auditrecord": ("audit records", ["holding_id"]),
    "versioning_evaluation": ("evaluations", ["holding_id"]),
    "cas_object": ("objects", ["digest"]),
    "cas_holding": ("objects", ["project_id", "object_id"]),
    "history_refs": ("refs of the original system", ["name", "target"]),
}
_UNKNOWN_ROW = """
SELECT 1 FROM backup.{table} theirs LEFT JOIN main.{table} ours USING (id)
WHERE CASE WHEN ours.id IS NULL THEN theirs.id > ? ELSE {differs} END
"""
_UNKNOWN_LOG_ENTRY = """
SELECT 1 FROM backup.cas_auditentry theirs LEFT JOIN main.cas_auditentry ours USING (id)
WHERE theirs.id <= ? AND ours.created_at IS NOT theirs.created_at
"""
# A run may be gone, or have fewer turns, only if the store has logged its deletion since the backup.
_LOST_RUN = """
SELECT theirs.name FROM backup.versioning_run theirs LEFT JOIN main.versioning_run ours USING (id)
WHERE ours.name IS NOT theirs.name OR ours.turns < theirs.turns
EXCEPT
SELECT run.value FROM main.cas_auditentry entry, json_each(entry.details, '$.runs') run
WHERE entry.action LIKE 'delete %'
    AND entry.id > (SELECT coalesce(max(id), 0) FROM backup.cas_auditentry WHERE id <= ?)
"""


def only_in_backup(both: sqlite3.Connection, logged: int) -> str | None:
    """Words for something that the backup has and the store never had. `logged` is the marker's."""
    if run := both.execute(_LOST_RUN, [logged]).fetchone():
        return f"turns of run {run[0]}"
    for table, (rows, columns) in _TABLES.items():
        if not has_table(both, table, "backup"):
            continue
        differs = " OR ".join(f"ours.{column} != theirs.{column}" for column in columns)
        [(last_id,)] = both.execute("SELECT total(seq) FROM main.sqlite_sequence WHERE name = ?", [table])
        if both.execute(_UNKNOWN_ROW.format(table=table, differs=differs), [last_id]).fetchone():
            return rows
    if both.execute(_UNKNOWN_LOG_ENTRY, [logged]).fetchone():
        return "entries in the operators' log"
    return None
