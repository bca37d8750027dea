"""Text as safe HTML: plain, as code, as Markdown and as JSON."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from html import escape
from typing import Any

import nh3
import pygments
from django.utils.html import format_html
from django.utils.safestring import SafeString
from markdown_it import MarkdownIt
from pygments.formatters import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import find_lexer_class_for_filename, get_lexer_by_name
from pygments.util import ClassNotFound

from cas.errors import Invalid
from cas.references import Ref, as_ref
from sciencediscovery.web.pages import links
from versioning.records.jsontext import printable

SHOWN_CHARACTERS = 20_000
_MOST_CHARACTERS = 5_000_000  # Of one value, even if the user asks for all of it.
_COLOURED_CHARACTERS = 40_000  # Pygments takes about a second for each 300,000.
_CONTROL = re.compile(r"[\x01-\x08\x0b\x0c\x0e-\x1f\x7f\u202a-\u202e\u2066-\u2069]")
_TERMINAL_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_FORMATTER = HtmlFormatter(nowrap=True)
_RAW_IMAGE = re.compile(r"data:image/(png|jpeg|gif|webp|svg\+xml);base64,[A-Za-z0-9+/=\s]+")


def joined(pieces: Iterable[str]) -> SafeString:
    """Join pieces that are safe HTML already. Nothing is escaped."""
    return SafeString("".join(pieces))


def visible(text: str) -> str:
    """Spell out each character that a browser would drop, or that would change the direction of text."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", printable(text))


def without_colours(output: str) -> str:
    return _TERMINAL_COLOUR.sub("", output)


def plain(text: str, limit: int | None = SHOWN_CHARACTERS, css: str = "") -> SafeString:
    # A parser drops the first newline of a <pre>.
    shown = format_html('<pre class="{}">\n{}</pre>', css, visible(text[: limit or _MOST_CHARACTERS]))
    return shown + _cut_note(limit) if len(text) > (limit or _MOST_CHARACTERS) else shown


def code(text: str, language: str = "", *, filename: str = "", numbered: bool = False) -> SafeString:
    text = re.sub(r"\r\n?", "\n", visible(text)).removesuffix("\n")
    lexer = _lexer(language, filename) if len(text) <= _COLOURED_CHARACTERS else None
    html = pygments.highlight(text, lexer, _FORMATTER).removesuffix("\n") if lexer else escape(text)
    if numbered:
        html = "".join(f'<span class="line" id="L{n}">{line}\n</span>' for n, line in enumerate(html.split("\n"), 1))
    return joined(['<pre class="code">\n', html, "</pre>"])


def markdown(text: str, image_url: Callable[[str], str] | None = None) -> SafeString:
    """HTML in the text stays text. An image is shown if it is embedded, or if `image_url` finds it in the store."""
    return joined(
        ['<div class="prose">', nh3.clean(_markdown().render(visible(text), {"url": image_url}), **_CLEAN), "</div>"]
    )


def embedded_image(url: str) -> SafeString | None:
    return (
        format_html('<img class="picture" src="{}" alt="Embedded image">', url) if _RAW_IMAGE.fullmatch(url) else None
    )


def as_json(value: Any, project: object, limit: int | None = SHOWN_CHARACTERS, *, record: bool = False) -> SafeString:
    """Exact and indented, with references as links. Only in a `record` is a dict of the right shape a reference."""
    shown, room = ['<pre class="code">'], limit or _MOST_CHARACTERS
    for css, text in _tokens(value, "\n", record=record):
        if isinstance(text, Ref):
            label = f"{text.hex[:12]} · {'record' if text.is_record else text.pool} · {text.size:,} B"
            shown.append(
                f'<a class="ref" href="{escape(links.record(project, text))}" title="{text.digest}">{label}</a>'
            )
            room -= 100
        else:
            piece = escape(visible(text[:room]), quote=False)
            shown.append(f'<span class="{css}">{piece}</span>' if css else piece)
            room -= len(text)
        if room < 0:
            return joined([*shown, "</pre>", _cut_note(limit)])
    return joined([*shown, "</pre>"])


def _tokens(value: Any, newline: str, *, record: bool) -> Iterator[tuple[str, str | Ref]]:
    """The pieces of a value's JSON, each with its Pygments CSS class. `newline` includes the current indentation."""
    inner = newline + "  "
    if isinstance(value, Ref):
        yield "", value
    elif record and (ref := _as_ref(value)):
        yield "", ref
    elif isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield "", ("," if index else "{") + inner
            yield "nt", json.dumps(key, ensure_ascii=False)
            yield "", ": "
            yield from _tokens(item, inner, record=record)
        yield "", newline + "}"
    elif isinstance(value, list) and value:
        if all(type(item) in (int, float) for item in value[:100]):  # Numbers share one line.
            opening, separator, closing = "[", ", ", "]"
        else:
            opening, separator, closing = "[" + inner, "," + inner, newline + "]"
        for index, item in enumerate(value):
            yield "", separator if index else opening
            yield from _tokens(item, inner, record=record)
        yield "", closing
    else:
        yield "s" if isinstance(value, str) else "m", json.dumps(value, ensure_ascii=False)


def _as_ref(value: Any) -> Ref | None:
    try:
        return as_ref(value) if isinstance(value, dict) and "digest" in value and len(value) == 4 else None
    except Invalid:
        return None


def _cut_note(limit: int | None) -> SafeString:
    if not limit:
        return SafeString('<p class="cut">This is only the beginning. The whole is too large for a page.</p>')
    return SafeString('<p class="cut">This is only the beginning. <a href="?whole" data-whole>Show all</a></p>')


@lru_cache(256)
def _lexer(language: str, filename: str) -> Lexer | None:
    if filename:
        kind = find_lexer_class_for_filename(filename) or find_lexer_class_for_filename(filename.lower())
        return kind(stripnl=False) if kind else None
    try:
        return get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return None


_CLEAN: dict[str, Any] = {
    "attributes": {"a": {"href", "title"}, "img": {"src", "alt"}, "ol": {"start"}, "span": {"class"}, "pre": {"class"}},
    "url_schemes": {"http", "https", "mailto", "data"},
}


@lru_cache(1)
def _markdown() -> MarkdownIt:
    def image(_renderer: Any, tokens: Any, index: int, _options: Any, env: Any) -> str:
        source, alt = tokens[index].attrs["src"], tokens[index].content
        url = source if _RAW_IMAGE.fullmatch(source) else ""
        if not url and env["url"]:
            url = env["url"](source)
        return format_html('<img src="{}" alt="{}">', url, alt) if url else escape(f"[image: {alt} {source}]")

    parser = MarkdownIt("js-default", {"highlight": lambda text, language, _attrs: code(text, language)})
    parser.add_render_rule("image", image)
    return parser
