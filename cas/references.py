"""References to stored bytes. The pool is part of the type, so the two pools cannot be mixed up."""

import hashlib
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from cas.errors import Invalid

Pool = Literal["data", "agent-state"]
POOLS: tuple[Pool, Pool] = ("agent-state", "data")

BYTES = "application/octet-stream"
TEXT = "text/plain;charset=utf-8"
RECORD = "application/vnd.sciencediscovery.record.v1+json"

MAX_SAFE_INTEGER = 2**53 - 1
_is_digest = re.compile(r"sha256:[0-9a-f]{64}").fullmatch


class _Ref(msgspec.Struct, frozen=True, gc=False, rename="camel", tag_field="pool"):
    pool: ClassVar[Pool]
    digest: Annotated[str, msgspec.Meta(extra_json_schema={"pattern": "^sha256:[0-9a-f]{64}$"})]
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_SAFE_INTEGER)]
    media_type: Annotated[str, msgspec.Meta(min_length=1)]

    def __post_init__(self) -> None:
        check_digest(self.digest)

    @property
    def hex(self) -> str:
        return self.digest[7:]

    @property
    def is_record(self) -> bool:
        return self.media_type == RECORD

    def to_json(self) -> dict[str, Any]:
        return {"pool": self.pool, "digest": self.digest, "size": self.size, "mediaType": self.media_type}

    def to_line(self) -> str:
        """The short form used in batch frames and database columns."""
        return f"{self.pool} {self.digest} {self.size} {self.media_type}"


class DataRef(_Ref, frozen=True, tag="data"):
    """The bytes of a workspace file."""

    pool: ClassVar[Pool] = "data"


class StateRef(_Ref, frozen=True, tag="agent-state"):
    """Any other bytes: records, payloads, output."""

    pool: ClassVar[Pool] = "agent-state"


Ref = DataRef | StateRef
RefLike = Ref | Mapping[str, Any]
_TYPES: dict[str, type[Ref]] = {"data": DataRef, "agent-state": StateRef}


class BareRef(msgspec.Struct, frozen=True):
    """A reference that names no pool."""

    hash: str
    size: int


def check_digest(digest: str) -> str:
    if not _is_digest(digest):
        raise Invalid("INVALID_REF", f"{digest[:80]!r} is not 'sha256:' and 64 lowercase hex digits.")
    return digest


def check_pool(pool: str) -> Pool:
    if pool not in _TYPES:
        raise Invalid("INVALID_REF", f"The pool is 'data' or 'agent-state', not {pool[:80]!r}.")
    return _TYPES[pool].pool


def make_ref(pool: str, digest: str, size: int, media_type: str = BYTES) -> Ref:
    return _TYPES[check_pool(pool)](digest, size, media_type)


def as_ref(value: RefLike) -> Ref:
    """A reference, given either a reference or its JSON form."""
    try:
        ref: Ref = msgspec.convert(value, Ref)
    except msgspec.ValidationError as error:
        raise Invalid("INVALID_REF", f"Not a valid reference: {error}.") from None
    return ref


def as_state_ref(value: RefLike) -> StateRef:
    ref = as_ref(value)
    if not isinstance(ref, StateRef):
        raise Invalid("WRONG_POOL", f"{ref.digest} is in the data pool, which holds only workspace files.")
    return ref


def ref_from_line(line: str) -> Ref:
    match line.split(" ", 3):
        case [pool, digest, size, media_type] if re.fullmatch("[0-9]{1,15}", size) and media_type:
            return make_ref(pool, digest, int(size), media_type)
    raise Invalid("INVALID_REF", f"Expected 'POOL DIGEST SIZE MEDIA-TYPE', got {line[:120]!r}.")


def sha256(content: bytes | str) -> str:
    """The bare hash of bytes, or of text as UTF-8."""
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()


def sha256_file(path: str | os.PathLike[str]) -> BareRef:
    with open(path, "rb", buffering=0) as file:
        return BareRef(hashlib.file_digest(file, "sha256").hexdigest(), file.tell())


def digest_of(content: bytes) -> str:
    return "sha256:" + hashlib.sha256(content).hexdigest()
