"""Recognising a value however JSON, Python, a shell or a URL has escaped it, up to three times over."""

import json
import re

_MOST_PARTS = 1_000  # A pattern for more would be slow to compile. A 4,096-bit PEM key has about 300.

# No common encoding alters the plain characters.
_PARTS = re.compile(r"(?P<plain>[A-Za-z0-9_.-]+)|(?P<space>[ \t\r\n]+)|.", re.DOTALL)
_PERCENT = "%(?:25){0,2}"  # A URL inside a URL is encoded again.
_BACKSLASH = rf"(?:\\|{_PERCENT}5[Cc])"
_SPACE = rf"\s|{_BACKSLASH}{{1,8}}[nrt ]|{_PERCENT}(?i:0[9AD]|20)"


def anchor_of(value: str) -> str:
    """The longest part that every spelling has. Looking for it is much quicker than searching for the pattern."""
    return max((part["plain"] or "" for part in _PARTS.finditer(_with_line_breaks(value))), key=len, default="")


def pattern_of(value: str) -> re.Pattern[str]:
    """A pattern for every spelling. It matches whole escapes, so JSON text still parses once a match is replaced."""
    if len(_PARTS.findall(value)) > _MOST_PARTS:
        in_json = [json.dumps(value, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False)]
        return re.compile("|".join(map(re.escape, [*in_json, value])))
    # Each round of escaping doubles the backslashes. With one choice for each number of rounds, a text can match in
    # only one way, and a near miss fails quickly.
    choices = [
        _spelled(text, doubling)
        for text in dict.fromkeys([value, _with_line_breaks(value)])
        for doubling in ((8, 4, 2, 1) if "\\" in text else (1,))
    ]
    first = _PARTS.match(value)
    start = "" if first and first["plain"] else r"(?<!\\)\\*?"  # Never begin in the middle of an escape.
    return re.compile(f"{start}(?:{'|'.join(choices)})")


def _with_line_breaks(value: str) -> str:
    r"""An environment variable often spells the line breaks of a PEM key as `\n`, and the program restores them."""
    return value.replace("\\r", "\r").replace("\\n", "\n").strip() or value


def _spelled(value: str, doubling: int) -> str:
    patterns = []
    for part in _PARTS.finditer(value):
        following = value[part.end() : part.end() + 1]
        if part["plain"]:
            patterns.append(re.escape(part[0]))
        elif part[0] == "\\":
            patterns.append(f"{_BACKSLASH}{{{doubling}}}")
        elif part["space"] and following != "\\":
            # Any white space will do, such as CRLF or an indented line. A form in a URL spells a space as `+`.
            plus = rf"\+(?=\+*{_PERCENT}2[Bb])" if following == "+" else r"\+"
            patterns.append(f"(?:{_SPACE}|{plus})++")
        elif part["space"]:
            patterns += [rf"(?:{_SPACE}|\+)"] * len(part[0])
        else:
            patterns.append(_escaped(part[0]))
    return "".join(patterns)


def _escaped(character: str) -> str:
    """A pattern for a character such as a quote, a slash or an accented letter."""
    utf8 = character.encode(errors="surrogatepass")
    codes = {
        f"\\u{ord(character):04x}" if character.isascii() else json.dumps(character)[1:-1],
        json.dumps(character)[1:-1],
        ascii(character)[1:-1],
        "".join(f"\\x{byte:02x}" for byte in utf8),
    }
    by_code = [code.replace("\\", _BACKSLASH + "{1,8}") for code in sorted(codes) if re.match(r"\\\w", code)]
    in_url = "".join(f"{_PERCENT}{byte:02x}" for byte in utf8)
    in_shell = [r"""'\\{0,7}"'\\{0,7}"'""", r"'\\{1,8}''"] if character == "'" else []
    itself = rf"{_BACKSLASH}{{0,7}}(?:(?i:{in_url})|{re.escape(character)})"
    return f"(?:{'|'.join([*in_shell, itself])}|(?i:{'|'.join(by_code)}))"
