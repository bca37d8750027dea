"""The shapes of a split payload's records. Admission checks them, so readers of a stored one may rely on them."""

from typing import Annotated, Any

import msgspec

from cas.references import StateRef
from versioning.records import Record

_Key = Annotated[str, msgspec.Meta(pattern=r'^"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"$')]


class _Part(msgspec.Struct):
    """A reference, which has a `digest`, or a span."""

    pool: str = ""
    digest: str = ""
    span: StateRef | msgspec.UnsetType = msgspec.UNSET
    length: Annotated[int, msgspec.Meta(ge=0)] = -1

    def __post_init__(self) -> None:
        is_span = bool(self.span) and self.length >= 0
        is_reference = not self.span and self.pool and self.digest
        if not (is_span or is_reference):
            raise ValueError("Expected a slot, or a `span` with its `length`")


class PayloadList(msgspec.Struct):
    items: list[str | _Part]


class PayloadMap(msgspec.Struct, forbid_unknown_fields=True):
    entries: list[tuple[_Key, Any]] | msgspec.UnsetType = msgspec.UNSET
    pairs: Any = msgspec.UNSET

    def __post_init__(self) -> None:
        if (self.entries is msgspec.UNSET) == (self.pairs is msgspec.UNSET):
            raise ValueError("Expected either `entries` or `pairs`")


_SHAPES: dict[str, type[msgspec.Struct]] = {"PayloadList": PayloadList, "PayloadMap": PayloadMap}


def checked(record: Record) -> Record:
    """Return `record`. Raises if it is a payload's node of the wrong shape."""
    if shape := _SHAPES.get(record.kind):
        record.as_kind(shape)
    return record
