"""The `Upload` table, which keeps track of the keys that no object names yet, or any more.

A row with a batch id protects its key while that batch is being written. A row without one marks its key for deletion.
"""

from collections.abc import Iterable, Sequence
from datetime import timedelta

from django.db.models import Count, Exists, OuterRef, Q, Sum
from django.db.models.functions import Now

from cas.db import sql
from cas.s3 import tables
from cas.s3.bucket import PART_BYTES, Bucket
from cas.stores import Freed, Stored

_PAGE = 1_000
_LONGEST_UPLOAD = timedelta(hours=24)

# SQL, because the ORM has neither FOR KEY SHARE nor INSERT ... SELECT, and this must be one statement. The lock stops
# collection from deleting an object's row until our Upload row is visible. So there is no moment at which no row
# names a borrowed key, and a key that no row names is safe to delete.
_ANNOUNCE_OR_BORROW = """\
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
# SQL, because the ORM cannot return the rows that it deletes or updates. Reading them first would race with collection.
_FINISH = "DELETE FROM cas_upload WHERE batch = %s RETURNING key"
_ABANDON = "UPDATE cas_upload SET batch = '' WHERE batch = %s RETURNING key"


def announce(batch: str, objects: Sequence[Stored]) -> None:
    """Record keys before their first byte is sent, so that collection can find what a dead writer leaves."""
    uploads = tables.uploads()
    uploads.bulk_create(
        [uploads.model(batch=batch, digest=digest, size=size, key=key) for _pool, digest, size, key in objects]
    )


def announce_or_borrow(batch: str, objects: Sequence[Stored]) -> list[str]:
    """Protect one key for each object, and return those keys in order.

    An object that is stored already borrows the key that it has. Any other gets the new key that it comes with.
    """
    pools, digests, sizes, new_keys = map(list, zip(*objects, strict=True))
    rows = sql.query(_ANNOUNCE_OR_BORROW, digests, pools, digests, sizes, new_keys, batch)
    protected = {_address_in(key): key for (key,) in rows}
    return [protected[_address_in(key)] for key in new_keys]


def _address_in(key: str) -> str:
    """A key is `POOL/HASH.RANDOM`."""
    return key.rpartition(".")[0]


def finish(batch: str) -> set[str]:
    """Delete a batch's rows, in the transaction that admits it. Returns their keys, without any that has expired."""
    return {key for (key,) in sql.query(_FINISH, batch)}


def abandon(batch: str) -> list[str]:
    """Mark the keys of a failed batch for deletion, and return them."""
    return [key for (key,) in sql.query(_ABANDON, batch)]


def mark_for_deletion(objects: Iterable[Stored]) -> None:
    announce("", [(pool, digest, size, key) for pool, digest, size, key in objects if key])


def delete_marked(bucket: Bucket, keys: Sequence[str]) -> Freed:
    """Delete those of `keys` that are marked, unless an object or a batch uses them. Call it outside a transaction.

    Returns how much of that the bucket keeps as old versions.
    """
    used_by_object = Exists(tables.objects().filter(digest=OuterRef("digest"), key=OuterRef("key")))
    used_by_batch = Exists(tables.uploads().filter(key=OuterRef("key")).exclude(batch=""))
    # One query for both: a commit moves a key from its batch to its object, and two queries could miss it.
    marked = tables.uploads().filter(batch="", key__in=keys).annotate(is_used=used_by_object | used_by_batch)
    rows = list(marked.values_list("pk", "key", "size", "is_used"))
    unused = {key: size for _pk, key, size, is_used in rows if not is_used}
    for key, size in unused.items():
        if size > PART_BYTES:
            bucket.abort_parts(key)
    hidden = bucket.delete(list(unused))
    if rows:
        tables.uploads().filter(pk__in=[pk for pk, *_rest in rows]).delete()
    return Freed(len(hidden), sum(unused[key] for key in hidden))


def delete_leftovers(bucket: Bucket, *, dry_run: bool) -> Freed:
    """Delete all marked keys, and those that writers announced over a day ago and never admitted."""
    is_marked, has_expired = Q(batch=""), Q(created_at__lt=Now() - _LONGEST_UPLOAD)
    found = tables.uploads().filter(is_marked | has_expired).aggregate(count=Count("pk"), bytes=Sum("size", default=0))
    files, size = found["count"], found["bytes"]
    if files and not dry_run:
        tables.uploads().filter(~is_marked, has_expired).update(batch="")
        while keys := list(tables.uploads().filter(is_marked).values_list("key", flat=True)[:_PAGE]):
            hidden = delete_marked(bucket, keys)
            files, size = files - hidden.files, size - hidden.size
    return Freed(files, size)
