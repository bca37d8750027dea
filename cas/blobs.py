"""Blobs: an object's reference together with its bytes, in memory or as a stream."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import msgspec

from cas import limits
from cas.errors import Conflict, Damaged, Error, Invalid
from cas.references import BYTES, Ref, digest_of, make_ref, sha256_file

# Objects up to this size travel as bytes. Larger ones travel in pieces of this size.
CHUNK = 1 << 20

Content = bytes | Iterable[bytes]


class Blob(msgspec.Struct):
    ref: Ref
    content: Content
    dependencies: Sequence[Ref] = ()

    def chunks(self) -> Iterable[bytes]:
        return (self.content,) if isinstance(self.content, bytes) else self.content

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def drain(self) -> None:
        """Read to the end and keep nothing, which is how a stream gets verified."""
        for _chunk in self.chunks():
            pass


class ObjectSource(Protocol):
    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        """The objects, in order and verified. Read each one before taking the next."""


class FileContent:
    """A file that was hashed earlier. It is read only when needed, and again for a retry."""

    __slots__ = ("path", "size")

    def __init__(self, path: str | bytes, size: int) -> None:
        self.path = path
        self.size = size

    def __iter__(self) -> Iterator[bytes]:
        try:
            # O_NONBLOCK: a FIFO that has taken the file's place must not hang us.
            fd = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            raise file_changed(self.path) from None
        try:
            left = self.size
            while left:
                chunk = os.read(fd, min(left, CHUNK))
                if not chunk:
                    raise file_changed(self.path)
                left -= len(chunk)
                yield chunk
        finally:
            os.close(fd)


def shown(path: str | bytes | os.PathLike[str]) -> str:
    """A path as printable text, whatever bytes it holds."""
    return os.fsencode(path).decode(errors="backslashreplace")


def file_changed(path: str | bytes) -> Error:
    return Conflict(
        "FILE_CHANGED",
        f"{shown(path)} changed while it was being read. Writers must finish first, or hold the workspace lock.",
        path=shown(path),
    )


def _checked_media_type(media_type: str) -> str:
    if not (media_type and media_type.isprintable() and len(media_type) <= limits.MEDIA_TYPE_CHARACTERS):
        raise Invalid("INVALID_REF", f"A media type is one line of 1 to {limits.MEDIA_TYPE_CHARACTERS} characters.")
    return media_type


def blob_of(content: bytes, pool: str = "agent-state", media_type: str = BYTES) -> Blob:
    return Blob(make_ref(pool, digest_of(content), len(content), _checked_media_type(media_type)), content)


def blob_of_file(path: str | os.PathLike[str], pool: str = "agent-state", media_type: str = BYTES) -> Blob:
    if os.path.exists(path) and not os.path.isfile(path):
        raise Invalid("SPECIAL_FILE", f"{shown(path)} is not a regular file.", path=shown(path))
    bare = sha256_file(path)
    return Blob(
        make_ref(pool, "sha256:" + bare.hash, bare.size, _checked_media_type(media_type)),
        FileContent(os.fspath(path), bare.size),
    )


def read_object(source: ObjectSource, ref: Ref) -> bytes:
    [content] = (blob.read() for blob in source.fetch([ref]))
    return content


def verified(ref: Ref, chunks: Iterable[bytes], mismatch: Callable[[Ref, str, int], Error]) -> Iterator[bytes]:
    """Pass `chunks` on, but hold the last one back until the hash matches.

    A reader that has counted `ref.size` bytes has therefore seen the right ones.
    """
    hasher, size, held = hashlib.sha256(), 0, b""
    for chunk in chunks:
        size += len(chunk)
        hasher.update(chunk)
        if held and size <= ref.size:
            yield held
        held = chunk
    digest = "sha256:" + hasher.hexdigest()
    if digest != ref.digest or size != ref.size:
        raise mismatch(ref, digest, size)
    yield held


def checked(ref: Ref, chunks: Iterable[bytes]) -> Blob:
    """Stored bytes as a blob: verified now if they are small, or else as they stream."""
    content = verified(ref, chunks, damaged)
    return Blob(ref, b"".join(content) if ref.size <= CHUNK else content)


def damaged(ref: Ref, digest: str, size: int) -> Error:
    if size == ref.size:
        fault, found = "wrong-hash", f"hash to {digest}"
    else:
        fault, found = "wrong-size", f"number {size:,}, not {ref.size:,}"
    return Damaged("OBJECT_DAMAGED", f"The stored bytes of {ref.digest} {found}.", ref=ref.to_json(), fault=fault)


def wrong_digest(ref: Ref, digest: str, size: int) -> Error:
    return Invalid(
        "DIGEST_MISMATCH",
        f"The bytes sent as {ref.digest} ({ref.size:,} bytes) are {digest} ({size:,} bytes).",
        expected=ref.digest,
        observed=digest,
    )
