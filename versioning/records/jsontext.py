"""JSON text that keeps every value exactly: key order, `1.0`, `-0.0`, NaN, long integers, lone surrogates."""

import json
from collections import Counter
from typing import Any

from cas import limits
from cas.errors import Invalid, TooLarge

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


def dump(value: Any) -> bytes:
    # UTF-8 cannot hold a lone surrogate, and Python's escape for one is JSON's too.
    return _encode(value).encode(errors="backslashreplace")


def parse(text: bytes | str, what: str = "The JSON") -> Any:
    """Parse JSON from outside. A repeated key is refused, since one of its values would be lost."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise too_deep(what) from None
    except ValueError as error:
        raise Invalid("INVALID_JSON", f"{what} cannot be read: {error}.") from None


def too_deep(what: str) -> TooLarge:
    message = f"{what} is nested more than {limits.NESTING} deep, or contains itself."
    return TooLarge("LIMIT_EXCEEDED", message, limit=limits.NESTING)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _count)] = Counter(key for key, _value in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is repeated")
    return mapping


def printable(text: str) -> str:
    """`text` with NUL and lone surrogates as visible escapes, fit for any database, page or terminal."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\u0000")
