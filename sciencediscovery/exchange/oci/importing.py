"""Reading an OCI image layout into a project. Nothing is sent until the whole of it has been verified."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from cas import limits
from cas.blobs import Blob
from cas.errors import Error, Invalid
from cas.references import Ref
from sciencediscovery.exchange.oci import consistency, layers
from sciencediscovery.exchange.oci.layout import Layout, invalid, parse
from sciencediscovery.protocol.backend import Backend
from sciencediscovery.protocol.exchange import CommitImport, Contents, ImportedRuns
from sciencediscovery.protocol.objects import FindMissing, Upload
from versioning import records
from versioning.records.traversal import Trail, dependencies_first

_OBJECTS_PER_REQUEST = 5_000
_BATCH_RECORD_BYTES = 8 * limits.MIB
_TRIES = 5
# Until the commit only leases protect the uploaded objects, and `gc --ignore-leases` may collect them. If one of these
# errors says so, we send them again.
_COLLECTED_CODES = ("MISSING_DEPENDENCY", "OBJECT_NOT_FOUND", "OBJECT_MISSING")


def import_layout(
    backend: Backend,
    layout: Layout,
    *,
    tag: str | None = None,
    scratch: Path | None = None,
    progress: Callable[[str], None],
) -> ImportedRuns:
    manifest = layout.manifest(tag)
    if manifest.config.media_type != layers.CONFIG:
        raise invalid(f"its config is {manifest.config.media_type[:200]!r}")
    config = layout.document(manifest.config, layers.Config)
    if config.schema_version != 1:
        raise Invalid(
            "UNKNOWN_SCHEMA_VERSION", f"The export has version {config.schema_version}; this release reads 1."
        )
    limits.check(config.contents.size, limits.JSON_BODY_BYTES, "Bytes in an export's list of contents")

    with closing(layers.UnpackedLayers(config, scratch)) as unpacked, closing(Trail()) as order:
        for number, layer in enumerate(manifest.layers, 1):
            progress(f"Checking layer {number} of {len(manifest.layers)}")
            unpacked.add(layout, layer)
        contents = parse(unpacked.blob(config.contents).read(), Contents, "its list of contents")
        backend.call(CommitImport(contents, dry_run=True))  # Raises if the project has a conflicting run.
        progress("Checking the closure")
        _put_in_order(unpacked, contents, order)
        consistency.check(unpacked, contents, known={})
        tries = 0
        while True:
            try:
                _send(backend, unpacked, order, progress)
                progress("Indexing turns")
                return backend.call(CommitImport(contents))
            except Error as error:
                tries += 1
                if error.code not in _COLLECTED_CODES or tries == _TRIES:
                    raise


def _put_in_order(unpacked: layers.UnpackedLayers, contents: Contents, order: Trail) -> None:
    """Add the closure of the runs to `order`, dependencies first. Any other object in the layers is left out.

    Raises if an object of the closure is missing, or is an invalid record.
    """

    def visit(ref: Ref) -> Sequence[Ref]:
        blob = unpacked.blob(ref)
        return records.decode(blob).dependencies if ref.is_record else ()

    with closing(Trail()) as seen:
        roots = (root for entry in contents.runs for root in entry.roots())
        order.add_all(ref for ref, _dependencies in dependencies_first(roots, visit, seen.add))


def _send(backend: Backend, unpacked: layers.UnpackedLayers, order: Trail, progress: Callable[[str], None]) -> None:
    for number, refs in enumerate(order.batches(_OBJECTS_PER_REQUEST)):
        progress(f"Storing: {number * _OBJECTS_PER_REQUEST:,} objects")
        missing = backend.call(FindMissing(refs)).missing
        for batch in _batches(unpacked.fetch(missing)):
            backend.call(Upload(pin=False), batch)


def _batches(blobs: Iterator[Blob]) -> Iterator[list[Blob]]:
    """Split an upload by the size of its records, because the store keeps all records of a batch in memory."""
    batch: list[Blob] = []
    record_bytes = 0
    for blob in blobs:
        batch.append(blob)
        if blob.ref.is_record:
            record_bytes += blob.ref.size
        if record_bytes > _BATCH_RECORD_BYTES:
            yield batch
            batch, record_bytes = [], 0
    if batch:
        yield batch
