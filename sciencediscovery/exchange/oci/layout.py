"""The files of an OCI image layout, in a folder or a tar archive. An archive is read in place, never extracted."""

import hashlib
import os
import re
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Annotated, Protocol, TypeVar

import msgspec

from cas import limits
from cas.blobs import CHUNK
from cas.errors import Invalid
from cas.local.layout import MARKERS
from cas.memory import Budget, scaled
from cas.references import check_digest
from versioning.records import footprint

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
TAG = "org.opencontainers.image.ref.name"

_DOCUMENT_BYTES = 4 * limits.MIB  # What registries allow a manifest.
_MEMBERS = 100_000
_UNSAFE_NAME = re.compile(r"^/|^[^/]*:|\\|(^|/)\.\.(/|$)")

Document = TypeVar("Document")


class Descriptor(msgspec.Struct, rename="camel", omit_defaults=True):
    media_type: str
    digest: str
    size: Annotated[int, msgspec.Meta(ge=0)]
    annotations: dict[str, str] = {}


class Manifest(msgspec.Struct, rename="camel", kw_only=True):
    schema_version: int = 2
    media_type: str = MANIFEST
    config: Descriptor
    layers: list[Descriptor]
    annotations: dict[str, str] = {}


class Index(msgspec.Struct, rename="camel", kw_only=True):
    schema_version: int = 2
    media_type: str = INDEX
    manifests: list[Descriptor]


def invalid(fault: str) -> Invalid:
    return Invalid(
        "INVALID_EXPORT", f"This is not a whole export of a run: {fault}. Nothing was imported.", cause=fault
    )


def tar_header(name: str, size: int) -> bytes:
    """In the GNU format, a header is one block for a file of any size.

    It has no time or owner, so equal runs give equal archives.
    """
    member = tarfile.TarInfo(name)
    member.size = size
    return member.tobuf(tarfile.GNU_FORMAT)


def tar_padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


TAR_END = bytes(2 * tarfile.BLOCKSIZE)


class Sink(Protocol):
    """Where a layout is written."""

    def write(self, chunks: Iterable[bytes], name: str | None = None) -> tuple[str, int]:
        """Add a file, and return its digest and size. Without a `name`, it goes in `blobs/` under its digest."""


class FolderSink:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        (folder / "blobs" / "sha256").mkdir(parents=True)

    def write(self, chunks: Iterable[bytes], name: str | None = None) -> tuple[str, int]:
        partial = self._folder / "partial"
        with open(partial, "wb") as file:
            digest, size = _write_and_hash(chunks, file)
        partial.rename(self._folder / (name or _blob_name(digest)))
        return digest, size


class TarSink:
    """Leaves room for each header, and fills it in when the file's digest and size are known."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._end = 0

    def write(self, chunks: Iterable[bytes], name: str | None = None) -> tuple[str, int]:
        start = self._end
        self._file.seek(start + tarfile.BLOCKSIZE)
        digest, size = _write_and_hash(chunks, self._file)
        self._file.write(tar_padding(size) + TAR_END)
        self._end = self._file.tell() - len(TAR_END)
        self._file.seek(start)
        self._file.write(tar_header(name or _blob_name(digest), size))
        return digest, size


def add_blob(sink: Sink, media_type: str, chunks: Iterable[bytes]) -> Descriptor:
    return Descriptor(media_type, *sink.write(chunks))


def add_index(sink: Sink, manifest: Manifest) -> str:
    """Complete the layout. Returns the manifest's digest."""
    descriptor = add_blob(sink, MANIFEST, [msgspec.json.encode(manifest)])
    descriptor.annotations = {TAG: "latest"}
    sink.write([MARKERS["oci-layout"]], "oci-layout")
    sink.write([msgspec.json.encode(Index(manifests=[descriptor]))], "index.json")
    return descriptor.digest


def is_layout(path: Path) -> bool:
    """Whether `path` is meant as an OCI layout. An incomplete one counts, so the importer can say what it lacks."""
    if path.is_dir():
        return (path / "oci-layout").exists() or (path / "blobs" / "sha256").is_dir()
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        header = file.read(tarfile.BLOCKSIZE)
    is_tar = header[257:262] == b"ustar" and b"\0" in header[:257]
    return is_tar or path.name.lower().endswith((".tar", ".tar.gz", ".tgz"))


class Layout:
    """A layout to read: a folder, or an archive in a file that can seek."""

    def __init__(self, source: Path | IO[bytes]) -> None:
        self._source = source.resolve() if isinstance(source, Path) else source
        self._members = {} if isinstance(source, Path) else dict(_members(source))

    def manifests(self) -> list[Descriptor]:
        return parse(self._read_small_file("index.json"), Index, "index.json").manifests

    def manifest(self, tag: str | None) -> Manifest:
        """The manifest with that tag. Without a tag, the layout must have only one."""
        listed = self.manifests()
        chosen = {found.digest: found for found in listed if tag in (None, found.annotations.get(TAG))}
        if not listed:
            raise invalid("index.json lists no manifest")
        if len(chosen) != 1:
            tags = ", ".join(found.annotations.get(TAG, "(none)")[:100] for found in listed[:20])
            raise Invalid("TAG_REQUIRED", f"Choose one of this layout's tags: {tags}.")
        return self.document(chosen.popitem()[1], Manifest)

    def document(self, descriptor: Descriptor, kind: type[Document]) -> Document:
        limits.check(descriptor.size, _DOCUMENT_BYTES, "Bytes in a manifest or config")
        return parse(b"".join(self.blob(descriptor)), kind, f"blob {descriptor.digest}")

    def blob(self, descriptor: Descriptor) -> Iterator[bytes]:
        """Check a blob's digest, and then read it again. So damage is reported as damage, and is never decompressed."""
        name = _blob_name(check_digest(descriptor.digest))
        hasher, size = hashlib.sha256(), 0
        for chunk in self._chunks(name):
            hasher.update(chunk)
            size += len(chunk)
            if size > descriptor.size:
                break
        if (f"sha256:{hasher.hexdigest()}", size) != (descriptor.digest, descriptor.size):
            raise invalid(f"the bytes of {name} do not match its digest and size")
        return self._chunks(name)

    def _read_small_file(self, name: str) -> bytes:
        content = b""
        for chunk in self._chunks(name):
            content += chunk
            limits.check(len(content), _DOCUMENT_BYTES, f"Bytes in {name}")
        return content

    def _chunks(self, name: str) -> Iterator[bytes]:
        if isinstance(self._source, Path):
            path = (self._source / name).resolve()
            if not path.is_relative_to(self._source) or not path.is_file():
                raise invalid(f"{name} is missing, or is not a file inside the folder")
            with open(path, "rb") as file:
                yield from FileSlice(file, 0, os.fstat(file.fileno()).st_size)
        elif name in self._members:
            yield from FileSlice(self._source, *self._members[name])
        else:
            raise invalid(f"{name} is missing")


class FileSlice:
    """Part of an open file. Each iteration reads it from the start, so a request can be retried."""

    __slots__ = ("_file", "_size", "_start")

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file, self._start, self._size = file, start, size

    def __iter__(self) -> Iterator[bytes]:
        for done in range(0, self._size, CHUNK):
            yield os.pread(self._file.fileno(), min(CHUNK, self._size - done), self._start + done)


def parse(content: bytes, kind: type[Document], name: str) -> Document:
    Budget(f"The JSON of {name}", scaled(limits.RECORD_MEMORY)).spend(footprint.of_json(content))
    try:
        return msgspec.json.decode(content.decode("utf-8-sig"), type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise invalid(f"{name} is malformed ({error})") from None


def _members(file: IO[bytes]) -> Iterator[tuple[str, tuple[int, int]]]:
    """The name of each regular file in an archive, with its offset and size."""
    file.seek(0)
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for count, member in enumerate(archive, 1):
                limits.check(count, _MEMBERS, "Files in an archive")
                if _UNSAFE_NAME.search(member.name) or not (member.isreg() or member.isdir()):
                    raise invalid(f"{member.name[:200]!r} is a link, a special file or an unsafe name")
                if member.isreg():
                    yield member.name.removeprefix("./"), (member.offset_data, member.size)
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise invalid(f"it cannot be read as an uncompressed tar archive ({error})") from None


def _blob_name(digest: str) -> str:
    return "blobs/" + digest.replace(":", "/")


def _write_and_hash(chunks: Iterable[bytes], file: IO[bytes]) -> tuple[str, int]:
    hasher, size = hashlib.sha256(), 0
    for chunk in chunks:
        hasher.update(chunk)
        size += file.write(chunk)
    return f"sha256:{hasher.hexdigest()}", size
