"""Objects on their way into a bucket: announce their keys, upload, and put the keys in the objects' rows."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from django.db import Error as DatabaseFailure
from django.db import connection

from cas import limits
from cas.blobs import CHUNK, Blob, verified, wrong_digest
from cas.db import sql
from cas.errors import Damaged, Unavailable
from cas.references import Ref
from cas.s3 import uploads
from cas.s3.bucket import LARGEST_OBJECT, concurrently
from cas.s3.reader import S3Reader
from cas.stores import Stored

# Small objects wait in memory until there are this many, or this many bytes, and are then sent together.
_WAITING_OBJECTS, _WAITING_BYTES = 500, 16 * limits.MIB

# Admission has locked these rows. A row that has a key keeps it, unless we found that key's bytes to be missing.
# SQL, because the ORM can neither join an UPDATE to a list of values nor return what it wrote.
_SET_KEYS = """\
UPDATE cas_object o SET key = CASE WHEN o.key = '' OR o.key = ANY(%s) THEN ours.key ELSE o.key END
FROM unnest(%s::text[], %s::text[], %s::text[]) AS ours (pool, digest, key)
WHERE o.digest = ours.digest AND o.pool = ours.pool RETURNING o.key
"""


class S3Batch:
    """A bucket's `cas.stores.Batch`."""

    def __init__(self, reader: S3Reader) -> None:
        self._reader = reader
        self._id = secrets.token_hex(16)
        self._staged: dict[tuple[str, str], Stored] = {}  # By pool and digest.
        self._waiting: list[Blob] = []
        self._waiting_bytes = 0
        self._missing: list[Stored] = []  # Objects that had a row, but no bytes under its key.
        self._unused_keys: list[str] = []  # Keys of missing objects, and of uploads that another writer made first.

    def add(self, blob: Blob) -> None:
        ref = blob.ref
        limits.check(ref.size, LARGEST_OBJECT, "Bytes in an object of a bucket")
        content = verified(ref, blob.chunks(), wrong_digest)
        if (ref.pool, ref.digest) in self._staged:
            Blob(ref, content).drain()
            return
        self._stage(ref, _new_key(ref))
        if ref.size > CHUNK:  # A large object is a stream, which must be read before the next object arrives.
            self._send([Blob(ref, content)])
            return
        self._waiting.append(Blob(ref, b"".join(content)))
        self._waiting_bytes += ref.size
        if len(self._waiting) >= _WAITING_OBJECTS or self._waiting_bytes >= _WAITING_BYTES:
            self._send_waiting()

    def add_replacement(self, blob: Blob) -> None:
        self._stage(blob.ref, _new_key(blob.ref))
        uploads.announce(self._id, self._stored([blob]))
        content = verified(blob.ref, blob.chunks(), wrong_digest)
        self._upload(Blob(blob.ref, content if blob.ref.size > CHUNK else b"".join(content)))

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        staged = [ref for ref in refs if (ref.pool, ref.digest) in self._staged]
        if staged:
            self._send_waiting()
        return self._reader.fetch(refs, {(ref.pool, ref.digest): self._key_of(ref) for ref in staged})

    @contextmanager
    def sealed(self) -> Iterator[None]:
        self._send_waiting()
        yield

    def publish(self) -> None:
        if not self._staged:
            return
        pools, digests, _sizes, keys = map(list, zip(*self._staged.values(), strict=True))
        if not uploads.finish(self._id).issuperset(keys):
            raise Unavailable("UPLOAD_EXPIRED", "The upload took more than a day, and was collected. Send it again.")
        missing_keys = [key for *_object, key in self._missing]
        used = {key for (key,) in sql.query(_SET_KEYS, missing_keys, pools, digests, keys)}
        candidates = [*self._staged.values(), *self._missing]
        unused = [(pool, digest, size, key) for pool, digest, size, key in candidates if key not in used]
        uploads.mark_for_deletion(unused)
        self._unused_keys = [key for *_object, key in unused]

    def close(self, failure: BaseException | None) -> None:
        """Delete the keys that no object got. If that fails, collection does it, and the write's outcome stands."""
        if connection.in_atomic_block or not self._staged or isinstance(failure, DatabaseFailure):
            return
        with suppress(DatabaseFailure, Unavailable):
            keys = self._unused_keys if failure is None else uploads.abandon(self._id)
            if keys and not isinstance(failure, Unavailable):
                uploads.delete_marked(self._reader.bucket, keys)

    def _stage(self, ref: Ref, key: str) -> None:
        self._staged[ref.pool, ref.digest] = (ref.pool, ref.digest, ref.size, key)

    def _key_of(self, ref: Ref) -> str:
        *_object, key = self._staged[ref.pool, ref.digest]
        return key

    def _stored(self, blobs: list[Blob]) -> list[Stored]:
        return [self._staged[blob.ref.pool, blob.ref.digest] for blob in blobs]

    def _send_waiting(self) -> None:
        if self._waiting:
            self._send(self._waiting)
            self._waiting, self._waiting_bytes = [], 0

    def _send(self, blobs: list[Blob]) -> None:
        keys = uploads.announce_or_borrow(self._id, self._stored(blobs))
        outcomes = list(concurrently(lambda pair: self._upload_or_borrow(*pair), list(zip(blobs, keys, strict=True))))
        if unsent := [blob for blob, is_there in zip(blobs, outcomes, strict=True) if not is_there]:
            uploads.announce(self._id, self._stored(unsent))
            list(concurrently(self._upload, unsent))

    def _upload(self, blob: Blob) -> None:
        self._reader.bucket.put_stream(self._key_of(blob.ref), blob.chunks(), blob.ref.size)

    def _upload_or_borrow(self, blob: Blob, key: str) -> bool:
        """Upload if `key` is our own, and otherwise check the bytes under it. Returns false if those are missing."""
        ref = blob.ref
        if key == self._key_of(ref):
            self._upload(blob)
            return True
        try:
            self._reader.open(ref, key).drain()
        except Damaged as error:
            if error.facts["fault"] == "missing":
                self._missing.append((ref.pool, ref.digest, ref.size, key))
                return False
            blob.drain()
            raise
        blob.drain()  # A project holds only bytes that it has sent, even when the store has them already.
        self._stage(ref, key)
        return True


def _new_key(ref: Ref) -> str:
    return f"{ref.pool}/{ref.hex}.{secrets.token_hex(8)}"
