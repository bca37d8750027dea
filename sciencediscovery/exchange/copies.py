"""Finding good copies of damaged objects in files, folders, backups and OCI exports.

A file is read only if it has the size of a wanted object. Each pool of a backup is an OCI layout, in which a file's
name is its hash, so there we go straight to the wanted files and list nothing.
"""

import os
import stat
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from cas.blobs import CHUNK, Content, FileContent, shown, verified, wrong_digest
from cas.errors import Error, file_errors
from cas.references import Ref, digest_of, sha256_file
from sciencediscovery.exchange.oci import layers
from sciencediscovery.exchange.oci.layout import FileSlice, Layout, Manifest, is_layout
from versioning.trees.scan import Scanner

_PROGRESS_EVERY = 500


class Copy(NamedTuple):
    """The right bytes of `refs`, which may be in both pools. Large `content` lasts only until the next copy."""

    refs: list[Ref]
    content: Content
    path: str


class CopyFinder:
    """Yields one copy of each `wanted` object. `skip(path, reason)` is told of whatever might have been one."""

    def __init__(
        self, wanted: Iterable[Ref], skip: Callable[[str, str], None], progress: Callable[[str], None]
    ) -> None:
        self._wanted: dict[str, list[Ref]] = {}  # By digest.
        self._sizes = Counter[int]()
        self._skip, self._progress = skip, progress
        self._files_seen = 0
        self.want(wanted)

    def want(self, refs: Iterable[Ref]) -> None:
        for ref in refs:
            self._wanted.setdefault(ref.digest, []).append(ref)
            self._sizes[ref.size] += 1

    def in_hashed_file(self, path: str, digest: str) -> Iterator[Copy]:
        if refs := self._wanted.get(digest):
            yield self._take(digest, FileContent(path, refs[0].size), path)

    def in_folder(self, root: str) -> Iterator[Copy]:
        """Links to files are followed. Links to folders are not, since they may form a loop."""
        pending = [root]
        while pending and self._wanted:
            folder = pending.pop()
            yield from self._in_layout_folder(folder)
            with self._skipping(folder), os.scandir(folder) as entries:
                for entry in entries:
                    if not self._wanted:
                        return
                    with self._skipping(entry.path):
                        if not entry.is_dir():
                            yield from self._in_entry(entry)
                        elif entry.is_symlink():
                            self._skip(entry.path, "It is a link to a folder. To search that too, name it.")
                        elif not _is_blob_folder(entry):
                            pending.append(entry.path)

    def in_archive(self, path: str) -> Iterator[Copy]:
        with self._skipping(path), open(path, "rb") as archive:
            yield from self._in_export(Layout(archive), path)

    def in_records_of(self, root: str) -> Iterator[Copy]:
        """Work out the record of each folder as a snapshot would. That hashes every file, so it is the last resort."""
        if not any(ref.is_record for refs in self._wanted.values() for ref in refs):
            return
        self._progress(f"Hashing {shown(root)}, to rebuild the records of its folders")
        scanner = Scanner(os.fsencode(os.path.realpath(root)), exclude=["**/blobs/sha256/"])
        try:
            with file_errors():
                folders = scanner.scan().folders
        except Error as error:
            self._skip(root, f"The records of its folders cannot be rebuilt. {error.message}")
            return
        for folder in folders:
            if folder.record.ref.digest in self._wanted:
                yield self._take(folder.record.ref.digest, folder.record.read(), os.fsdecode(folder.path))

    def _in_entry(self, entry: os.DirEntry[str]) -> Iterator[Copy]:
        self._files_seen += 1
        if self._files_seen % _PROGRESS_EVERY == 0:
            self._progress(f"Searching: {self._files_seen:,} files")
        if not entry.is_file():  # A socket, a pipe, a device or a broken link.
            return
        if self._sizes[size := entry.stat().st_size]:
            digest, content = _read(entry.path, size)
            if digest in self._wanted:
                yield self._take(digest, content, entry.path)
        if entry.name.lower().endswith(".tar") and is_layout(Path(entry.path)):
            yield from self.in_archive(entry.path)

    def _in_layout_folder(self, folder: str) -> Iterator[Copy]:
        if not os.path.lexists(f"{folder}/oci-layout"):
            return
        for digest, [ref, *_other_pool] in list(self._wanted.items()):
            path = os.path.join(folder, "blobs", "sha256", ref.hex)
            with self._skipping(path):
                if not os.path.lexists(path):
                    continue
                status = os.stat(path)
                if stat.S_ISREG(status.st_mode) and status.st_size == ref.size:
                    found, content = _read(path, ref.size)
                    if found == digest:
                        yield self._take(digest, content, path)
                        continue
                self._skip(path, "This copy is damaged too.")
        with self._skipping(folder):
            yield from self._in_export(Layout(Path(folder)), folder)

    def _in_export(self, layout: Layout, path: str) -> Iterator[Copy]:
        """An export has its objects in compressed layers, which must be read through. A backup lists no manifest."""
        for descriptor in layout.manifests() if self._wanted else ():
            manifest = layout.document(descriptor, Manifest)
            for layer in manifest.layers if manifest.config.media_type == layers.CONFIG else ():
                self._progress(f"Searching {shown(path)}")
                with self._skipping(path):
                    for member, chunks in layers.objects_in(layout, layer):
                        if member.digest in self._wanted:
                            yield from self._unpack(member, chunks, path)
                        if not self._wanted:
                            return

    def _unpack(self, ref: Ref, chunks: Iterable[bytes], path: str) -> Iterator[Copy]:
        content = verified(ref, chunks, wrong_digest)
        if ref.size <= CHUNK:
            yield self._take(ref.digest, b"".join(content), path)
            return
        with tempfile.TemporaryFile() as spool:  # A request may be retried, and a layer can be read only once.
            spool.writelines(content)
            spool.flush()
            yield self._take(ref.digest, FileSlice(spool, 0, ref.size), path)

    def _take(self, digest: str, content: Content, path: str) -> Copy:
        refs = self._wanted.pop(digest)
        self._sizes.subtract(ref.size for ref in refs)
        return Copy(refs, content, path)

    @contextmanager
    def _skipping(self, path: str) -> Iterator[None]:
        """One bad file does not end the search."""
        try:
            yield
        except OSError as error:
            self._skip(path, f"It cannot be read: {error.strerror}.")
        except Error as error:
            self._skip(path, f"It cannot be read as an export: {error.facts.get('cause', error.message.rstrip('.'))}.")


def _is_blob_folder(entry: os.DirEntry[str]) -> bool:
    """Whether this is the `blobs/sha256` of a layout, in which we have looked by address."""
    parent = Path(entry.path).parent
    return (parent.name, entry.name) == ("blobs", "sha256") and os.path.lexists(parent.parent / "oci-layout")


def _read(path: str, size: int) -> tuple[str, Content]:
    """A file's digest and content. A small file is read once, and a large one again when it is sent."""
    if size > CHUNK:
        return "sha256:" + sha256_file(path).hash, FileContent(path, size)
    with open(path, "rb") as file:
        content = file.read(size)
    return digest_of(content), content
