"""Many objects in one HTTP body. A frame is the line `POOL DIGEST SIZE MEDIA-TYPE`, then the bytes."""

from collections.abc import Iterable, Iterator
from io import BufferedReader, RawIOBase
from typing import Any

from cas import limits
from cas.blobs import CHUNK, Blob
from cas.errors import Invalid
from cas.references import Ref, ref_from_line

MEDIA_TYPE = "application/vnd.sciencediscovery.batch.v1"
_LONGEST_LINE = 128 + 4 * limits.MEDIA_TYPE_CHARACTERS


def write_frames(blobs: Iterable[Blob], prefix: bytes = b"") -> Iterator[bytes]:
    """`prefix` and the frames, gathered into pieces that are worth a system call."""
    pieces, size = [prefix], len(prefix)
    for blob in blobs:
        pieces.append(blob.ref.to_line().encode() + b"\n")
        if not isinstance(blob.content, bytes) and blob.ref.size > CHUNK:
            yield b"".join(pieces)  # Send the earlier frames now, in case this stream turns out to be damaged.
            pieces, size = [], 0
        for chunk in blob.chunks():
            pieces.append(chunk)
            size += len(chunk) + 1
            if size >= CHUNK // 4:
                yield b"".join(pieces)
                pieces, size = [], 0
    if rest := b"".join(pieces):
        yield rest


def framed_size(blobs: Iterable[Blob]) -> int:
    return sum(len(blob.ref.to_line().encode()) + 1 + blob.ref.size for blob in blobs)


def read_frames(stream: BufferedReader) -> Iterator[Blob]:
    """The objects of a stream, unverified. Read each one before taking the next."""
    while ref := read_first_line(stream):
        content = read_exactly(stream, ref.size)
        yield Blob(ref, b"".join(content) if ref.size <= CHUNK else content)
        for _unread in content:
            pass


def read_first_line(stream: BufferedReader) -> Ref | None:
    """The reference that begins the next frame, or None at the end of the stream."""
    if not (line := stream.readline(_LONGEST_LINE)):
        return None
    if not line.endswith(b"\n"):
        limits.check(len(line), _LONGEST_LINE - 1, "Bytes in a frame's first line")
        raise cut_short("inside a frame's first line")
    return ref_from_line(line.rstrip(b"\r\n").decode(errors="replace"))


def read_exactly(stream: BufferedReader, size: int) -> Iterator[bytes]:
    while size:
        chunk = stream.read(min(size, CHUNK))
        if not chunk:
            raise cut_short(f"{size:,} bytes early")
        size -= len(chunk)
        yield chunk


def cut_short(where: str) -> Invalid:
    return Invalid("UPLOAD_INCOMPLETE", f"The transfer ended {where}. Nothing of it was kept.")


class _ChunkReader(RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            self._rest = memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        return size


def as_stream(chunks: Iterable[bytes]) -> BufferedReader:
    return BufferedReader(_ChunkReader(chunks), buffer_size=1 << 16)
