"""The URLs of pages. A project or a run may be given as its row or its name."""

import re
from urllib.parse import quote, unquote, unquote_to_bytes, urlencode

from django.urls import NoReverseMatch, register_converter, reverse

from cas.references import Ref


class _NameConverter:
    """Any text as one segment of a URL.

    Servers decode `%2F` before routing, so a slash is escaped twice. So are `%`, a newline, and the names `.` and `..`,
    which a browser would resolve.
    """

    regex = r"(?:(?!%00)[^/\x00])+"

    def to_python(self, value: str) -> str:
        return unquote(value)

    def to_url(self, value: object) -> str:
        return re.sub(r"[%/\n]|^\.(?=\.?$)", lambda found: f"%{ord(found[0]):02X}", str(value))


class _RawPathConverter:
    """The bytes of a path in a tree. Bytes that are not UTF-8 are escaped twice, because routing decodes once."""

    regex = ".+"

    def to_python(self, value: str) -> bytes:
        return unquote_to_bytes(value)

    def to_url(self, value: bytes | str) -> str:
        text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
        return re.sub("[%\n\udc80-\udcff]", lambda found: quote(found[0], errors="surrogateescape"), text)


register_converter(_NameConverter, "name")
register_converter(_RawPathConverter, "rawpath")


def to(name: str, /, *values: object, **query: object) -> str:
    """The URL of `admin:<name>`, with each `query` parameter that is not None. Empty if no route fits `values`."""
    try:
        url = reverse(f"admin:{name}", args=values)
    except NoReverseMatch:
        return ""
    given = {key: value for key, value in query.items() if value is not None}
    if not given:
        return url
    return f"{url}?{urlencode(given, errors='backslashreplace')}"


def run(project: object, name: object) -> str:
    return to("run", project, name)


def turn(project: object, name: object, number: int) -> str:
    return to("turn", project, name, number)


def file(project: object, target: object, path: bytes | str = b"") -> str:
    """A file or folder of any TARGET that has a workspace, such as `RUN@TURN` or a tree's digest."""
    return to("file", project, target, path) if path else to("files", project, target)


def raw_path(path: bytes) -> str:
    """`path`, escaped for appending to a folder's URL. Calling `reverse` for each entry of a long listing is slow."""
    return quote(_RawPathConverter().to_url(path))


def record(project: object, ref: Ref) -> str:
    """The page of any object, whether or not it is a record."""
    return to("record", project, ref.pool, ref.digest)


def download(project: object, ref: Ref, filename: str | None = None) -> str:
    return to("download", project, ref.pool, ref.digest, name=filename)


def inline(project: object, ref: Ref, extension: str) -> str:
    """For an `<img>` or a sandboxed `<iframe>`: the bytes as the type that an extension such as `png` stands for."""
    return to("inline", project, ref.pool, ref.digest, extension)
