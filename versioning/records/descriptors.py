"""The description of an artifact's version. The same struct is the version's record and its entry in a bundle."""

import mimetypes
import re
from datetime import UTC, datetime
from functools import cache
from typing import Annotated, Literal

import msgspec

from cas import limits
from cas.errors import Invalid
from cas.references import BYTES, MAX_SAFE_INTEGER, DataRef
from versioning import records

PATH_BYTES = 2_000
INPUTS = 10_000
CHIPS = 1_000
BUNDLE_VERSIONS = 10_000
SCHEMA = ("sciencediscovery.artifact", "1")

Id = Annotated[str, msgspec.Meta(pattern=r"^[0-9A-Za-z][0-9A-Za-z_-]{0,63}$(?!\n)")]
Digest = Annotated[str, msgspec.Meta(pattern=r"^sha256:[0-9a-f]{64}$(?!\n)")]
_NOT_BLANK = r"^(?=.*\S)[^\x00-\x1f\ud800-\udfff]*$(?!\n)"
Label = Annotated[str, msgspec.Meta(max_length=limits.NAME_CHARACTERS, pattern=_NOT_BLANK)]
Phrase = Annotated[str, msgspec.Meta(max_length=PATH_BYTES, pattern=_NOT_BLANK)]
Prose = Annotated[str, msgspec.Meta(max_length=10_000, pattern=r"^[^\x00\ud800-\udfff]*$")]
Moment = Annotated[str, msgspec.Meta(pattern=r"^[12]\d{3}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}\+00:00$(?!\n)")]
VersionNumber = Annotated[int, msgspec.Meta(ge=1, lt=2**30)]
Origin = Literal["declared", "uploaded", "downloaded"]
Kind = Literal["dataset", "figure", "html", "json", "latex", "markdown", "notebook", "report", "structure", "other"]

_SUFFIXES: dict[Kind, tuple[str, ...]] = {
    "structure": (".cif", ".mmcif", ".mol2", ".pdb", ".sdf", ".xyz", ".structure.json"),
    "dataset": (".csv", ".tsv", ".parquet", ".feather", ".xlsx"),
    "figure": (".png", ".jpg", ".jpeg", ".svg", ".webp"),
    "html": (".html", ".htm"),
    "json": (".json",),
    "latex": (".tex",),
    "markdown": (".md", ".markdown"),
    "notebook": (".ipynb",),
    "report": (".pdf", ".docx"),
}
_MEDIA_TYPES = {
    ".cif": "chemical/x-cif",
    ".docx": "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
    ".feather": "application/vnd.apache.arrow.file",
    ".ipynb": "application/x-ipynb+json",
    ".markdown": "text/markdown",
    ".md": "text/markdown",
    ".mmcif": "chemical/x-mmcif",
    ".mol2": "chemical/x-mol2",
    ".parquet": "application/vnd.apache.parquet",
    ".pdb": "chemical/x-pdb",
    ".sdf": "chemical/x-mdl-sdfile",
    ".webp": "image/webp",
    ".xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    ".xyz": "chemical/x-xyz",
}


class Strict(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A value that is hashed, so a field that we do not know cannot be dropped in silence."""


class Chip(Strict, kw_only=True):
    """What a label in an artifact's text stands for."""

    label: Label
    id: Phrase
    kind: Literal["artifact", "evidence", "session", "skill"] = "artifact"
    version: VersionNumber | None = None
    path: Phrase | None = None


class Producer(Strict, kw_only=True):
    """A run and its turn. Runs of two stores may share an id, so the digest of its start says which one."""

    run: Label
    start: Digest
    turn: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] | None = None

    @property
    def target(self) -> str:
        return self.run if self.turn is None else f"{self.run}@{self.turn}"


class Descriptor(Strict, kw_only=True):
    artifact_ref: Label
    logical_path: str
    artifact_kind: Kind
    media_type: Label
    size_bytes: Annotated[int, msgspec.Meta(ge=0, le=MAX_SAFE_INTEGER)]
    raw_byte_digest: Digest
    schema_id: Label
    schema_version: Label
    source_record_digest: Digest | None = None
    produced_by_workflow_node: Phrase | None = None
    provenance_event_id: Id | None = None
    provenance_event_digest: Digest | None = None
    required_for: Phrase | None = None

    @property
    def content(self) -> DataRef:
        return DataRef(self.raw_byte_digest, self.size_bytes, BYTES)


class Provenance(Strict, kw_only=True):
    """Runs, executions and inputs are named and not referenced, so a version keeps only its own bytes alive."""

    artifact_id: Id
    version_id: Id
    version: VersionNumber
    origin: Origin
    created_at: Moment
    source_path: Phrase
    description: Prose = ""
    session: Label | None = None
    producer: Producer | None = None
    inputs: Annotated[list[Id], msgspec.Meta(max_length=INPUTS)] = []
    references: Annotated[list[Chip], msgspec.Meta(max_length=CHIPS)] = []
    base_version_id: Id | None = None
    publication_id: Label | None = None

    def __post_init__(self) -> None:
        datetime.fromisoformat(self.created_at)


class ArtifactVersion(Descriptor, kw_only=True):
    provenance: Provenance

    def descriptor(self) -> Descriptor:
        return Descriptor(**{name: getattr(self, name) for name in Descriptor.__struct_fields__})

    def record(self) -> records.Record:
        return records.encode("ArtifactVersion", msgspec.to_builtins(self), [self.content])


def logical_path(text: str) -> str:
    """`text` trimmed, if it is then a relative path that means the same on every machine. It is never decoded."""
    path = text.strip()
    if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", path):
        fault = "holds a control character, or bytes that are not UTF-8"
    elif "\\" in path:
        fault = "holds a backslash. Separate its parts with '/'"
    elif re.match(r"/|[A-Za-z][A-Za-z0-9+.-]*:", path):
        fault = "starts with '/', a drive or a URI scheme. Give a relative path"
    elif not {"", ".", ".."}.isdisjoint(path.split("/")):
        fault = "has an empty, '.' or '..' part"
    else:
        limits.check(len(path.encode()), PATH_BYTES, "Bytes in a logical path")
        return path
    raise Invalid("INVALID_PATH", f"The path {text[:200]!r} {fault}.")


def kind_of(path: str) -> Kind:
    for kind, suffixes in _SUFFIXES.items():
        if path.lower().endswith(suffixes):
            return kind
    return "other"


def media_type_of(path: str) -> str:
    return _media_types().get(path[path.rfind(".") :].lower(), BYTES)


@cache
def _media_types() -> dict[str, str]:
    """A new `MimeTypes` holds Python's own table without the machine's, so every server gives the same answer."""
    return mimetypes.MimeTypes().types_map[True] | _MEDIA_TYPES


def moment(when: datetime | None = None) -> str:
    """A time, by default now, in the one spelling that records use."""
    return (when or datetime.now(UTC)).astimezone(UTC).isoformat(timespec="microseconds")
