"""The blob store of a bucket."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain

from cas.blobs import CHUNK
from cas.db import sql
from cas.errors import Conflict, Damaged, Error, Unavailable
from cas.references import make_ref
from cas.s3 import uploads
from cas.s3.batch import S3Batch
from cas.s3.bucket import NoSuchKey, concurrently
from cas.s3.reader import S3Reader
from cas.stores import Freed, Stored

_STORE_ID = "store-id"


class S3Store(S3Reader):
    @contextmanager
    def batch(self) -> Iterator[S3Batch]:
        batch = S3Batch(self)
        try:
            yield batch
        except BaseException as failure:
            batch.close(failure)
            raise
        batch.close(None)

    def claim(self, store_id: str) -> str:
        try:
            return b"".join(self.bucket.get(_STORE_ID)).decode(errors="replace")
        except NoSuchKey:
            if sql.query("SELECT 1 FROM cas_object LIMIT 1"):
                message = (
                    f"The database has objects, but {self.bucket.url()} holds no store. Check its name and prefix."
                )
                raise Conflict("STORE_MISMATCH", message) from None
        self.bucket.put_unless_there(_STORE_ID, store_id.encode())
        return self.claim(store_id)

    def ping(self) -> None:
        if self.bucket.size(_STORE_ID) is None:
            raise Unavailable("BUCKET_UNAVAILABLE", "The bucket refused to show the store's id.")

    def read(self, stored: Stored) -> bytes:
        return self.open(make_ref(*stored[:3]), stored[3]).read()

    def read_ahead(self, objects: Sequence[Stored]) -> Iterator[bytes | None]:
        def read_if_small(stored: Stored) -> bytes | None:
            try:
                return self.read(stored) if stored[2] <= CHUNK else None
            except Damaged:
                return None

        return concurrently(read_if_small, objects)

    def inspect(self, objects: Sequence[Stored], *, quick: bool) -> Iterator[tuple[int, Error]]:
        def fault(stored: Stored) -> Error | None:
            try:
                if not (quick and stored[3] and self.bucket.size(stored[3]) == stored[2]):
                    self.open(make_ref(*stored[:3]), stored[3]).drain()
            except Damaged as error:
                return error
            return None

        return ((position, error) for position, error in enumerate(concurrently(fault, objects)) if error)

    def sweeping(self) -> AbstractContextManager[None]:
        """No writer need wait: the rows of its uploads keep its keys."""
        return nullcontext()

    def release(self, objects: Sequence[Stored]) -> None:
        uploads.condemn(objects)

    def remove(self, objects: Sequence[Stored]) -> None:
        uploads.reap(self.bucket, [stored[3] for stored in objects])

    def set_aside(self, stored: Stored) -> str:
        """The damaged key itself goes with the next collection, when this transaction is known to have committed."""
        pool, digest, size, key = stored
        sql.query("UPDATE cas_object SET key = '' WHERE digest = %s AND pool = %s", digest, pool)
        uploads.condemn([stored])
        chunks, aside = (
            self._chunks(make_ref(pool, digest, size), key),
            f"quarantine/{pool}.{digest[7:]}.{time.time_ns()}",
        )
        try:
            first = next(chunks, b"")
        except Damaged:
            return ""
        self.bucket.put_stream(aside, chain([first], chunks), self.bucket.size(key) or size)
        return self.bucket.url(aside)

    def clear_leftovers(self, *, dry_run: bool) -> Freed:
        return uploads.reap_all(self.bucket, dry_run=dry_run)
