"""Objects on their way into a bucket: announce their keys, upload, and name the keys in the admitting transaction."""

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
from cas.s3.bucket import LARGEST, concurrently
from cas.s3.reader import S3Reader
from cas.stores import Stored

_WAITING_OBJECTS, _WAITING_BYTES = 500, 16 * limits.MIB

# Admission has locked these rows. A key that is there stays, unless we have found its bytes to be gone.
_NAME_KEYS = """\
UPDATE cas_object o SET key = CASE WHEN o.key = '' OR o.key = ANY(%s) THEN ours.key ELSE o.key END
FROM unnest(%s::text[], %s::text[], %s::text[]) AS ours (pool, digest, key)
WHERE o.digest = ours.digest AND o.pool = ours.pool RETURNING o.key
"""


class S3Batch:
    def __init__(self, reader: S3Reader) -> None:
        self._reader = reader
        self._id = secrets.token_hex(16)
        self._staged: dict[tuple[str, str], Stored] = {}
        self._waiting: list[Blob] = []
        self._waiting_bytes = 0
        self._gone: list[Stored] = []
        self._spare: list[str] = []  # Keys that lost to another writer's, and those whose bytes were gone.

    def add(self, blob: Blob) -> None:
        ref = blob.ref
        limits.check(ref.size, LARGEST, "Bytes in an object of a bucket")
        content = verified(ref, blob.chunks(), wrong_digest)
        if (ref.pool, ref.digest) in self._staged:
            Blob(ref, content).drain()
            return
        self._staged[ref.pool, ref.digest] = _fresh(ref)
        if ref.size > CHUNK:  # A stream must be read before the next one begins.
            self._send([Blob(ref, content)])
            return
        self._waiting.append(Blob(ref, b"".join(content)))
        self._waiting_bytes += ref.size
        if len(self._waiting) >= _WAITING_OBJECTS or self._waiting_bytes >= _WAITING_BYTES:
            self._send_waiting()

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        ours = {found[:2]: found[3] for ref in refs if (found := self._staged.get((ref.pool, ref.digest)))}
        return self._reader.fetch(refs, ours)

    @contextmanager
    def sealed(self) -> Iterator[None]:
        self._send_waiting()
        yield

    def publish(self) -> None:
        if not self._staged:
            return
        pools, digests, _sizes, keys = map(list, zip(*self._staged.values(), strict=True))
        if not uploads.take(self._id).issuperset(keys):
            raise Unavailable("UPLOAD_EXPIRED", "The upload took more than a day, and was collected. Send it again.")
        named = {key for (key,) in sql.query(_NAME_KEYS, [stored[3] for stored in self._gone], pools, digests, keys)}
        spare = [stored for stored in [*self._staged.values(), *self._gone] if stored[3] not in named]
        uploads.condemn(spare)
        self._spare = [stored[3] for stored in spare]

    def close(self, failure: BaseException | None) -> None:
        """Whatever fails here is left to the collector, and must not hide the outcome of the write."""
        if connection.in_atomic_block or not self._staged or isinstance(failure, DatabaseFailure):
            return
        with suppress(DatabaseFailure, Unavailable):
            spare = self._spare if failure is None else uploads.abandon(self._id)
            if spare and not isinstance(failure, Unavailable):
                uploads.reap(self._reader.bucket, spare)

    def _send_waiting(self) -> None:
        if self._waiting:
            self._send(self._waiting)
            self._waiting, self._waiting_bytes = [], 0

    def _send(self, blobs: list[Blob]) -> None:
        keys = uploads.announce_or_borrow(self._id, [self._staged[blob.ref.pool, blob.ref.digest] for blob in blobs])
        if lost := [blob for blob in concurrently(self._place, list(zip(blobs, keys, strict=True))) if blob]:
            fresh = [self._staged[blob.ref.pool, blob.ref.digest] for blob in lost]
            uploads.announce(self._id, fresh)
            list(concurrently(self._place, [(blob, stored[3]) for blob, stored in zip(lost, fresh, strict=True)]))

    def _place(self, task: tuple[Blob, str]) -> Blob | None:
        """Upload to our own key, or check the bytes under a borrowed one. Gives the blob back if those are gone."""
        blob, key = task
        ref = blob.ref
        if key == self._staged[ref.pool, ref.digest][3]:
            self._reader.bucket.put_stream(key, blob.chunks(), ref.size)
            return None
        try:
            self._reader.open(ref, key).drain()
        except Damaged as error:
            if error.facts["fault"] == "missing":
                self._gone.append((ref.pool, ref.digest, ref.size, key))
                return blob
            blob.drain()
            raise
        blob.drain()  # A project holds only bytes that it has sent, even when the store has them already.
        self._staged[ref.pool, ref.digest] = (ref.pool, ref.digest, ref.size, key)
        return None


def _fresh(ref: Ref) -> Stored:
    return ref.pool, ref.digest, ref.size, f"{ref.pool}/{ref.hex}.{secrets.token_hex(8)}"
