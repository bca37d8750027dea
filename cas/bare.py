"""Putting and reading bytes by their SHA-256 alone: no projects, no database, and no way to change, delete or list."""

import os
from collections.abc import Iterator

from cas.blobs import Blob, blob_of, blob_of_file
from cas.errors import Damaged, Error, NotFound
from cas.local.store import LocalStore
from cas.references import POOLS, BareRef, Pool, Ref, check_digest, check_pool, make_ref, sha256


class CasStore:
    """Writes go to `pool`. Reads try that pool, then the other, then the legacy layout."""

    hash = staticmethod(sha256)

    def __init__(self, data_dir: str | os.PathLike[str], pool: Pool = "agent-state") -> None:
        self._store = LocalStore(data_dir)
        self.pool = check_pool(pool)

    def put(self, content: bytes | str) -> BareRef:
        return self._publish(blob_of(content.encode() if isinstance(content, str) else content, self.pool))

    def put_file(self, path: str | os.PathLike[str]) -> BareRef:
        return self._publish(blob_of_file(path, self.pool))

    def has(self, bare_hash: str) -> bool:
        """Whether an intact copy exists."""
        return self.verify(bare_hash)

    def verify(self, bare_hash: str) -> bool:
        try:
            self._intact_copy(bare_hash)
        except (NotFound, Damaged):
            return False
        return True

    def read(self, bare_hash: str) -> bytes:
        return self._store.open(*self._intact_copy(bare_hash)).read()

    def _publish(self, blob: Blob) -> BareRef:
        with self._store.batch() as batch:
            batch.add(blob)
            with batch.sealed():
                self._store.mark_bare(blob.ref)
                batch.publish()
        return BareRef(blob.ref.hex, blob.ref.size)

    def _intact_copy(self, bare_hash: str) -> tuple[Ref, str]:
        failure: Error = NotFound("OBJECT_NOT_FOUND", f"No object has the hash {bare_hash}.")
        for ref, path in self._copies(bare_hash):
            try:
                self._store.open(ref, path).drain()
            except Damaged as error:
                failure = error
            else:
                return ref, path
        raise failure

    def _copies(self, bare_hash: str) -> Iterator[tuple[Ref, str]]:
        digest = check_digest("sha256:" + bare_hash)
        pools = [self.pool, *(pool for pool in POOLS if pool != self.pool)]
        places = [(pool, f"{self._store.folders[pool]}/{bare_hash}") for pool in pools]
        for pool, path in [*places, (self.pool, self._store.legacy_path(bare_hash))]:
            if os.path.isfile(path):
                yield make_ref(pool, digest, os.path.getsize(path)), path
