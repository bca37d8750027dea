"""Objects packed into layers: gzipped tar archives of `POOL/blobs/sha256/HASH`, as in a data directory.

Objects are not OCI blobs of their own. The manifest would have to list each, and with about 25,000 of them it would
exceed the 4 MiB that registries allow.
"""

import gzip
import re
import shutil
import sqlite3
import tarfile
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import msgspec

from cas import framing, limits
from cas.blobs import CHUNK, Blob, verified
from cas.errors import Error, NoSpace
from cas.references import Ref, make_ref
from sciencediscovery.exchange.oci.layout import (
    TAR_END,
    Descriptor,
    FileSlice,
    Layout,
    invalid,
    tar_header,
    tar_padding,
)

CONFIG = "application/vnd.sciencediscovery.run.config.v1+json"
PLAIN_LAYER = "application/vnd.oci.image.layer.v1.tar"
LAYER = f"{PLAIN_LAYER}+gzip"

LAYER_BYTES = 256 * limits.MIB
EXPORT_BYTES = 1 << 40
EXPORT_OBJECTS = 20_000_000

_OBJECT_NAME = re.compile(r"(data|agent-state)/blobs/sha256/([0-9a-f]{64})")
_SAMPLE_BYTES = 1 << 14


class Config(msgspec.Struct, rename="camel"):
    """`objects` and `bytes` say what the layers expand to. The importer refuses layers that expand to more."""

    schema_version: int
    contents: Ref
    objects: int
    bytes: int


def pack(blobs: Iterator[Blob]) -> Iterator[Iterator[bytes]]:
    """The bytes of each layer. Read one to its end before taking the next."""
    for first in blobs:
        yield _gzipped(_tar(chain([first], blobs)))


def _tar(blobs: Iterable[Blob]) -> Iterator[bytes]:
    """Yield one tar archive in pieces of about `CHUNK` bytes. It takes from `blobs` only until the layer is full."""
    gathered, total = bytearray(), 0
    for blob in blobs:
        ref = blob.ref
        gathered += tar_header(f"{ref.pool}/blobs/sha256/{ref.hex}", ref.size)
        for chunk in blob.chunks():
            gathered += chunk
            if len(gathered) >= CHUNK:
                yield bytes(gathered)
                gathered.clear()
        gathered += tar_padding(ref.size)
        total += tarfile.BLOCKSIZE + ref.size
        if total >= LAYER_BYTES:
            break
    yield bytes(gathered) + TAR_END


def _gzipped(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Make each piece a gzip member of its own. If a sample of it does not shrink, it is stored uncompressed."""
    for piece in pieces:
        sample = piece[len(piece) // 2 :][:_SAMPLE_BYTES]
        shrinks = len(zlib.compress(sample, 1)) < 0.9 * len(sample)
        yield zlib.compress(piece, level=1 if shrinks else 0, wbits=31)


class UnpackedLayers:
    """The objects of an export, each checked against the hash in its name.

    They lie end to end in one temporary file. Their offsets are in a temporary database, so memory stays constant.
    """

    def __init__(self, config: Config, scratch: Path | None) -> None:
        limits.check(config.bytes, EXPORT_BYTES, "Bytes that an export expands to")
        limits.check(config.objects, EXPORT_OBJECTS, "Objects in an export")
        folder = scratch or tempfile.gettempdir()
        if config.bytes > shutil.disk_usage(folder).free:
            raise NoSpace("DISK_FULL", f"The export expands to {config.bytes:,} bytes, more than {folder} has free.")
        self._config = config
        self._objects = self._bytes = 0
        self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        self._index = sqlite3.connect("")
        self._index.execute("CREATE TABLE place (address TEXT PRIMARY KEY, start INT, size INT) WITHOUT ROWID")

    def add(self, layout: Layout, layer: Descriptor) -> None:
        for ref, chunks in objects_in(layout, layer):
            start = self._bytes
            self._bytes += ref.size
            self._objects += 1
            if self._bytes > self._config.bytes or self._objects > self._config.objects:
                raise invalid("its layers expand to more than its config declares")
            self._file.writelines(verified(ref, chunks, _wrong_hash))
            self._index.execute("INSERT OR IGNORE INTO place VALUES (?, ?, ?)", (ref.pool + ref.hex, start, ref.size))
        self._file.flush()

    def blob(self, ref: Ref) -> Blob:
        query = "SELECT start FROM place WHERE address = ? AND size = ?"
        for (start,) in self._index.execute(query, (ref.pool + ref.hex, ref.size)):
            return Blob(ref, FileSlice(self._file, start, ref.size))
        raise invalid(f"it lacks the object {ref.digest} ({ref.size:,} bytes)")

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        return map(self.blob, refs)

    def close(self) -> None:
        self._index.close()
        self._file.close()


def objects_in(layout: Layout, layer: Descriptor) -> Iterator[tuple[Ref, Iterator[bytes]]]:
    """Each object of a layer, with its unverified bytes. Those that are not read before the next object are skipped."""
    if layer.media_type not in (LAYER, PLAIN_LAYER):
        raise invalid(f"a layer is {layer.media_type[:200]!r}, and only tar and tar+gzip are read")
    packed = framing.as_stream(layout.blob(layer))
    stream = gzip.GzipFile(fileobj=packed) if layer.media_type == LAYER else packed

    def content(member: tarfile.TarInfo) -> Iterator[bytes]:
        with _unpacking(layer):
            for done in range(0, member.size, CHUNK):
                wanted = min(CHUNK, member.size - done)
                if len(chunk := stream.read(wanted)) < wanted:
                    raise invalid(f"a layer ends inside {member.name}")
                yield chunk

    # We read the headers ourselves. `tarfile.open` would keep them all in memory, even an extended header of any
    # size. A block of zeros ends the archive.
    with _unpacking(layer):
        while any(header := stream.read(tarfile.BLOCKSIZE)):
            member = tarfile.TarInfo.frombuf(header, "ascii", "replace")
            if not member.isreg() or member.size < 0 or not (name := _OBJECT_NAME.fullmatch(member.name)):
                raise invalid(f"a layer holds {member.name!r}, which is not an object")
            chunks = content(member)
            yield make_ref(name[1], f"sha256:{name[2]}", member.size), chunks
            for _unread in chunks:
                pass
            stream.read(len(tar_padding(member.size)))


@contextmanager
def _unpacking(layer: Descriptor) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise invalid(f"layer {layer.digest} cannot be unpacked ({error})") from None


def _wrong_hash(ref: Ref, _digest: str, _size: int) -> Error:
    return invalid(f"the bytes of {ref.pool}/blobs/sha256/{ref.hex} do not match that hash")
