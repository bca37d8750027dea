"""Estimating from a text how many bytes of memory its value will take, without building the value.

Length alone says little: `{},` is three bytes of JSON, and 72 bytes as a dict in a list.
"""

import codecs
import re
from collections import deque
from collections.abc import Iterator

from cas.blobs import CHUNK

# What CPython allocates for a dict, a list, one more item and one more key, besides their text.
_DICT, _LIST, _ITEM, _KEY = 128, 96, 48, 64
_NOT_PUNCTUATION = bytes(byte for byte in range(256) if byte not in b"{[,:")
_NOT_CONTROL = bytes(byte for byte in range(256) if byte >= 0x20 or byte in b"\t\n\r")
_FOUR_BYTE_STARTS = (b"\xf0", b"\xf1", b"\xf2", b"\xf3", b"\xf4")
_ESCAPED_SURROGATE = re.compile(rb"\\u[dD][89abAB]")
_ASCII, _WIDE, _WIDEST = 1 + 1, 1 + 2, 1 + 4
_ROUGH_UP_TO = 4096


def of_json(text: bytes | str) -> int:
    """For JSON text, in UTF-8 if it is bytes. The text need not be valid."""
    if isinstance(text, str):
        text = text.encode(errors="surrogatepass")
    if len(text) <= _ROUGH_UP_TO:
        return of_nested_json(text)
    size = len(text) * _json_width(text)
    return size + sum(map(_cost_of_punctuation, _outside_strings(text)))


def of_nested_json(text: bytes) -> int:
    """For JSON whose strings may be JSON too, and be parsed in their turn. It is also quicker than `of_json`."""
    return len(text) * _json_width(text) + _cost_of_punctuation(text)


def of_text(text: bytes) -> int:
    """For a string, given in UTF-8. It may be sent on as JSON, which takes six bytes for a control character."""
    if not is_utf8(text):
        return 6 * len(text) * _width(text)
    return (len(text) + 5 * len(text.translate(None, _NOT_CONTROL))) * _width(text)


def is_utf8(text: bytes) -> bool:
    try:
        if not text.isascii():
            deque(decoded_chunks(text, "utf-8"), maxlen=0)
    except UnicodeDecodeError:
        return False
    return True


def decoded_chunks(text: bytes, encoding: str, errors: str = "strict") -> Iterator[str]:
    """Decode a chunk at a time, because the whole as a string can be several times as large."""
    return codecs.iterdecode((text[start : start + CHUNK] for start in range(0, len(text), CHUNK)), encoding, errors)


def _cost_of_punctuation(text: bytes) -> int:
    marks = text.translate(None, _NOT_PUNCTUATION)
    return _DICT * marks.count(b"{") + _LIST * marks.count(b"[") + _ITEM * marks.count(b",") + _KEY * marks.count(b":")


def _width(text: bytes) -> int:
    """The memory for each byte of text: the byte itself, and a character of a string.

    Python keeps every character of a string as wide as the widest, so one emoji makes it four times as large.
    """
    if text.isascii():
        return _ASCII
    return _WIDEST if any(start in text for start in _FOUR_BYTE_STARTS) else _WIDE


def _json_width(text: bytes) -> int:
    if b"\\" not in text or b"\\u" not in text:  # To look for one byte is twenty times quicker.
        return _width(text)
    return _WIDEST if _ESCAPED_SURROGATE.search(text) else max(_width(text), _WIDE)


def _outside_strings(text: bytes) -> Iterator[bytes]:
    """JSON text without its strings, a chunk at a time. No Python code runs for each string."""
    start, is_in_string = 0, False
    while start < len(text):
        chunk = text[start : start + CHUNK].replace(b"\\\\", b"").replace(b'\\"', b"")
        start += CHUNK
        if chunk.endswith(b"\\"):  # Skip the byte that it escapes.
            start += 1
        pieces = chunk.split(b'"')
        yield b"".join(pieces[1::2] if is_in_string else pieces[::2])
        if len(pieces) % 2 == 0:
            is_in_string = not is_in_string
