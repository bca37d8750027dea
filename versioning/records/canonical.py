"""RFC 8785 canonical JSON, and finding the references inside a value."""

from operator import is_
from typing import Any

import msgspec

from cas import limits
from cas.errors import Invalid
from cas.references import MAX_SAFE_INTEGER, DataRef, Ref, StateRef, as_ref
from versioning.records.jsontext import too_deep

encode_sorted = msgspec.json.Encoder(order="sorted").encode


class Survey:
    """One walk over a value: which references it holds, and whether it is *simple*, so that msgspec can encode it.

    msgspec is fast, and agrees with RFC 8785 except on floats, on integers too long for a double,
    and on the order of keys outside the Basic Multilingual Plane.
    """

    def __init__(self, value: Any) -> None:
        self.refs: list[Ref | dict[str, Any]] = []
        self.is_simple = True
        self._walk([value], 0, inside_ref=False)

    def _walk(self, values: Any, depth: int, *, inside_ref: bool) -> None:  # noqa: C901, PLR0912 - one hot loop
        if depth > limits.NESTING:
            raise too_deep("A record")
        for value in values:
            kind = type(value)
            if kind is str or value is None or kind is bool:
                continue
            if kind is StateRef or kind is DataRef:
                if not inside_ref:
                    self.refs.append(value)
            elif kind is int:
                if not -MAX_SAFE_INTEGER <= value <= MAX_SAFE_INTEGER:
                    self.is_simple = False
            elif isinstance(value, dict):
                is_ref = not inside_ref and "pool" in value and "digest" in value
                if is_ref:
                    self.refs.append(value)
                self._check_keys(value)
                self._walk(value.values(), depth + 1, inside_ref=inside_ref or is_ref)
            elif isinstance(value, list | tuple):
                self._walk(value, depth + 1, inside_ref=inside_ref)
            elif isinstance(value, msgspec.Struct):
                self._walk(msgspec.structs.astuple(value), depth + 1, inside_ref=inside_ref)
            elif isinstance(value, str | int | float):
                self.is_simple = False
            else:
                raise Invalid("INVALID_RECORD", f"A record holds only JSON values and references, not {kind.__name__}.")

    def _check_keys(self, mapping: dict[Any, Any]) -> None:
        try:
            if not "".join(mapping).isascii():
                self.is_simple = False
        except TypeError:
            raise Invalid("INVALID_RECORD", "The keys of a record's objects must be strings.") from None


def encode(value: Any, *, is_simple: bool) -> bytes:
    """The canonical text of a value. `is_simple` comes from a `Survey`, which also refuses what is not JSON."""
    try:
        if is_simple:
            return encode_sorted(value)
        import rfc8785  # few records need it

        return rfc8785.dumps(_as_doubles(value))
    except (ValueError, OverflowError) as error:
        raise Invalid("INVALID_RECORD", f"RFC 8785 cannot represent this value: {error}.") from None


def canonicalize(value: Any) -> bytes:
    return encode(value, is_simple=Survey(value).is_simple)


def found_ref(value: Ref | dict[str, Any]) -> Ref:
    """Parse one of a survey's `refs`. JSON has one kind of number, so a size of `6.0` is the size 6."""
    if isinstance(value, dict) and isinstance(size := value.get("size"), float) and size.is_integer():
        value = {**value, "size": int(size)}
    return as_ref(value)


def _as_doubles(value: Any) -> Any:
    """A part that needs no change is not copied, because a record can be large."""
    if isinstance(value, msgspec.Struct):
        value = msgspec.to_builtins(value)
    if isinstance(value, dict):
        changed = {key: double for key, item in value.items() if (double := _as_doubles(item)) is not item}
        return value | changed if changed else value
    if isinstance(value, list | tuple):
        doubles = [_as_doubles(item) for item in value]
        return value if all(map(is_, doubles, value)) else doubles
    if isinstance(value, int) and abs(value) > MAX_SAFE_INTEGER:
        return float(value)
    return value
