"""Reading objects from a bucket. An object's row says which key has its bytes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from cas.blobs import Blob, checked
from cas.db import sql
from cas.errors import Damaged
from cas.references import Ref
from cas.s3.bucket import Bucket, NoSuchKey, concurrently


@dataclass(frozen=True)
class S3Reader:
    bucket: Bucket

    def fetch(self, refs: Sequence[Ref], known: Mapping[tuple[str, str], str] | None = None) -> Iterator[Blob]:
        """Keys are looked up at once, since the bytes may be read when the database is no longer connected."""
        keys = dict(known or {})
        if unknown := list({ref.digest for ref in refs if (ref.pool, ref.digest) not in keys}):
            rows = sql.query("SELECT pool, digest, key FROM cas_object WHERE digest = ANY(%s)", unknown)
            keys = {(pool, digest): key for pool, digest, key in rows} | keys
        return concurrently(lambda ref: self.open(ref, keys.get((ref.pool, ref.digest), "")), refs)

    def open(self, ref: Ref, key: str) -> Blob:
        """The object `ref`, verified, from `key`. A large one is requested only when it is read."""
        return checked(ref, self._chunks(ref, key))

    def _chunks(self, ref: Ref, key: str) -> Iterator[bytes]:
        try:
            if not key:
                raise NoSuchKey  # noqa: TRY301
            yield from self.bucket.get(key)
        except NoSuchKey:
            message = f"The bytes of {ref.digest} are gone."
            raise Damaged("OBJECT_MISSING", message, ref=ref.to_json(), fault="missing") from None
