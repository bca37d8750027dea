"""Previews of stored files. The extension of a file's name decides how it is shown."""

import csv
import json
import re
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

from django.template.loader import render_to_string
from django.utils.html import format_html
from django.utils.safestring import SafeString

from cas import limits
from cas.blobs import CHUNK, read_object
from cas.errors import Error, Unavailable
from cas.models import Project
from cas.objects import ProjectObjects
from cas.references import Ref
from sciencediscovery.web.pages import links
from sciencediscovery.web.rendering import markup, tables
from versioning.conversations import dialects
from versioning.records import jsontext

IMAGES = ("png", "jpg", "jpeg", "gif", "webp", "svg")
_FRAMES = {"html": "html", "htm": "html", "pdf": "pdf"}
_TEXT_BYTES, _LINES, _ROWS, _COLUMNS, _CELLS = 128 * 1024, 2_000, 200, 60, 300
_WHOLE_BYTES = 32 * limits.MIB  # The limit for images, frames and notebooks, which must be read whole.

ImageUrl = Callable[[str], str] | None


def preview(project: Project, ref: Ref, name: str, *, source: bool = False, image_url: ImageUrl = None) -> SafeString:
    """The file as HTML, or the error if it is damaged. With `source`, a file that has a rendered form shows as text."""
    try:
        return markup.joined(['<div class="preview">', _preview(project, ref, name, source, image_url), "</div>"])
    except Unavailable:
        raise
    except Error as error:
        return render_to_string("browser/parts/fault.html", {"error": error})


def extension_of(name: str) -> str:
    return PurePosixPath(name).suffix[1:].lower()


def has_source(name: str) -> bool:
    return extension_of(name) in ("svg", "html", "htm", "ipynb", "md", "markdown", "csv", "tsv", "json")


def _preview(project: Project, ref: Ref, name: str, source: bool, image_url: ImageUrl) -> str:
    kind = "" if source else extension_of(name)
    if not ref.size:
        return _note("The file is empty.")
    if kind in (*IMAGES, *_FRAMES, "ipynb") and ref.size <= _WHOLE_BYTES:
        content = read_object(ProjectObjects(project), ref)  # An <img> could not say that its bytes are damaged.
        whole = _notebook(content) if kind == "ipynb" else _embedded(project, ref, name, kind)
        if whole:
            return whole
    head = next(iter(next(ProjectObjects(project).fetch([ref])).chunks()))[:_TEXT_BYTES]
    encoding = json.detect_encoding(head)  # Windows tools write UTF-16, and UTF-8 with a mark.
    text = head.decode(encoding, errors="backslashreplace")
    is_cut = len(head) < ref.size
    if _is_binary(text[:8192]) or (encoding.endswith(("-le", "-be")) and not text[:40].isascii()):
        return _hex_dump(head[:256]) + _note("Binary. These are its first bytes." if ref.size > 256 else "Binary.")
    if is_cut and "\n" in text:
        text = text[: text.rindex("\n") + 1]
    shown, has_more = _text(project, text, name, kind, image_url)
    if is_cut or has_more:
        unverified = " Its hash is checked when all of it is read." if ref.size > CHUNK else ""
        return shown + _note(f"This is only the beginning. Download the file for the rest.{unverified}")
    return shown


def _is_binary(text: str) -> bool:
    """A stray NUL, as fixed-width exports leave, does not make text binary."""
    return "\0" in text and len(re.findall(r"[\x00-\x08\x0e-\x1a]|\\x[89a-f]", text)) > len(text) / 20


def _embedded(project: Project, ref: Ref, name: str, kind: str) -> str:
    url = links.inline(project, ref, _FRAMES.get(kind, kind))
    if kind in IMAGES:
        return format_html('<img class="picture" src="{}" alt="{}">', url, name)
    if kind == "pdf":  # Browsers refuse a PDF in a sandboxed frame. Their PDF viewer is isolated anyway.
        return format_html('<iframe src="{}" title="{}"></iframe>', url, name)
    frame = format_html('<iframe sandbox src="{}" title="{}"></iframe>', url, name)
    return frame + _note("In a sandbox: no script runs, and nothing else is loaded.")


def _text(project: Project, text: str, name: str, kind: str, image_url: ImageUrl) -> tuple[str, bool]:
    """The HTML, and whether it leaves some of `text` out."""
    try:
        if kind in ("md", "markdown"):
            return markup.markdown(text, image_url), False
        if kind in ("csv", "tsv"):
            return _table(tables.read_table(text, _ROWS))
        if kind == "json" and text.count("\n") <= 1:  # Otherwise its author has laid it out.
            jsontext.parse(text)
            text = _indented(text)
    except (csv.Error, Error):
        pass  # It is not what its name says, and is shown as text.
    lines = re.split(r"\r\n?|\n", text, maxsplit=_LINES)
    filename = PurePosixPath(name).name
    return markup.code("\n".join(lines[:_LINES]), filename=filename, numbered=True), any(lines[_LINES:])


def _indented(text: str) -> str:
    """Indent JSON text without parsing it, since parsing would change numbers such as 1.10 and 1e999."""
    pieces, depth = [], 0
    for token in re.findall(r'"(?:[^"\\]|\\.)*"|\[\s*\]|\{\s*\}|[][{},:]|[^][{},:\s]+', text):
        if token in ("[", "{"):
            depth += 1
        elif token in ("]", "}"):
            depth -= 1
        newline = "\n" + "  " * min(depth, 40)
        spaced = {"[": "[" + newline, "{": "{" + newline, ",": "," + newline, "]": newline + "]", "}": newline + "}"}
        pieces.append(": " if token == ":" else spaced.get(token, token))  # noqa: S105
    return "".join(pieces)


def _table(table: tables.Table) -> tuple[str, bool]:
    def row(cells: list[str], tag: str) -> str:
        texts = (markup.visible(cell) for cell in cells[:_COLUMNS])
        return "<tr>" + "".join(format_html("<{0}>{1}</{0}>", tag, text) for text in texts) + "</tr>"

    titles = "".join(map(_note, table.titles))
    body = "".join(row(cells, "td") for cells in table.rows)
    grid = f"<table><thead>{row(table.header, 'th')}</thead><tbody>{body}</tbody></table>"
    html = f'{titles}<div class="grid" tabindex="0">{grid}</div>'
    return html, table.has_more or any(len(cells) > _COLUMNS for cells in [table.header, *table.rows])


def _notebook(content: bytes) -> str:
    try:
        notebook = dialects.mapping(jsontext.parse(content))
    except Error:
        return ""
    language = dialects.mapping(dialects.mapping(notebook.get("metadata")).get("language_info")).get("name", "python")
    cells, shown = dialects.mappings(notebook.get("cells")), []
    for cell in cells[:_CELLS]:
        text = _lines(cell.get("source"))[:_TEXT_BYTES]
        shown.append(markup.markdown(text) if cell.get("cell_type") == "markdown" else markup.code(text, str(language)))
        shown += map(_output, dialects.mappings(cell.get("outputs"))[:50])
    more = _note(f"These are the first {_CELLS} of {len(cells):,} cells.") if len(cells) > _CELLS else ""
    return f'<div class="notebook">{"".join(shown)}</div>{more}' if cells else ""


def _output(output: dict[str, Any]) -> SafeString:
    data = dialects.mapping(output.get("data"))
    for media_type in ("image/png", "image/jpeg"):
        if image := markup.embedded_image(f"data:{media_type};base64,{_lines(data.get(media_type))}"):
            return image
    if "text/markdown" in data:
        return markup.markdown(_lines(data["text/markdown"])[:_TEXT_BYTES])
    if output.get("output_type") == "error":
        text = _lines(output.get("traceback"), "\n") or f"{output.get('ename')}: {output.get('evalue')}"
        return _printed(text, "bad")
    text = _lines(output.get("text", data.get("text/plain"))) or f"[{', '.join(data)}]"
    return _printed(text)


def _printed(text: str, css: str = "") -> SafeString:
    shown = markup.plain(markup.without_colours(text[: markup.SHOWN_CHARACTERS]), None, css)
    if len(text) > markup.SHOWN_CHARACTERS:
        return markup.joined([shown, _note("This is only the beginning.")])
    return shown


def _lines(value: Any, between: str = "") -> str:
    """A notebook keeps text as a string or as a list of lines."""
    if isinstance(value, list):
        return between.join(map(str, value))
    return value if isinstance(value, str) else ""


def _hex_dump(content: bytes) -> str:
    rows = ((at, content[at : at + 16]) for at in range(0, len(content), 16))
    letters = bytes(byte if 32 <= byte < 127 else ord(".") for byte in range(256))
    return markup.code("\n".join(f"{at:04x}  {row.hex(' '):47}  {row.translate(letters).decode()}" for at, row in rows))


def _note(text: str) -> str:
    return format_html('<p class="cut">{}</p>', markup.visible(text))
