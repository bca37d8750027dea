"""The blob store of a bucket. `cas.stores.BlobStore` says what each method must do."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain

from cas.blobs import CHUNK
from cas.errors import Conflict, Damaged, Error, Unavailable
from cas.references import make_ref
from cas.s3 import tables, uploads, versions
from cas.s3.batch import S3Batch
from cas.s3.bucket import NoSuchKey, concurrently
from cas.s3.reader import S3Reader
from cas.stores import Freed, OldVersions, Stored

_STORE_ID_KEY = "store-id"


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

    def store_id(self) -> str | None:
        try:
            return b"".join(self.bucket.get(_STORE_ID_KEY)).decode(errors="replace")
        except NoSuchKey:
            return None

    def claim(self, store_id: str) -> str:
        if (found := self.store_id()) is not None:
            return found
        if tables.objects().exists():
            message = f"The database has objects, but {self.bucket.url()} holds no store. Check its name and prefix."
            raise Conflict("STORE_MISMATCH", message)
        self.bucket.put_unless_there(_STORE_ID_KEY, store_id.encode())
        return self.claim(store_id)  # Read it back: another store may have written first.

    def ping(self) -> None:
        if self.bucket.size(_STORE_ID_KEY) is None:
            raise Unavailable("BUCKET_UNAVAILABLE", "The bucket refused to show the store's id.")

    def read(self, stored: Stored) -> bytes:
        pool, digest, size, key = stored
        return self.open(make_ref(pool, digest, size), key).read()

    def read_ahead(self, objects: Sequence[Stored]) -> Iterator[bytes | None]:
        def read_if_small(stored: Stored) -> bytes | None:
            _pool, _digest, size, _key = stored
            try:
                return self.read(stored) if size <= CHUNK else None
            except Damaged:  # The caller then uses `read`, which raises it again.
                return None

        return concurrently(read_if_small, objects)

    def inspect(self, objects: Sequence[Stored], *, quick: bool) -> Iterator[tuple[int, Error]]:
        def find_fault(stored: Stored) -> Error | None:
            pool, digest, size, key = stored
            if quick and key and self.bucket.size(key) == size:
                return None
            try:
                self.open(make_ref(pool, digest, size), key).drain()
            except Damaged as error:
                return error
            return None

        return ((position, error) for position, error in enumerate(concurrently(find_fault, objects)) if error)

    def sweeping(self) -> AbstractContextManager[None]:
        """A bucket needs no lock: a writer's `Upload` rows protect the keys that it uses."""
        return nullcontext()

    def release(self, objects: Sequence[Stored]) -> None:
        uploads.mark_for_deletion(objects)

    def released(self) -> list[Stored]:
        return []

    def remove(self, objects: Sequence[Stored]) -> Freed:
        return uploads.delete_marked(self.bucket, [key for *_object, key in objects])

    def clear_old_versions(self, hidden: Freed) -> OldVersions:
        return versions.clear(self.bucket, hidden)

    def set_aside_copies(self) -> list[str]:
        return list(map(self.bucket.url, self.bucket.keys("quarantine/")))

    def set_aside(self, stored: Stored) -> str:
        """Copies the bytes. The damaged key is only marked for deletion, since this transaction may yet roll back."""
        pool, digest, size, key = stored
        ref = make_ref(pool, digest, size)
        tables.objects().filter(pool=pool, digest=digest).update(key="")
        uploads.mark_for_deletion([stored])
        chunks = self.unverified_chunks(ref, key)
        try:
            first = next(chunks, b"")
        except Damaged:  # There are no bytes to keep.
            return ""
        copy_key = f"quarantine/{pool}.{ref.hex}.{time.time_ns()}"
        self.bucket.put_stream(copy_key, chain([first], chunks), self.bucket.size(key) or size)
        return self.bucket.url(copy_key)

    def clear_leftovers(self, *, dry_run: bool) -> Freed:
        return uploads.delete_leftovers(self.bucket, dry_run=dry_run)
