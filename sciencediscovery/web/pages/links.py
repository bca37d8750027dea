"""The URLs of pages. A project or a run may be given as its row or its name."""

import re
from urllib.parse import quote, unquote, unquote_to_bytes, urlencode

from django.urls import NoReverseMatch, register_converter, reverse

from cas.references import Ref


class _Name:
    """Any text as one segment. Servers decode `%2F` before routing, so a slash is escaped once more."""

    regex = r"(?:(?!%00)[^/\x00])+"

    def to_python(self, value: str) -> str:
        return unquote(value)

    def to_url(self, value: object) -> str:
        return re.sub(r"[%/\n]|^\.(?=\.?$)", lambda found: f"%{ord(found[0]):02X}", str(value))


class _RawPath:
    """The bytes of a path in a tree. Those that are not UTF-8 are escaped once more, to survive routing."""

    regex = ".+"

    def to_python(self, value: str) -> bytes:
        return unquote_to_bytes(value)

    def to_url(self, value: bytes | str) -> str:
        text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
        return re.sub("[%\n\udc80-\udcff]", lambda found: quote(found[0], errors="surrogateescape"), text)


register_converter(_Name, "name")
register_converter(_RawPath, "rawpath")


def to(name: str, /, *values: object, **query: object) -> str:
    """The URL of `admin:<name>`, with those of `query` that are not None. Empty if no page fits."""
    given = urlencode({key: value for key, value in query.items() if value is not None}, errors="backslashreplace")
    try:
        return reverse(f"admin:{name}", args=values) + (given and f"?{given}")
    except NoReverseMatch:
        return ""


def run(project: object, name: object) -> str:
    return to("run", project, name)


def turn(project: object, name: object, number: int) -> str:
    return to("turn", project, name, number)


def file(project: object, target: object, path: bytes | str = b"") -> str:
    """A file or folder of any TARGET that has a workspace, such as `RUN@TURN` or a tree's digest."""
    return to("file", project, target, path) if path else to("files", project, target)


def raw_path(path: bytes) -> str:
    """To add to a folder's URL. A long listing has no time to reverse each entry's."""
    return quote(_RawPath().to_url(path))


def record(project: object, ref: Ref) -> str:
    """The page of any object, whether or not it is a record."""
    return to("record", project, ref.pool, ref.digest)


def download(project: object, ref: Ref, filename: str | None = None) -> str:
    return to("download", project, ref.pool, ref.digest, name=filename)


def inline(project: object, ref: Ref, extension: str) -> str:
    """For an `<img>` or a sandboxed `<iframe>`: the bytes as the type that an extension such as `png` stands for."""
    return to("inline", project, ref.pool, ref.digest, extension)
