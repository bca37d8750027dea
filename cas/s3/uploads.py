"""The rows that keep a key alive while no object names it. One with no batch asks for its key to be deleted."""

from collections.abc import Iterable, Sequence

from cas.db import sql
from cas.s3.bucket import PART, Bucket
from cas.stores import Freed, Stored

_PAGE = 1_000
_IS_OVERDUE = "created_at < now() - interval '24 hours'"

# The lock holds off the sweeper until our row can be seen. So a key that no row names can never be named again.
_BORROW = """\
WITH found AS (
    SELECT pool, digest, size, key FROM cas_object WHERE digest = ANY(%s) AND state = 'stored' AND key <> ''
    FOR KEY SHARE SKIP LOCKED
), wanted AS (
    SELECT pool, digest, size, COALESCE(found.key, fresh.key) AS key
    FROM unnest(%s::text[], %s::text[], %s::bigint[], %s::text[]) AS fresh (pool, digest, size, key)
    LEFT JOIN found USING (pool, digest, size)
)
INSERT INTO cas_upload (batch, digest, size, key) SELECT %s, digest, size, key FROM wanted RETURNING key
"""
_IS_NAMED = """\
EXISTS (SELECT 1 FROM cas_object o WHERE o.digest = u.digest AND o.key = u.key)
OR EXISTS (SELECT 1 FROM cas_upload live WHERE live.key = u.key AND live.batch <> '')
"""


def announce(batch: str, objects: Sequence[Stored]) -> None:
    """Before the first byte is sent, so that whatever a dead writer leaves can be found."""
    rows = [(batch, digest, size, key) for _pool, digest, size, key in objects]
    sql.insert_rows("INSERT INTO cas_upload (batch, digest, size, key) VALUES {}", rows)


def announce_or_borrow(batch: str, objects: Sequence[Stored]) -> list[str]:
    """The key that is now held for each object: the one that it is stored under already, or else the one given."""
    pools, digests, sizes, keys = map(list, zip(*objects, strict=True))
    held = {key.rpartition(".")[0]: key for (key,) in sql.query(_BORROW, digests, pools, digests, sizes, keys, batch)}
    return [held[key.rpartition(".")[0]] for key in keys]


def take(batch: str) -> set[str]:
    """In the transaction that admits them: the keys that the collector has not given up on."""
    return {key for (key,) in sql.query("DELETE FROM cas_upload WHERE batch = %s RETURNING key", batch)}


def abandon(batch: str) -> list[str]:
    return [key for (key,) in sql.query("UPDATE cas_upload SET batch = '' WHERE batch = %s RETURNING key", batch)]


def condemn(objects: Iterable[Stored]) -> None:
    announce("", [stored for stored in objects if stored[3]])


def reap(bucket: Bucket, keys: Sequence[str]) -> None:
    """Delete those of the condemned `keys` that no row names. Call it outside any transaction."""
    rows = sql.query(f"SELECT id, key, size, {_IS_NAMED} FROM cas_upload u WHERE batch = '' AND key = ANY(%s)", keys)
    unnamed = {key: size for _pk, key, size, is_named in rows if not is_named}
    for key in (key for key, size in unnamed.items() if size > PART):
        bucket.abort_parts(key)
    bucket.delete(list(unnamed))
    sql.query("DELETE FROM cas_upload WHERE id = ANY(%s)", [row[0] for row in rows])


def reap_all(bucket: Bucket, *, dry_run: bool) -> Freed:
    """What is condemned, and what writers announced a day ago and never admitted."""
    counting = f"SELECT count(*), sum(size) FROM cas_upload WHERE batch = '' OR {_IS_OVERDUE}"
    [(count, size)] = sql.query(counting)
    if count and not dry_run:
        sql.query(f"UPDATE cas_upload SET batch = '' WHERE batch <> '' AND {_IS_OVERDUE}")
        while rows := sql.query("SELECT key FROM cas_upload WHERE batch = '' LIMIT %s", _PAGE):
            reap(bucket, [key for (key,) in rows])
    return Freed(count, int(size or 0))
