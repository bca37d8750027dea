"""Records: canonical JSON with a kind, a schema version and the objects that they depend on."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar, cast

import msgspec

from cas import limits, memory, record_headers
from cas.blobs import Blob, ObjectSource
from cas.errors import Invalid
from cas.memory import Budget
from cas.references import RECORD, Ref, RefLike, StateRef, as_state_ref, digest_of
from versioning.records import canonical, footprint
from versioning.records.jsontext import too_deep

SCHEMA_VERSION = 1
# No record of this many bytes takes more than `limits.SMALL_MEMORY`.
ALWAYS_SMALL = 128 * 1024

Kind = TypeVar("Kind", bound=msgspec.Struct)


class Record(Blob, kw_only=True):
    """A blob that is known to be a valid record."""

    ref: StateRef
    kind: str
    value: Any

    def as_kind(self, kind: type[Kind]) -> Kind:
        """The value as the struct that is named after its kind."""
        if self.kind != kind.__name__:
            raise Invalid("WRONG_RECORD_KIND", f"{self.ref.digest} is a {self.kind[:80]!r}, not a {kind.__name__}.")
        try:
            return msgspec.convert(self.value, kind)
        except msgspec.ValidationError as error:
            raise _invalid(self.ref, f"is a malformed {self.kind}: {error}") from None


def encode(kind: str, value: Any, dependencies: Iterable[RefLike] = ()) -> Record:
    """A record that depends on `dependencies` and on every reference inside `value`."""
    explicit = [ref if isinstance(ref, Ref) else dict(ref) for ref in dependencies]
    found = canonical.Survey(value)
    if found.is_simple and not explicit and not any(isinstance(ref, dict) for ref in found.refs):
        return encode_simple(kind, value, cast("list[Ref]", found.refs))
    is_simple = canonical.Survey(explicit).is_simple and found.is_simple
    # Dependencies are listed once each, in the order of their canonical text.
    by_text = {canonical.encode(ref, is_simple=is_simple): ref for ref in [*found.refs, *explicit]}
    listed = [by_text[text] for text in sorted(by_text)]
    return _build(kind, value, listed, list(map(canonical.found_ref, listed)), is_simple=is_simple)


def encode_simple(kind: str, value: Any, refs: Iterable[Ref]) -> Record:
    """A faster `encode`, for a value known to be simple (see `canonical.Survey`) and to hold exactly `refs`."""
    listed = sorted(set(refs), key=canonical.encode_sorted)
    return _build(kind, value, listed, listed, is_simple=True)


def _build(kind: str, value: Any, listed: Sequence[Any], refs: list[Ref], *, is_simple: bool) -> Record:
    envelope = {"dependencies": listed, "kind": kind, "schemaVersion": SCHEMA_VERSION, "value": value}
    content = canonical.encode(envelope, is_simple=is_simple)
    limits.check(len(content), limits.RECORD_BYTES, "Bytes in a record")
    make_room(content)  # Or we would store a record that cannot be read.
    return Record(
        ref=StateRef(digest_of(content), len(content), RECORD),
        content=content,
        dependencies=refs,
        kind=kind,
        value=value,
    )


def encode_kind(value: msgspec.Struct) -> Record:
    return encode(type(value).__name__, value)


def decode(blob: Blob) -> Record:
    """Check that bytes are a record. Whoever fetched them has checked their digest."""
    if isinstance(blob, Record):
        return blob
    ref = as_state_ref(blob.ref)
    if not ref.is_record:
        raise _invalid(ref, f"is {ref.media_type!r}, not a record")
    limits.check(ref.size, limits.RECORD_BYTES, "Bytes in a record")
    memory.expect(ref.size)
    content = blob.read()
    make_room(content)
    envelope = _envelope(ref, content)
    kind, listed, value = envelope.get("kind"), envelope.get("dependencies"), envelope.get("value")
    if not isinstance(kind, str) or not isinstance(listed, list):
        raise _invalid(ref, "needs a string 'kind' and a list of 'dependencies'")

    survey = canonical.Survey(value)
    try:
        dependencies: list[Ref] = msgspec.convert(listed, list[Ref])
        embedded: list[Ref] = msgspec.convert(survey.refs, list[Ref])
    except (msgspec.ValidationError, Invalid) as error:
        raise _invalid(ref, f"holds an invalid reference: {error}") from None
    has_extras = len(envelope) != 4 or "value" not in envelope or any(len(item) != 4 for item in listed)
    if has_extras:  # The survey did not cover the extra fields.
        expected = canonical.canonicalize(envelope)
    else:
        expected = canonical.encode(envelope, is_simple=survey.is_simple)
    if content != expected:
        raise _invalid(ref, "is not in RFC 8785 canonical form")
    if undeclared := set(embedded).difference(dependencies):
        raise _invalid(ref, f"uses {undeclared.pop().digest} without declaring it as a dependency")
    return Record(ref=ref, content=content, dependencies=dependencies, kind=kind, value=value)


class _Stored(record_headers.RecordHeader):
    value: Any = None


_parse_stored = msgspec.json.Decoder(_Stored).decode


def decode_stored(blob: Blob) -> Record:
    """Quicker than `decode`, because it skips the checks that the record passed when it was admitted."""
    if isinstance(blob, Record):
        return blob
    content = blob.read()
    make_room(content)
    try:
        found = _parse_stored(content)
    except (msgspec.DecodeError, RecursionError):  # Adoption admits even invalid records. `decode` says what is wrong.
        return decode(Blob(blob.ref, content))
    return Record(
        ref=as_state_ref(blob.ref), content=content, dependencies=found.dependencies, kind=found.kind, value=found.value
    )


def checked(blob: Blob) -> Blob:
    """Check a stored record, for a caller that needs only its bytes and its dependencies.

    A record that is too large to decode may have been stored under other limits. It must still be verified and
    exported, so only its header is read.
    """
    if blob.ref.size <= ALWAYS_SMALL:
        return decode(blob)
    limits.check(blob.ref.size, limits.RECORD_BYTES, "Bytes in a record")
    with memory.task():
        memory.expect(blob.ref.size)
        content = blob.read()
        if footprint.of_json(content) <= memory.scaled(limits.RECORD_MEMORY):
            return Blob(blob.ref, content, decode(Blob(blob.ref, content)).dependencies)
        try:
            return Blob(blob.ref, content, record_headers.parse(content).dependencies)
        except (msgspec.DecodeError, RecursionError) as error:
            raise _invalid(blob.ref, f"has no valid header: {error}") from None


def make_room(content: bytes) -> None:
    """Call this before parsing a record. Raises if its value would take too much memory."""
    if len(content) > ALWAYS_SMALL and footprint.of_nested_json(content) > limits.SMALL_MEMORY:
        Budget("A record", memory.scaled(limits.RECORD_MEMORY)).spend(footprint.of_json(content))


def _envelope(ref: Ref, content: bytes) -> dict[str, Any]:
    try:
        envelope = msgspec.json.decode(content)
    except RecursionError:
        raise too_deep("A record") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _invalid(ref, f"is not strict JSON: {error}") from None
    if not isinstance(envelope, dict) or "schemaVersion" not in envelope:
        raise _invalid(ref, "has no schemaVersion")
    version = envelope["schemaVersion"]
    if version != SCHEMA_VERSION or version is True:  # In Python, True == 1.
        message = f"Record {ref.digest} has schema version {version!r:.40}; this release reads {SCHEMA_VERSION}."
        raise Invalid("UNKNOWN_SCHEMA_VERSION", message, ref=ref.to_json())
    return envelope


def read_many(source: ObjectSource, refs: Sequence[Ref]) -> Iterator[Record]:
    """The records share one budget, since a short list can name a large record many times."""
    budget = Budget("These records", memory.scaled(limits.RECORD_MEMORY))
    return map(partial(decode_within, budget), source.fetch(refs))


def decode_within(budget: Budget, blob: Blob) -> Record:
    """Like `decode`, and pays for the record from `budget`."""
    if not blob.ref.is_record:
        return decode(blob)  # It refuses without reading anything.
    budget.spend(blob.ref.size)
    if not isinstance(blob, Record):
        blob = Blob(blob.ref, blob.read())
    budget.spend(footprint.of_json(blob.read()) - blob.ref.size)
    return decode(blob)


def read(source: ObjectSource, ref: Ref) -> Record:
    [blob] = source.fetch([ref])
    return decode(blob)


def read_kind(source: ObjectSource, ref: Ref, kind: type[Kind]) -> Kind:
    return read(source, ref).as_kind(kind)


def _invalid(ref: Ref, fault: str) -> Invalid:
    return Invalid("INVALID_RECORD", f"Object {ref.digest} {fault}.", ref=ref.to_json())
