"""Messages as a conversation: OpenAI chat and Responses, Anthropic blocks, and readable JSON for the rest.

Nothing is hidden. A field that no rule shows is listed under its message as JSON.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from typing import Any, Concatenate, ParamSpec

from django.utils.html import format_html
from django.utils.safestring import SafeString

from cas.memory import Budget
from cas.references import Ref
from sciencediscovery.web.pages import links
from sciencediscovery.web.rendering import markup, previews
from versioning.conversations import dialects
from versioning.records import jsontext
from versioning.runs.turn_reader import ToolResult

_CALLS = ("function_call", "custom_tool_call", "tool_use", "server_tool_use")
_RESULTS = ("function_call_output", "custom_tool_call_output", "tool_result")
_ROLES = {"system", "developer", "user", "assistant", "tool"}
_CODE_ARGUMENTS = {"command": "bash", "cmd": "bash", "code": "python", "sql": "sql"}
_BLOCKS = 200
_CHARACTER_MEMORY = 10  # In bytes. A page is copied a few times on its way out.

Json = dict[str, Any]
P = ParamSpec("P")


def _paid_for(
    render: Callable[Concatenate["Conversation", P], SafeString],
) -> Callable[Concatenate["Conversation", P], SafeString]:
    """HTML can be far larger than its value. Pay for a method's, less what the methods that it called have paid."""

    @wraps(render)
    def paying(view: "Conversation", /, *args: P.args, **kwargs: P.kwargs) -> SafeString:
        before = view.budget.spent
        html = render(view, *args, **kwargs)
        view.budget.spend(max(_CHARACTER_MEMORY * len(html) - (view.budget.spent - before), 0))
        return html

    return paying


class Conversation:
    """With `whole`, long text is not cut. With `prose`, the model's text is rendered as Markdown."""

    def __init__(self, project: object, *, whole: bool = False, prose: bool = False, as_json: bool = False) -> None:
        self._project = project
        self._limit = None if whole else markup.SHOWN_CHARACTERS
        self._prose = prose
        self._as_json = as_json
        self._tools: dict[str, str] = {}  # By call id, to name the results that follow.
        self.budget = Budget("Showing these messages")
        self._unanswered: list[ToolResult] | None = None

    def message(self, message: Any, *, mark: str = "", number: int | None = None, is_open: bool = True) -> SafeString:
        """`mark` is `added` or `dropped`. A closed message shows its first words."""
        role = role_of(message)
        body = self.json(message) if self._as_json else self.body(message)
        return format_html(
            '<details class="message {} is-{}"{}{}><summary><span class="role">{}</span>{}'
            '<span class="gist">{}</span><span class="position">{}</span></summary>'
            '<div class="body">{}</div></details>',
            role if role in _ROLES else "other",
            mark or "kept",
            "" if number is None or mark == "dropped" else format_html(' id="m{}"', number),
            " open" if is_open else "",
            " ".join([role, *(self._tools.get(call, "") for call in dialects.answered_ids(message)[:3])]),
            format_html('<span class="badge {}">{}</span>', "good" if mark == "added" else "bad", mark) if mark else "",
            markup.visible(gist(message)),
            "" if number is None else f"#{number}",
            body,
        )

    def exchange(self, reply: Iterable[Any], results: Iterable[ToolResult]) -> SafeString:
        """A reply's messages, each call beside its result."""
        self._unanswered = list(results)
        said = [self.body(message) for message in reply]
        rest, self._unanswered = self._unanswered, None
        return markup.joined([*said, *(self._pair(dialects.mapping(result.call), result) for result in rest)])

    @_paid_for
    def body(self, message: Any) -> SafeString:
        if not isinstance(message, dict) or "role" not in message:
            return self._block(message)
        content = message.get("content", message.get("parts"))
        thought = next((key for key in ("reasoning_content", "reasoning") if isinstance(message.get(key), str)), "")
        calls = dialects.mappings(message.get("tool_calls"))
        shown = ["role", "content" if "content" in message else "parts", thought, "type"]
        if calls:
            shown.append("tool_calls")
        render = self.output if message["role"] in ("tool", "function") else self._content
        return markup.joined(
            [
                self._thought(message[thought]) if thought else "",
                "" if content is None else render(content),
                *map(self._call, calls),
                self._rest(message, *shown),
            ]
        )

    @_paid_for
    def output(self, content: Any) -> SafeString:
        """What a tool returned."""
        if isinstance(content, str):
            return markup.plain(content, self._limit) if content else SafeString('<p class="muted">Empty.</p>')
        if isinstance(content, list) and content and all("type" in dialects.mapping(item) for item in content):
            return self._content(content, is_output=True)
        return self.json(content)

    @_paid_for
    def json(self, value: Any) -> SafeString:
        return markup.as_json(value, self._project, self._limit)

    def _content(self, content: Any, *, is_output: bool = False) -> SafeString:
        blocks = content if isinstance(content, list) else [content]
        if self._limit and len(blocks) > _BLOCKS:
            return self.json(blocks)
        return markup.joined(self._block(block, is_output=is_output) for block in blocks)

    @_paid_for
    def _block(self, block: Any, *, is_output: bool = False) -> SafeString:
        if isinstance(block, str):
            return self.output(block) if is_output else self._text(block)
        body = dialects.mapping(block)
        kind = body.get("type")
        if isinstance(body.get("text"), str):
            return self._block(body["text"], is_output=is_output) + self._rest(body, "type", "text")
        if kind in _CALLS:
            return self._call(body)
        if kind in _RESULTS:
            key = "output" if "output" in body else "content"
            failed = SafeString('<span class="badge bad">error</span>' if body.get("is_error") else "")
            return failed + self.output(body.get(key, "")) + self._rest(body, "type", key, "is_error")
        if kind == "thinking" and isinstance(body.get("thinking"), str):
            return self._thought(body["thinking"], self._rest(body, "type", "thinking"))
        if kind == "reasoning":
            parts = [*dialects.mappings(body.get("summary")), *dialects.mappings(body.get("content"))]
            return self._thought(dialects.text_of({"content": parts}), self._rest(body, "type", "summary", "content"))
        if kind in ("image", "image_url", "input_image") and (image := self._image(body)):
            return image
        return self.json(block)

    def _text(self, text: str) -> SafeString:
        if self._prose and 0 < len(text) <= markup.SHOWN_CHARACTERS:
            is_json = text.lstrip().startswith("{") and text.rstrip().endswith("}")  # Structured output.
            return markup.code(text, "json") if is_json else markup.markdown(text)
        return markup.plain(text, self._limit, "said") if text else SafeString()

    def _thought(self, text: str, rest: str = "") -> SafeString:
        shown = markup.plain(text, self._limit, "said") if text else ""
        is_open = " open" if self._prose and text else ""
        return format_html(
            '<details class="thought"{}><summary>Reasoning</summary>{}{}</details>', is_open, shown, rest
        )

    def _image(self, block: Json) -> SafeString | None:
        """An image on the web is never fetched: it is shown as its JSON."""
        source = block.get("image_url") or block.get("source")
        inner = dialects.mapping(source)
        media_type = str(inner.get("media_type"))
        stored = next((value for value in [source, *inner.values()] if isinstance(value, Ref)), None)
        if stored:
            kind = (media_type if "media_type" in inner else stored.media_type).removeprefix("image/").split("+")[0]
            url = links.inline(self._project, stored, kind if kind in previews.IMAGES else "png")
            return format_html('<img class="picture" src="{}" alt="Stored image">', url)
        url = f"data:{media_type};base64,{inner['data']}" if "data" in inner else str(inner.get("url", source))
        image = markup.embedded_image(url)
        return image and image + self._rest(block | inner, "type", "image_url", "source", "url", "data", "media_type")

    @_paid_for
    def _call(self, raw: Json) -> SafeString:
        call = dialects.normal_call(raw)
        self._tools[str(call["id"])] = str(call["name"])
        if self._unanswered is None:
            return format_html('<div class="call">{}</div>', self._request(call))
        # Models repeat ids, so each result is used once.
        for at, result in enumerate(self._unanswered):
            if dialects.mapping(result.call).get("id") == call["id"]:
                return self._pair(call, self._unanswered.pop(at))
        return self._pair(call, None)

    @_paid_for
    def _pair(self, call: Json, result: ToolResult | None) -> SafeString:
        """A call beside its result."""
        css, heading = "pair", "Result" if result else "No result recorded"
        if result and result.is_error:
            css, heading = "pair failed", SafeString('<span class="badge bad">error</span>')
        if call.get("args") == {}:
            css += " bare"
        return format_html(
            '<div class="{}"><div>{}</div><div><header>{}</header>{}</div></div>',
            css,
            self._request(call),
            heading,
            self.output(result.content) if result else "",
        )

    def _request(self, call: Json) -> SafeString:
        head = format_html("<header><b>{}</b> <span>{}</span></header>", call.get("name"), call.get("id") or "")
        broken = format_html('<p class="bad">{}</p>', call["argsParseError"]) if "argsParseError" in call else ""
        return markup.joined([head, broken, *self._arguments(call.get("args"))])

    def _arguments(self, arguments: Any) -> Iterator[str]:
        if not isinstance(arguments, dict) or len(arguments) > _BLOCKS:
            yield self.output(arguments)
            return
        for name, value in arguments.items():
            if isinstance(value, str) and name in _CODE_ARGUMENTS and len(value) <= markup.SHOWN_CHARACTERS:
                shown = markup.code(value, _CODE_ARGUMENTS[name])
            else:
                shown = self.output(value) if isinstance(value, str) and "\n" in value else self.json(value)
            yield format_html('<div class="argument"><span>{}</span>{}</div>', markup.visible(name), shown)

    def _rest(self, body: Json, *shown: str) -> SafeString:
        """The fields of `body` that are not among those already `shown`, as collapsed JSON."""
        rest = {key: value for key, value in body.items() if key not in shown and value not in (None, [])}
        if not rest:
            return SafeString()
        names = markup.visible(", ".join(rest)[:120])
        return format_html('<details class="rest"><summary>{}</summary>{}</details>', names, self.json(rest))


def role_of(message: Any) -> str:
    """The role to display. Anthropic sends tool results with the role `user`, and we show those as `tool`."""
    body = dialects.mapping(message)
    kinds = [block.get("type") for block in dialects.mappings(body.get("content"))] or [body.get("type")]
    if all(kind in _RESULTS for kind in kinds):
        return "tool"
    if body.get("type") in (*_CALLS, "reasoning"):
        return "assistant"
    return markup.visible(str(body.get("role") or body.get("type") or "value")[:40])


def gist(message: Any) -> str:
    """A one-line summary of a message: the start of its text, and the tools that it calls."""
    body = dialects.mapping(message)
    calls = [f"→ {dialects.normal_call(call)['name']}" for call in dialects.calls_in(message)[:5]]
    inner = [block.get("output", block.get("content")) for block in [body, *dialects.mappings(body.get("content"))[:5]]]
    text = dialects.text_of(message) or next(filter(None, (dialects.text_of({"content": it}) for it in inner)), "")
    if not text and not calls:
        text = body["type"] if isinstance(body.get("type"), str) else _as_text(body.get("content", message))
    return " ".join([*text[:160].split(), *calls])


def _as_text(value: Any) -> str:
    try:
        return jsontext.dump(value)[:160].decode(errors="ignore")
    except TypeError:  # It holds a reference.
        return ""
