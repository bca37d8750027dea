"""Both pools as OCI image layouts in a data directory: one loose file for each object."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path

from cas.blobs import CHUNK, Blob, checked, damaged
from cas.durability import make_directory, write_once
from cas.errors import Damaged
from cas.references import POOLS, Ref, digest_of
from cas.staging import LocalBatch, StagingArea

MARKERS = {
    "oci-layout": b'{"imageLayoutVersion":"1.0.0"}',
    "index.json": b'{"schemaVersion":2,"manifests":[]}',
}


class LocalStore:
    """Reading creates nothing. The first write creates the layout."""

    def __init__(self, data_dir: str | os.PathLike[str]) -> None:
        self.data_dir = Path(data_dir).absolute()
        self.root = self.data_dir / "versioning"
        self.folders = {pool: f"{self.root}/{pool}/blobs/sha256" for pool in POOLS}

    def path(self, ref: Ref) -> str:
        return f"{self.folders[ref.pool]}/{ref.hex}"

    def legacy_path(self, bare_hash: str) -> str:
        return f"{self.data_dir}/cas/sha256/{bare_hash[:2]}/{bare_hash}"

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        return (self.open(ref, self.path(ref)) for ref in refs)

    def open(self, ref: Ref, path: str) -> Blob:
        """The object `ref`, verified, from the file at `path`."""
        if ref.size > CHUNK:
            return checked(ref, _stored_chunks(ref, path))
        content = b"".join(_stored_chunks(ref, path))
        if (digest := digest_of(content)) != ref.digest:
            raise damaged(ref, digest, len(content))
        return Blob(ref, content)

    def batch(self) -> "closing[LocalBatch]":
        return closing(LocalBatch(self, self._staging))

    def claim(self, store_id: str) -> str:
        self.create()
        return write_once(self.root / "store-id", store_id.encode()).decode()

    def create(self) -> None:
        for pool, folder in self.folders.items():
            make_directory(Path(folder))
            for name, content in MARKERS.items():
                if write_once(self.root / pool / name, content) != content:
                    raise Damaged("LAYOUT_DAMAGED", f"{self.root / pool / name} must hold exactly {content.decode()}.")

    @cached_property
    def _staging(self) -> StagingArea:
        self.create()
        return StagingArea(self.root / "staging")


def _stored_chunks(ref: Ref, path: str) -> Iterator[bytes]:
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            if (left := os.fstat(fd).st_size) != ref.size:
                raise damaged(ref, "", left)
            while left and (chunk := os.read(fd, min(left, CHUNK))):
                left -= len(chunk)
                yield chunk
        finally:
            os.close(fd)
    except FileNotFoundError:
        raise Damaged(
            "OBJECT_MISSING", f"The bytes of {ref.digest} are gone.", ref=ref.to_json(), fault="missing"
        ) from None
    except OSError as error:
        message = f"The bytes of {ref.digest} cannot be read: {error.strerror}."
        raise Damaged("OBJECT_DAMAGED", message, ref=ref.to_json(), fault="unreadable") from error
