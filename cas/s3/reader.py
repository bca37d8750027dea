"""Reading objects from a bucket. An object's row says which key has its bytes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from cas.blobs import Blob, checked
from cas.errors import Damaged
from cas.references import Ref
from cas.s3 import tables
from cas.s3.bucket import Bucket, NoSuchKey, concurrently


@dataclass(frozen=True)
class S3Reader:
    """The part of `S3Store` that a batch needs too."""

    bucket: Bucket

    def fetch(self, refs: Sequence[Ref], staged_keys: Mapping[tuple[str, str], str] | None = None) -> Iterator[Blob]:
        """`staged_keys` has, by pool and digest, the keys of objects that a batch has uploaded and not yet published.

        The other keys are looked up before this returns, since the database may be disconnected when bytes are read.
        """
        keys = dict(staged_keys or {})
        if digests := {ref.digest for ref in refs if (ref.pool, ref.digest) not in keys}:
            for pool, digest, key in tables.objects().filter(digest__in=digests).values_list("pool", "digest", "key"):
                keys.setdefault((pool, digest), key)
        return concurrently(lambda ref: self.open(ref, keys.get((ref.pool, ref.digest), "")), refs)

    def open(self, ref: Ref, key: str) -> Blob:
        """The object `ref`, verified, from `key`. A large object is requested only when it is read."""
        return checked(ref, self.unverified_chunks(ref, key))

    def read_from(self, ref: Ref, start: int) -> Iterator[bytes]:
        key = tables.objects().filter(pool=ref.pool, digest=ref.digest).values_list("key", flat=True).first()
        return self.unverified_chunks(ref, key or "", start)

    def unverified_chunks(self, ref: Ref, key: str, start: int = 0) -> Iterator[bytes]:
        """The bytes under `key`. An empty key means that the object has no row, or is quarantined."""
        if not key:
            raise _missing(ref)
        try:
            yield from self.bucket.get(key, start)
        except NoSuchKey:
            raise _missing(ref) from None


def _missing(ref: Ref) -> Damaged:
    return Damaged("OBJECT_MISSING", f"The bytes of {ref.digest} are gone.", ref=ref.to_json(), fault="missing")
