"""Writing a run and its closure as an OCI image layout."""

from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import chain

import msgspec

from cas.blobs import CHUNK, Blob, blob_of, shown
from cas.references import Ref
from sciencediscovery.exchange import secrets
from sciencediscovery.exchange.oci import layers, layout
from sciencediscovery.protocol.backend import Backend
from sciencediscovery.protocol.exchange import Contents, Exported, GetContents
from versioning import records
from versioning.conversations import dialects
from versioning.payloads.masking import Masker
from versioning.records import closures
from versioning.records.traversal import Trail
from versioning.trees.nodes import Directory, File, entries_of

_TELL_EVERY = 500
_NAMED = 100


def export_layout(
    backend: Backend, run: str, sink: layout.Sink, *, known: Masker | None, progress: Callable[[str], None]
) -> Exported:
    """Unless `known` is None, likely secrets are a refusal, and the caller must throw away what `sink` has got."""
    contents = backend.call(GetContents(run))
    listing = blob_of(msgspec.json.encode(contents), media_type="application/json")
    config = layers.Config(1, listing.ref, 1, listing.ref.size)
    with closing(Trail()) as trail:
        walk = _Walk(backend, trail, known)
        blobs = chain([listing], walk.closure(contents, config, progress))
        packed = [layout.add_blob(sink, layers.LAYER, layer) for layer in layers.pack(blobs)]
        findings = [secrets.Finding(walk.place_of(ref), what) for ref, what in walk.suspects]
    if known and (what := secrets.found_in((entry.error.encode() for entry in contents.runs), known)):
        findings.append(secrets.Finding("the error that the run ended with", what))
    if findings:
        raise secrets.refusal(findings, len(findings) + walk.unnamed)
    manifest = layout.Manifest(
        config=layout.add_blob(sink, layers.CONFIG, [msgspec.json.encode(config)]),
        layers=packed,
        annotations={"org.opencontainers.image.title": run},
    )
    digest = layout.add_index(sink, manifest)
    return Exported([entry.id for entry in contents.runs], digest, config.objects - 1, config.bytes - listing.ref.size)


class _Walk:
    def __init__(self, backend: Backend, trail: Trail, known: Masker | None) -> None:
        self._backend, self._trail, self._known = backend, trail, known
        self.suspects: list[tuple[Ref, list[str]]] = []
        self.unnamed = 0

    def closure(self, contents: Contents, totals: layers.Config, progress: Callable[[str], None]) -> Iterator[Blob]:
        """Nearest first, which lets a server send thousands of objects for each request."""
        for entry in contents.runs:
            self._trail.add_all(entry.roots())
        for blob in closures.follow(self._backend, self._trail):
            totals.objects += 1
            totals.bytes += blob.ref.size
            if totals.objects % _TELL_EVERY == 0 or blob.ref.size > CHUNK:
                progress(f"Exporting: {totals.objects:,} objects, {totals.bytes:,} bytes")
            if not self._known:
                yield blob
                continue
            scan = secrets.Scan(self._known)
            yield Blob(blob.ref, map(scan.feed, blob.chunks()))
            if scan.found and len(self.suspects) < _NAMED:
                self.suspects.append((blob.ref, list(scan.found)))
            elif scan.found:
                self.unnamed += 1

    def place_of(self, ref: Ref) -> str:
        """An object as its user knows it: by one path that it has, and a turn or artifact that leads to it."""
        names: list[bytes] = []
        child: Ref | None = ref
        owner = ""
        while child and not owner:
            parent = self._trail.parent(child)
            if child.is_record:
                owner = _owner(records.read(self._backend, child))
            if parent and (record := records.read(self._backend, parent)).kind == "WorkspaceTree":
                names.insert(0, _name_of(child, record))
            child = parent
        thing = f"file {shown(b'/'.join(names))}" if names else f"object {ref.digest}"
        return f"{thing} in {owner}" if owner else thing


def _owner(record: records.Record) -> str:
    value = dialects.mapping(record.value)
    if record.kind in ("AgentStateSnapshot", "TrajectoryStep"):
        return f"{value.get('trajectoryId')}@{value.get('turn')}"
    if record.kind == "ArtifactVersion":
        return f"artifact {value.get('logical_path')}"
    return ""


def _name_of(child: Ref, tree: records.Record) -> bytes:
    for name, entry in entries_of(tree).items():
        if (isinstance(entry, File) and entry.content == child) or (
            isinstance(entry, Directory) and entry.tree == child
        ):
            return name
    return b"?"
