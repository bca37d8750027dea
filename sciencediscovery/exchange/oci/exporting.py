"""Writing a run and its closure as an OCI image layout."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain

import msgspec

from cas.blobs import CHUNK, Blob, blob_of, shown
from cas.references import Ref
from sciencediscovery.exchange.oci import layers, layout
from sciencediscovery.exchange.secrets import Scanner
from sciencediscovery.protocol.backend import Backend
from sciencediscovery.protocol.exchange import Contents, Exported, GetContents
from versioning import records
from versioning.conversations import dialects
from versioning.records import closures
from versioning.records.traversal import Trail
from versioning.trees.nodes import Directory, File, entries_of

_PROGRESS_EVERY = 500


def export_layout(
    backend: Backend, run: str, sink: layout.Sink, *, scanner: Scanner | None, progress: Callable[[str], None]
) -> Exported:
    """Write a run and its subagents to `sink`.

    With a `scanner`, the objects are scanned as they are written. If they hold likely secrets, this raises at the end,
    and the caller must discard what was written.
    """
    contents = backend.call(GetContents(run))
    listing = blob_of(msgspec.json.encode(contents), media_type="application/json")
    config = layers.Config(schema_version=1, contents=listing.ref, objects=1, bytes=listing.ref.size)
    with closing(Trail()) as trail:
        walk = _ClosureWalk(backend, trail, scanner)
        blobs = chain([listing], walk.closure(contents, config, progress))
        packed = [layout.add_blob(sink, layers.LAYER, layer) for layer in layers.pack(blobs)]
        if scanner:
            scanner.scan([entry.error for entry in contents.runs], _salt(contents), "the error that the run ended with")
            scanner.finish()
    manifest = layout.Manifest(
        config=layout.add_blob(sink, layers.CONFIG, [msgspec.json.encode(config)]),
        layers=packed,
        annotations={"org.opencontainers.image.title": run},
    )
    digest = layout.add_index(sink, manifest)
    return Exported([entry.id for entry in contents.runs], digest, config.objects - 1, config.bytes - listing.ref.size)


def _salt(contents: Contents) -> str:
    return contents.runs[0].start.digest


class _ClosureWalk:
    """Fetches the objects of an export, and passes them through the scanner."""

    def __init__(self, backend: Backend, trail: Trail, scanner: Scanner | None) -> None:
        self._backend, self._trail, self._scanner = backend, trail, scanner

    def closure(self, contents: Contents, totals: layers.Config, progress: Callable[[str], None]) -> Iterator[Blob]:
        """Yield each object, and count it in `totals`. Going breadth first lets one request fetch thousands."""
        for entry in contents.runs:
            self._trail.add_all(entry.roots())
        for blob in closures.follow(self._backend, self._trail):
            totals.objects += 1
            totals.bytes += blob.ref.size
            if totals.objects % _PROGRESS_EVERY == 0 or blob.ref.size > CHUNK:
                progress(f"Exporting: {totals.objects:,} objects, {totals.bytes:,} bytes")
            if self._scanner:
                place = partial(self.place_of, blob.ref)
                chunks = self._scanner.passing(blob.chunks(), _salt(contents), place, is_file=blob.ref.pool == "data")
                yield Blob(blob.ref, chunks)
            else:
                yield blob

    def place_of(self, ref: Ref) -> str:
        """Describe an object for the user: by a path if it is a file, and by a turn or artifact that has it."""
        names: list[bytes] = []
        child: Ref | None = ref
        owner = ""
        while child and not owner:
            parent = self._trail.parent(child)
            if child.is_record:
                owner = _turn_or_artifact(records.read(self._backend, child))
            if parent:
                record = records.read(self._backend, parent)
                if record.kind == "WorkspaceTree":
                    names.insert(0, _name_in_tree(child, record))
            child = parent
        thing = f"file {shown(b'/'.join(names))}" if names else f"object {ref.digest}"
        return f"{thing} in {owner}" if owner else thing


def _turn_or_artifact(record: records.Record) -> str:
    value = dialects.mapping(record.value)
    if record.kind in ("AgentStateSnapshot", "TrajectoryStep"):
        return f"{value.get('trajectoryId')}@{value.get('turn')}"
    if record.kind == "ArtifactVersion":
        return f"artifact {value.get('logical_path')}"
    return ""


def _name_in_tree(child: Ref, tree: records.Record) -> bytes:
    for name, entry in entries_of(tree).items():
        if isinstance(entry, File) and entry.content == child:
            return name
        if isinstance(entry, Directory) and entry.tree == child:
            return name
    return b"?"
