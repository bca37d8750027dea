"""Tags and filters that every template has."""

import shlex
from datetime import datetime, timedelta
from typing import Any

from django import template
from django.utils import timezone
from django.utils.html import format_html

from cas import blobs
from cas.references import Ref
from sciencediscovery.config import DEFAULT_PROJECT
from sciencediscovery.web.pages import links
from sciencediscovery.web.rendering import markup, previews
from sciencediscovery.web.rendering.conversation import Conversation
from versioning.runs import queries

register = template.Library()

register.simple_tag(links.to, name="link")  # {% link "turn" project run 3 page=2 %}
register.simple_tag(links.file, name="file_url")
register.simple_tag(links.download, name="download_url")
register.filter("path", blobs.shown)
register.filter("turn_count", queries.count_turns)


@register.simple_tag(takes_context=True)
def ref_link(context: template.Context, ref: Ref | None, label: str = "", project: object = None) -> str:
    if not ref:
        return "—"
    url = links.record(project or context["project"], ref)
    return format_html('<a class="ref" href="{}" title="{}">{}</a>', url, ref.digest, label or short(ref.digest))


@register.simple_tag(takes_context=True)
def preview(context: template.Context, ref: Ref, name: str) -> str:
    """A stored file of the page's project, shown as what its `name` says. It fills a `.card.flush`."""
    return previews.preview(context["project"], ref, name)


@register.simple_tag(takes_context=True)
def message(context: template.Context, value: Any, **options: Any) -> str:
    """One message of any dialect, with the options of `Conversation.message`."""
    return Conversation(context["project"], whole=_wants_all(context)).message(value, **options)


@register.simple_tag(takes_context=True)
def tool_output(context: template.Context, content: Any) -> str:
    return Conversation(context["project"], whole=_wants_all(context)).output(content)


@register.simple_tag(takes_context=True)
def json(context: template.Context, value: Any, *, record: bool = False) -> str:
    return markup.as_json(
        value, context["project"], None if _wants_all(context) else markup.SHOWN_CHARACTERS, record=record
    )


@register.simple_tag
def code(text: str, language: str) -> str:
    return markup.code(text, language)


@register.simple_tag
def command(verb: str, *words: object, **options: object) -> str:
    """A `sciencediscovery` command with a copy button, quoted for the shell. `project=` is left out if default."""
    given = [str(word) for word in words]
    flags = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    if str(options.get("project")) == DEFAULT_PROJECT:
        at = flags.index("--project")
        del flags[at : at + 2]
    if options and any(word.startswith("-") for word in given):  # A name that would be read as an option.
        return copyable(shlex.join(["sciencediscovery", verb, *flags, "--", *given]))
    return copyable(shlex.join(["sciencediscovery", verb, *given, *flags]))


@register.simple_tag
def copyable(text: str) -> str:
    return format_html('<div class="command"><code>{}</code><button type="button" data-copy>Copy</button></div>', text)


@register.filter
def short(digest: str) -> str:
    return digest.removeprefix("sha256:")[:12]


@register.filter
def size(count: float | None) -> str:
    if count is None:
        return "—"
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:,.0f} {unit}" if unit == "B" or count >= 100 else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"


@register.filter
def number(count: Any) -> str:
    if isinstance(count, int):
        return f"{count:,}"
    return f"{count:.4g}" if isinstance(count, float) else "—"


@register.filter
def duration(taken: timedelta | float | None) -> str:
    """A negative duration, from a clock that was set back, shows as a dash."""
    seconds = taken.total_seconds() if isinstance(taken, timedelta) else taken
    if not isinstance(seconds, int | float) or seconds < 0:
        return "—"
    if seconds < 60:
        return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


@register.filter
def when(moment: datetime | None) -> str:
    """How long ago, or the date after a day. The exact time is the tooltip."""
    if not moment:
        return "—"
    minutes = int((timezone.now() - moment).total_seconds() // 60)
    text = f"{moment:%Y-%m-%d %H:%M}"
    if minutes == 0:
        text = "just now"
    elif 0 < minutes < 60:
        text = f"{minutes} min ago"
    elif 60 <= minutes < 24 * 60:
        text = f"{minutes // 60} h ago"
    exact = f"{moment:%Y-%m-%d %H:%M:%S} UTC"
    return format_html('<time datetime="{}" title="{}">{}</time>', moment.isoformat(), exact, text)


@register.filter
def status(value: str) -> str:
    tones = {"completed": "good", "running": "info live", "failed": "bad"}
    return format_html('<span class="badge {}">{}</span>', tones.get(value, ""), value)


def _wants_all(context: template.Context) -> bool:
    """Text that was cut links to `?whole`."""
    return "whole" in context["request"].GET if "request" in context else False
