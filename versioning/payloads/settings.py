"""Masking the credentials among settings: the fields of a request, a behaviour, or a command's arguments."""

from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from cas import limits
from cas.errors import Invalid
from versioning.payloads import credentials, variables
from versioning.payloads.known_secrets import marker
from versioning.payloads.values import fingerprint, plain
from versioning.records import jsontext

# Fields whose name ends in one of these hold the conversation or other prose. There, "password" may well be data.
_PROSE = frozenset(
    {"messages", "input", "history", "contents", "content", "text", "system", "instructions", "prompt", "prompts"}
    | {"description", "examples", "doc", "docstring", "message", "instruction", "template"}
    | {"task", "problem", "statement", "question", "answer", "solution", "patch"}
)
_SCHEMA_TYPES = ("object", "array", "string", "number", "integer", "boolean", "dict", "list", "str", "float", "int")
_LONGEST_SEARCHED = 16_384  # Characters. A longer text is data, such as an image.


class _Place(Enum):
    """What the mapping or list that holds a value is."""

    ORDINARY = auto()
    VARIABLES = auto()  # Environment variables, or the parameters of a URL.
    HEADERS = auto()  # Or the `env` of something that is no server. A value that looks generated is hidden.
    MCP_SERVERS = auto()  # Ordinary, but for each `env` inside.
    SERVER_ENV = auto()  # The `env` of a process such as an MCP server. It is the usual place for that server's keys.
    SECRETS = auto()  # Made for nothing else, as `domain_secrets` is.


class SettingsMasking:
    """One pass over some settings. It leaves the caller's objects as they are."""

    def __init__(self, field: str, harmless_tools: list[bytes]) -> None:
        """`harmless_tools` lasts from pass to pass. It holds the fingerprint of the last tools that had no secret."""
        self._field = field
        self._harmless_tools = harmless_tools
        self.has_masked = False
        self.secrets: list[tuple[str, str]] = []  # The names and values of those that can be recognised elsewhere.

    def masked(self, value: Any, name: str = "", place: _Place = _Place.ORDINARY, depth: int = 0) -> Any:
        """A copy of `value` with each credential replaced by its marker."""
        if isinstance(value, str):
            return self._text(value, name, place)
        if value is None or isinstance(value, int | float):
            is_password = type(value) is int and _last_word(name) == "password" and value > 1
            return self._hidden(name, str(value)) if is_password else value
        if depth > limits.NESTING:
            raise jsontext.too_deep(self._field)
        if isinstance(value, Mapping):
            return self._mapping(value, name, place, depth + 1)
        if isinstance(value, list | tuple):
            if _last_word(name) in _PROSE:
                return value
            if name == "tools" and depth == 1:
                return self._tools(value)
            return self._list(value, name, place, depth + 1)
        with suppress(Invalid):  # Storing it will raise again, and name the whole path.
            if isinstance(converted := plain(value, self._field), dict):  # A dataclass or a pydantic model.
                return self._mapping(converted, name, place, depth + 1)
        return value

    def masked_variables(self, values: Mapping[str, str]) -> dict[str, str]:
        return {name: self._text(value, name, _Place.VARIABLES) for name, value in values.items()}

    def _mapping(self, mapping: Mapping[Any, Any], name: str, place: _Place, depth: int) -> Any:
        if _is_schema(mapping):
            return mapping
        place = _place_inside(name, place)
        masked = {}
        for key, item in mapping.items():
            if key == "value" and isinstance(mapping.get("name"), str):  # As in `{"name": "API_KEY", "value": ...}`.
                is_secret = place is _Place.SECRETS and not credentials.suggests_secret(mapping["name"])
                masked[key] = self.masked(item, name if is_secret else mapping["name"], place, depth)
            elif key == "env" and isinstance(item, Mapping):
                masked[key] = self.masked(item, "", _place_of_env(item, mapping, place), depth)
            else:
                masked[key] = self.masked(item, key if isinstance(key, str) else "", place, depth)
        return masked

    def _tools(self, tools: list[Any] | tuple[Any, ...]) -> Any:
        """A request's tools are many and seldom change, so those that held no secret are not searched again."""
        marshalled = fingerprint(tools)
        if marshalled and marshalled in self._harmless_tools:
            return tools
        masked = self._list(tools, "tools", _Place.ORDINARY, depth=2)
        if marshalled and masked == tools:
            self._harmless_tools[:] = [marshalled]
        return masked

    def _list(self, items: list[Any] | tuple[Any, ...], name: str, place: _Place, depth: int) -> list[Any]:
        """An item has the list's name, unless it follows an option such as `--api-key` or a header's name."""
        place = _place_inside(name, place)
        is_header = place is _Place.HEADERS and len(items) == 2 and isinstance(items[0], str) and ":" not in items[0]
        if is_header:
            return [items[0], self.masked(items[1], items[0], place, depth)]
        masked, option = [], ""
        for item in items:
            is_option = isinstance(item, str) and item.startswith("--")
            masked.append(self.masked(item, name if is_option else option or name, place, depth))
            option = item[2:] if is_option and "=" not in item and not item.startswith("--no-") else ""
        return masked

    def _text(self, text: str, name: str, place: _Place) -> str:
        is_variable = place not in (_Place.ORDINARY, _Place.MCP_SERVERS)
        if credentials.is_secret(name, text, is_variable=is_variable):
            return self._hidden(name, text)
        if is_variable and _is_suspect(name, text, place):
            return self._hidden(name, text, is_certain=place is _Place.SECRETS or credentials.looks_generated(text))
        if _last_word(name) in _PROSE or len(text) > _LONGEST_SEARCHED:
            return text
        for secret in sorted(_secrets_inside(text), key=len, reverse=True):
            if secret in text:
                text = text.replace(secret, self._hidden(name, secret))
        return text

    def _hidden(self, name: str, text: str, *, is_certain: bool = True) -> str:
        """Note a secret, and return its marker. If we are not certain that it is one, it is masked only here."""
        self.has_masked = True
        name = name or "secret"
        parts = list(_secrets_inside(text)) if len(text) <= _LONGEST_SEARCHED else []
        if is_certain and len(text) <= _LONGEST_SEARCHED:
            parts += _credentials_in(name, text)
        self.secrets += [(name, part) for part in parts if credentials.is_distinctive(part)]
        return marker(name)


def _credentials_in(name: str, text: str) -> list[str]:
    """What another text might quote of a value: `abc` of `Bearer abc`, each cookie's value, or else all of it."""
    if _last_word(name) in ("cookie", "cookies"):
        values = [cookie.partition("=")[2].strip() for cookie in text.split(";")]
        return [text, *filter(credentials.looks_generated, values)]
    scheme, _, rest = text.strip().partition(" ")
    return [rest] if scheme.lower() in ("bearer", "basic", "bot", "token", "key", "apikey", "api-key") else [text]


def _is_suspect(name: str, text: str, place: _Place) -> bool:
    """Whether to hide a value because of where it is, although neither its name nor its shape is proof."""
    if not credentials.may_be_secret(name, text):
        return False
    if place in (_Place.SECRETS, _Place.SERVER_ENV):
        return not variables.matters_for_reproduction(name)
    if place is _Place.HEADERS:
        is_generated = credentials.looks_generated(text) and not credentials.is_harmless(name)
        return is_generated or credentials.suggests_secret(name)
    return credentials.suggests_secret(name)


def _is_schema(mapping: Mapping[Any, Any]) -> bool:
    """A JSON schema only describes values, so a property called `password` in it holds none."""
    kind, properties = mapping.get("type"), mapping.get("properties")
    describes = (
        (isinstance(kind, str) and kind.lower() in _SCHEMA_TYPES)
        or "anyOf" in mapping
        or "$ref" in mapping
        or (isinstance(properties, Mapping) and all(map(_is_property, properties.values())) and bool(properties))
    )
    return describes and not any(
        isinstance(item, str) and (key == "value" or credentials.names_secrets(str(key)))
        for key, item in mapping.items()
    )


def _is_property(value: Any) -> bool:
    return isinstance(value, Mapping) and any(key in value for key in ("type", "description", "enum", "anyOf", "$ref"))


def _place_of_env(env: Mapping[Any, Any], owner: Mapping[Any, Any], outer: _Place) -> _Place:
    """An `env` is a server's, an experiment's such as `{"SEED": "7"}`, or a simulator's such as `{"name": "Pong"}`."""
    if "command" in owner or outer is _Place.MCP_SERVERS:
        return _Place.SERVER_ENV
    if outer is _Place.ORDINARY and all(isinstance(key, str) and key.isupper() for key in env):
        return _Place.HEADERS
    return outer


def _place_inside(name: str, outer: _Place) -> _Place:
    if credentials.names_secrets(name):
        return _Place.SECRETS
    if _last_word(name) == "headers":
        return _Place.HEADERS
    if name in ("mcpServers", "mcp_servers"):
        return _Place.MCP_SERVERS
    return _Place.VARIABLES if name in ("extra_query", "default_query") else outer


@lru_cache(maxsize=4096)
def _last_word(name: str) -> str:
    return "".join(credentials.words_of(name)[-1:])


@lru_cache(maxsize=1024)
def _secrets_inside(text: str) -> tuple[str, ...]:
    """Cached, because each request of a run has the same settings."""
    return tuple(credentials.secrets_inside(text))
