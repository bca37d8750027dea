"""Audit records: one envelope, and a schema for each kind. Whatever is large is a reference."""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Annotated, Any, Literal, get_args

import msgspec

from cas.errors import Invalid
from cas.references import DataRef, Ref, StateRef
from versioning import records
from versioning.records.descriptors import INPUTS, Id, Label, Moment, Phrase, Producer, Prose, Strict

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]


class _Fields(Strict, kw_only=True, tag_field="kind"):
    status: Literal["succeeded", "failed", "cancelled"] = "succeeded"
    error: Ref | None = None
    details: Ref | None = None  # Anything that the schema has no field for.

    def summary(self) -> str:
        raise NotImplementedError


class Script(Strict, kw_only=True):
    path: str
    content: StateRef


class Derivation(Strict, kw_only=True):
    path: str
    change: Literal["created", "modified"]
    content: DataRef


class Execution(_Fields, kw_only=True, tag="execution"):
    command: Prose  # Only the start of a long command. `code` has all of it.
    code: Ref
    stdout: Ref
    stderr: Ref
    environment: Ref | None = None
    exit_code: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**32)]
    started_at: Moment | None = None
    finished_at: Moment | None = None
    working_directory: Prose = ""
    workspace: Label | None = None
    scripts: list[Script] = []
    inputs: Annotated[list[Id], msgspec.Meta(max_length=INPUTS)] = []
    derivations: list[Derivation] = []
    deleted: list[str] = []
    unrecorded: list[str] = []  # Changed, but unreadable or still changing after the command had ended.

    def summary(self) -> str:
        return self.command


class PromptManifest(_Fields, kw_only=True, tag="prompt-manifest"):
    model: Label
    inputs: list[Ref]
    provider: Label | None = None
    system_prompt: Ref | None = None
    response: Ref | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None

    def summary(self) -> str:
        return self.model


class McpCall(_Fields, kw_only=True, tag="mcp-call"):
    source_id: Label
    tool_id: Label
    request: Ref
    tool_call_id: Label | None = None
    raw_response: Ref | None = None
    normalized_result: Ref | None = None

    def summary(self) -> str:
        return f"{self.source_id}: {self.tool_id}"


class WebSearch(_Fields, kw_only=True, tag="web-search"):
    query: Prose
    tool_call_id: Label | None = None
    snapshot: Ref | None = None

    def summary(self) -> str:
        return self.query


class WebFetch(_Fields, kw_only=True, tag="web-fetch"):
    url: Prose
    tool_call_id: Label | None = None
    snapshot: Ref | None = None

    def summary(self) -> str:
        return self.url


class Paper(_Fields, kw_only=True, tag="paper"):
    title: Phrase
    pdf: Ref
    identifier: Phrase | None = None
    source_url: Phrase | None = None
    license: Label | None = None
    manifest: Ref | None = None

    def summary(self) -> str:
        return self.title


class PaperVision(_Fields, kw_only=True, tag="paper-vision"):
    paper_id: Id
    model: Label
    request: Ref
    inputs: list[Ref] = []  # Also listed here, since the collector cannot see references inside `request`.
    response: Ref | None = None
    manifest: Ref | None = None

    def summary(self) -> str:
        return f"{self.model} on paper {self.paper_id}"


class EnvironmentMirror(_Fields, kw_only=True, tag="environment-mirror"):
    environment_id: Label
    snapshot: Ref
    language: Label | None = None
    language_version: Label | None = None
    platform: Label | None = None
    wheels: list[Ref] = []

    def summary(self) -> str:
        return self.environment_id


Fields = Execution | PromptManifest | McpCall | WebSearch | WebFetch | Paper | PaperVision | EnvironmentMirror
KINDS: dict[str, type[Fields]] = {kind.__struct_config__.tag: kind for kind in get_args(Fields)}


class AuditRecord(Strict, kw_only=True):
    id: Id
    created_at: Moment
    fields: Fields
    session: Label | None = None
    producer: Producer | None = None

    def __post_init__(self) -> None:
        datetime.fromisoformat(self.created_at)

    @property
    def kind(self) -> str:
        return str(self.fields.__struct_config__.tag)

    def record(self) -> records.Record:
        return records.encode("AuditRecord", msgspec.to_builtins(self))


def parse_fields(kind: str, given: Mapping[str, Any], store: Callable[[Any, str], Ref]) -> Fields:
    """Check `given` against the schema of `kind`. `store(value, field)` turns a value into a field's reference."""
    if kind not in KINDS:
        raise Invalid("INVALID_AUDIT_RECORD", f"The kind is one of {', '.join(KINDS)}, not {kind[:80]!r}.")
    fields = {name: value for name, value in given.items() if value is not None}
    for field in msgspec.structs.fields(KINDS[kind]):
        if (value := fields.get(field.name)) is None:
            continue
        if field.type in (Ref, Ref | None):
            fields[field.name] = store(value, field.name)
        elif field.type == list[Ref] and isinstance(value, list | tuple):
            fields[field.name] = [store(item, field.name) for item in value]
    try:
        return msgspec.convert(fields, KINDS[kind])
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        names = ", ".join(KINDS[kind].__struct_fields__)
        raise Invalid("INVALID_AUDIT_RECORD", f"{error}. The fields of {kind} are {names}.") from None
