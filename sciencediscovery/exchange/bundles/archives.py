"""A bundle as a ZIP file: `manifest.json`, and each version's bytes at `files/vNUMBER/NAME`."""

import json
import os
import stat
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec

from cas import limits
from cas.blobs import CHUNK, Blob, ObjectSource, shown, verified
from cas.errors import Error, Invalid, file_errors
from cas.references import Ref
from sciencediscovery.exchange.bundles import manifests
from sciencediscovery.exchange.bundles.manifests import Finding, Report
from sciencediscovery.exchange.destinations import building
from sciencediscovery.exchange.secrets import Scanner
from versioning.records import jsontext
from versioning.records.descriptors import ArtifactVersion

MANIFEST = "manifest.json"
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError)


def write(
    source: ObjectSource, manifest: dict[str, Any], destination: str | os.PathLike[str], scanner: Scanner | None
) -> None:
    """Write a bundle, whole or not at all. The same manifest gives the same bytes. No other file is replaced."""
    report, entries = manifests.check(manifest)
    report.require_valid()
    with file_errors(), building(Path(destination)) as partial, zipfile.ZipFile(partial, "w") as archive:
        text = json.dumps(manifest, indent=2, sort_keys=True, ensure_ascii=False) + "\n"
        archive.writestr(_member(MANIFEST, 0), text)
        for blob, entry in zip(source.fetch([entry.content for entry in entries]), entries, strict=True):
            with archive.open(_member(manifests.location(entry), entry.size_bytes), "w") as member:
                member.writelines(_scanned(blob, entry, scanner) if scanner else blob.chunks())
        if scanner:
            scanner.finish()


def _scanned(blob: Blob, entry: ArtifactVersion, scanner: Scanner) -> Iterator[bytes]:
    where, salt = f"{entry.logical_path} v{entry.provenance.version}", entry.provenance.artifact_id
    scanner.scan(msgspec.to_builtins(entry), salt, f"the description of {where}")
    return scanner.passing(blob.chunks(), salt, lambda: f"artifact {where}", is_file=True)


def _member(name: str, size: int) -> zipfile.ZipInfo:
    # By default it is dated 1980 and not compressed, so the bytes depend on neither the clock nor the version of zlib.
    member = zipfile.ZipInfo(name)
    member.external_attr = (stat.S_IFREG | 0o644) << 16
    member.file_size = size
    return member


@dataclass
class _MemberContent:
    """The bytes of a file in the archive. Each iteration reads them from the start, so a request can be retried."""

    archive: zipfile.ZipFile
    name: str

    def __iter__(self) -> Iterator[bytes]:
        with self.archive.open(self.name) as member:
            while chunk := member.read(CHUNK):
                yield chunk


class Bundle:
    """An open bundle. Opening checks the whole file, and puts every finding in `report`. Nothing is extracted."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.report = Report()
        self.manifest: Any = None
        self.blobs: list[Blob] = []
        self._archive: zipfile.ZipFile | None = None
        if not os.path.isfile(path):
            raise Invalid("FILE_ERROR", f"{shown(path)} is not a file. A bundle is the ZIP file that export wrote.")
        try:
            self._archive = archive = zipfile.ZipFile(path)
            limits.check(archive.getinfo(MANIFEST).file_size, limits.JSON_BODY_BYTES, "Bytes in a manifest")
            self.manifest = jsontext.parse(b"".join(_MemberContent(archive, MANIFEST)), MANIFEST)
        except KeyError:
            self.report.add("invalid-manifest", f"{shown(path)} holds no {MANIFEST}.")
        except Error as error:
            self.report.add("invalid-manifest", error.message)
        except _UNREADABLE as error:
            self.report.add("invalid-manifest", f"{shown(path)} cannot be read as a ZIP file: {error}.")
        else:
            self._check(archive)

    def _check(self, archive: zipfile.ZipFile) -> None:
        self.report, entries = manifests.check(self.manifest)
        names = Counter(member.filename for member in archive.infolist() if not member.is_dir())
        listed = {MANIFEST, *map(manifests.location, entries)}
        for name, count in names.items():
            if count > 1:
                self.report.add("duplicate-artifact-path", f"The archive holds {name} {count} times.", name)
            if name.startswith("/") or "\\" in name or ".." in name.split("/"):
                self.report.add("invalid-artifact-path", f"The archive holds the unsafe name {name!r}.", name)
            elif name not in listed:
                self.report.warnings.append(Finding("unlisted-file", f"{name} is not in the manifest.", name))
        for entry in entries:
            self._check_bytes(archive, entry, is_present=manifests.location(entry) in names)
        self.report.verified_artifacts = len(self.blobs)

    def _check_bytes(self, archive: zipfile.ZipFile, entry: ArtifactVersion, *, is_present: bool) -> None:
        name, path = manifests.location(entry), entry.logical_path
        if not is_present:
            self.report.add("missing-artifact", f"The archive holds no {name}.", path)
        elif (size := archive.getinfo(name).file_size) != entry.size_bytes:
            self.report.add("artifact-size-mismatch", f"{name} has {size:,} bytes, not {entry.size_bytes:,}.", path)
        else:
            content = _MemberContent(archive, name)
            try:
                Blob(entry.content, verified(entry.content, content, _digest_mismatch)).drain()
            except (Error, *_UNREADABLE) as error:
                cause = error.args[-1] if error.args else "cut"
                self.report.add("checksum-mismatch", f"{name} is damaged: {cause}.", path)
            else:
                self.blobs.append(Blob(entry.content, content))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        if self._archive:
            self._archive.close()


def _digest_mismatch(ref: Ref, digest: str, size: int) -> Error:
    return Invalid("DIGEST_MISMATCH", f"it hashes to {digest}, not {ref.digest}")


def verify(path: str | os.PathLike[str]) -> Report:
    """Check a bundle, with no store and no network."""
    with Bundle(path) as bundle:
        return bundle.report
