"""JSON text that keeps every value exactly: key order, `1.0`, `-0.0`, NaN, long integers, lone surrogates."""

import json
from collections import Counter
from functools import partial
from typing import Any

from cas import limits
from cas.errors import Invalid, TooLarge
from cas.memory import Budget
from versioning.records import footprint

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


def dump(value: Any) -> bytes:
    # UTF-8 cannot hold a lone surrogate, and Python's escape for one is JSON's too.
    return _encode(value).encode(errors="backslashreplace")


def parse(text: bytes | str, what: str = "The JSON", budget: Budget | None = None) -> Any:
    """Parse JSON from outside. A repeated key is refused, since one of its values would be lost.

    The value is paid for from `budget`, or by default from a budget of its own.
    """
    budget = budget or Budget(what)
    try:
        if isinstance(text, bytes):
            text = as_utf8(text)
        budget.spend(footprint.of_json(text))
        return json.loads(text, object_pairs_hook=partial(_mapping, budget))
    except RecursionError:
        raise too_deep(what) from None
    except ValueError as error:
        raise Invalid("INVALID_JSON", f"{what} cannot be read: {error}.") from None


def as_utf8(text: bytes) -> bytes:
    """JSON text that may have come in UTF-16 or UTF-32."""
    encoding = json.detect_encoding(text)
    if encoding.startswith("utf-8"):
        return text
    pieces = footprint.decoded_chunks(text, encoding, "surrogatepass")
    return b"".join(piece.encode(errors="surrogatepass") for piece in pieces)


def too_deep(what: str) -> TooLarge:
    message = f"{what} is nested more than {limits.NESTING} deep, or contains itself."
    return TooLarge("LIMIT_EXCEEDED", message, limit=limits.NESTING)


def _mapping(budget: Budget, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _count)] = Counter(key for key, _value in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is repeated")
    # A tool call's arguments are JSON in a string, which we parse later. Many calls must not add up to too much.
    if type(arguments := mapping.get("arguments")) is str:
        budget.spend(footprint.of_json(arguments))
    return mapping


def printable(text: str) -> str:
    """`text` with NUL and lone surrogates as visible escapes, fit for any database, page or terminal."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\u0000")
