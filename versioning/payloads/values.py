"""From users' objects to plain JSON values, and a fingerprint that tells any two of those apart."""

import dataclasses
import marshal
import sys
from collections.abc import Mapping
from typing import Any

from cas import limits
from cas.errors import Invalid
from cas.references import Ref
from versioning.records import jsontext

_CLIENTS = ("openai", "anthropic")
_SCALARS = frozenset({str, float, bool, type(None)})


def fingerprint(value: Any) -> bytes | None:
    """Bytes that differ for `1`, `1.0` and `True`, and for keys in another order. Made in C, at memory speed.

    None if the value holds a reference or another object. Callers remember the fingerprints of plain
    values only, so a value that matches a remembered fingerprint is known to be plain too.
    """
    try:
        return marshal.dumps(
            value, 2
        )  # Later formats also record which objects are shared, so equal values could differ.
    except ValueError:
        return None


def plain(value: Any, field: str) -> Any:
    """A copy of `value` made of JSON types and references. An error names the part of `field` that is neither."""
    try:
        return _plain(value, 0, in_model=False)
    except _UnsupportedError as error:
        path = jsontext.printable(field + "".join(f"[{step!r}]" for step in reversed(error.path)))
        raise Invalid("UNSUPPORTED_VALUE", f"{path} {error}.", field=path) from None
    except RecursionError:
        raise jsontext.too_deep(field) from None


class _UnsupportedError(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.path: list[Any] = []


def _plain(value: Any, depth: int, *, in_model: bool) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is int:
        if value.bit_length() > 14_280:  # 4,300 digits, past which Python will not print or parse one.
            raise _UnsupportedError("has more than 4,298 digits. Pass it as a string")
        return value
    if depth > limits.NESTING:
        raise RecursionError
    if kind is dict or kind is list:
        return _plain_container(value, depth + 1, in_model=in_model)
    if isinstance(value, Ref):
        return value
    if hasattr(kind, "model_dump"):
        return _plain(_dumped(value), depth + 1, in_model=True)
    if not isinstance(value, tuple | Mapping):  # Those become a list or a dict, which counts as their level.
        depth += 1
    return _plain(_converted(value, in_model=in_model), depth, in_model=in_model)


def _dumped(model: Any) -> Any:
    """The OpenAI and Anthropic clients send only the fields that were set, under their API names."""
    if any(base.__module__.partition(".")[0] in _CLIENTS for base in type(model).__mro__):
        unsent = getattr(model, "__api_exclude__", None)
        return model.model_dump(by_alias=True, exclude_unset=True, exclude=unsent, warnings=False)
    return model.model_dump()


def is_omitted(value: Any) -> bool:
    """Whether this is the OpenAI or Anthropic client's placeholder for an argument that it will not send."""
    return type(value).__name__ in ("NotGiven", "Omit")


def _plain_container(value: dict[Any, Any] | list[Any], depth: int, *, in_model: bool) -> Any:
    copy: Any = {} if isinstance(value, dict) else [None] * len(value)
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        try:
            place = key if type(key) is str or isinstance(value, list) else _key(key, value, depth)
            copy[place] = item if type(item) in _SCALARS else _plain(item, depth, in_model=in_model)
        except _UnsupportedError as error:
            error.path.append(key)
            raise
    return copy


def _key(key: Any, mapping: dict[Any, Any], depth: int) -> str:
    """JSON keys are strings, so the key 7 is recorded as "7", which is also what a model would be sent."""
    if isinstance(key, str):
        return str.__str__(key)
    scalar = _plain(key, depth, in_model=False)
    if not isinstance(scalar, int | float | None):
        raise _UnsupportedError(f"has a {type(key).__name__} as its key, which JSON cannot hold")
    text = jsontext.dump(scalar).decode()
    if text in mapping:
        raise _UnsupportedError(f"would have the same JSON key as {text!r}")
    return text


def _converted(value: Any, *, in_model: bool) -> Any:
    numpy = sys.modules.get("numpy")
    if (
        numpy
        and isinstance(value, numpy.ndarray | numpy.generic)
        and value.dtype.kind in "biufUO"  # Booleans, integers, floats, strings and objects.
        and value.dtype.char != "g"  # A long double does not fit a Python float.
    ):
        return value.tolist()
    for base, convert in _SUBCLASSES:
        if isinstance(value, base):
            return convert(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, type) and hasattr(value, "model_json_schema"):  # As in `response_format=Answer`.
        return value.model_json_schema()
    if in_model:  # Dates, URLs and the like, as pydantic itself would write them.
        try:
            return sys.modules["pydantic_core"].to_jsonable_python(value)
        except ValueError:
            pass
    raise _UnsupportedError(
        f"is a {type(value).__name__}, which has no exact JSON form. Convert it, or write it to a file"
    )


_SUBCLASSES: tuple[tuple[Any, Any], ...] = (
    (str, str.__str__),
    (int, int.__int__),
    (float, float.__float__),
    (Mapping, dict),
    (list | tuple, list),
)
