"""Keeping credentials out of payloads. Masking happens before hashing, so they never reach the store."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

SHORTEST_SECRET = 16
_SECRET_WORDS = frozenset(
    {
        "KEY",
        "KEYS",
        "APIKEY",
        "TOKEN",
        "SECRET",
        "SECRETS",
        "PASSWORD",
        "PASSWD",
        "PGPASSWORD",
        "PASSPHRASE",
        "CREDENTIAL",
        "CREDENTIALS",
    }
)
_TRANSPORT_FIELDS = re.compile(
    r"(.*[-_])?api[-_]?key|(proxy-)?authorization|(auth|authorization|access|bearer|azure_ad|aws_session)_token|aws_secret_access_key|cookie",
    re.IGNORECASE,
)
_PATH = re.compile(r"(~|\.{0,2})/")
_TOKEN_START = "sdt_"  # noqa: S105
_TOKEN = re.compile(_TOKEN_START + "[0-9a-f]{8}_[0-9a-f]{64}")
_TOKEN_BYTES = re.compile(_TOKEN.pattern.encode())
_PASSWORD_IN_URL = re.compile(r"[a-z][a-z0-9+]*://[^/:@\s]*:([^/\s]+)@", re.IGNORECASE)


def without_tokens(text: str) -> str:
    """Mask ScienceDiscovery tokens. They are recognised by their form, whoever they belong to."""
    return _TOKEN.sub("[REDACTED:SCIENCEDISCOVERY_TOKEN]", text) if _TOKEN_START in text else text


@lru_cache(maxsize=4096)
def secret_in(name: str, value: str) -> str | None:
    """The secret that an environment variable holds, if it looks like one."""
    if len(value) < SHORTEST_SECRET:
        return None
    if url := _PASSWORD_IN_URL.match(value):
        return url[1] if len(url[1]) >= SHORTEST_SECRET else url[0]
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    if _SECRET_WORDS.isdisjoint(re.split(r"[^A-Z]+", snake_case.upper())):
        return None
    # The path of a key file is no secret. One base64 key in 64 starts with a slash too, so the top folder must exist.
    is_path = _PATH.match(value) and (not value.startswith("/") or os.path.isdir("/" + value.split("/")[1]))
    return None if is_path else value.strip()


class Masker:
    """Replaces each known secret with `[REDACTED:NAME]`, and remembers whether it ever had to."""

    def __init__(self, secrets: Mapping[str, str] | None = None, *, environment: bool = True) -> None:
        """With `environment`, this process's variables count too. A server must leave that off."""
        self.has_masked = False
        self._environment = environment
        self._names: dict[str, str] = {}  # By secret.
        self._encoded_secrets: list[bytes] = []
        self._learn((secrets or {}).items())
        self.refresh()

    def refresh(self) -> None:
        """Take in variables that were set since the last call."""
        if self._environment:
            self._learn((name, secret) for name, value in os.environ.items() if (secret := secret_in(name, value)))

    def _learn(self, secrets: Iterable[tuple[str, str]]) -> None:
        new = {secret: name for name, secret in secrets if secret and secret not in self._names}
        if new:
            # Longest first, in case one secret holds another.
            self._names = dict(sorted((self._names | new).items(), key=lambda pair: -len(pair[0])))
            self._encoded_secrets = [secret.encode(errors="surrogatepass") for secret in self._names]

    def may_occur_in(self, content: bytes) -> bool:
        return any(secret in content for secret in self._encoded_secrets) or bool(_TOKEN_BYTES.search(content))

    def mask(self, value: Any) -> Any:
        """A plain value without the secrets in its strings and keys."""
        if isinstance(value, str):
            for secret, name in self._names.items():
                if secret in value:
                    value, self.has_masked = value.replace(secret, f"[REDACTED:{name}]"), True
            if (masked := without_tokens(value)) != value:
                value, self.has_masked = masked, True
        elif isinstance(value, dict):
            return {self.mask(key): self.mask(item) for key, item in value.items()}
        elif isinstance(value, list):
            return [self.mask(item) for item in value]
        return value

    def without_transport(self, settings: Any, depth: int = 0) -> Any:
        """A request or behaviour without its API keys and authorization headers, which become known secrets.

        The conversation is left alone: there, "authorization" may well be data.
        """
        if not isinstance(settings, Mapping) or depth > 8:
            return settings
        kept: dict[Any, Any] = {}
        for key, value in settings.items():
            if isinstance(key, str) and isinstance(value, str) and value and _TRANSPORT_FIELDS.fullmatch(key):
                self._learn((key, word) for word in value.split() if len(word) >= SHORTEST_SECRET)
                kept[key], self.has_masked = f"[REDACTED:{key}]", True
            elif key in ("tools", "mcp_servers") and isinstance(value, list):
                kept[key] = [
                    self.without_transport(item, depth + 1) if _is_mcp_server(item) else item for item in value
                ]
            else:
                kept[key] = self.without_transport(value, depth + 1)
        return kept


def _is_mcp_server(tool: Any) -> bool:
    """OpenAI and Anthropic requests list remote MCP servers, with their logins, among the tools."""
    return isinstance(tool, dict) and tool.get("type") in ("mcp", "url")
