"""Secrets whose values we know."""

import re
import threading
from collections.abc import Iterable
from functools import cached_property

from versioning.payloads import spellings

_MOST_LEARNED = 500  # A runner may send a new key with every request. The oldest are forgotten.


def marker(name: str) -> str:
    """What is stored in place of a secret. It never needs escaping, so it can stand inside JSON text."""
    safe_name = re.sub(r"[^\w .-]", "_", name)[:100]
    return f"[REDACTED:{safe_name}]"


class Secret:
    """A secret's value, and the name that stands in for it."""

    def __init__(self, name: str, value: str) -> None:
        self.name = name
        self.value = value
        self.marker = marker(name)
        self.anchor = spellings.anchor_of(value)
        self.anchor_bytes = self.anchor.encode()

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return spellings.pattern_of(self.value)


class KnownSecrets:
    """A set of secrets that only grows, apart from a limit on the learned ones. Threads may share it."""

    def __init__(self) -> None:
        self._given: dict[str, Secret] = {}  # By value.
        self._learned: dict[str, Secret] = {}
        self._lock = threading.Lock()
        self._sorted: list[Secret] | None = []

    def add(self, secrets: Iterable[tuple[str, str]], *, is_learned: bool = False) -> None:
        """Add names with their values. A learned secret is one that we came across in a setting."""
        for name, text in secrets:
            value = _trimmed(text or "")
            if value and value not in self._given and not (is_learned and value in self._learned):
                with self._lock:
                    (self._learned if is_learned else self._given)[value] = Secret(name, value)
                    if len(self._learned) > _MOST_LEARNED:
                        del self._learned[next(iter(self._learned))]
                    self._sorted = None

    def longest_first(self) -> list[Secret]:
        """In this order, a secret is masked before any shorter one that it contains."""
        secrets = self._sorted
        if secrets is None:
            with self._lock:
                by_value = self._learned | self._given
                secrets = self._sorted = sorted(by_value.values(), key=lambda secret: -len(secret.value))
        return secrets

    def learned(self) -> list[Secret]:
        with self._lock:
            return list(self._learned.values())

    def copy(self) -> "KnownSecrets":
        copy = KnownSecrets()
        with self._lock:
            copy._given, copy._learned, copy._sorted = dict(self._given), dict(self._learned), self._sorted
        return copy


def _trimmed(value: str) -> str:
    """Without the space and quotes around it, which an `.env` file may have left. In JSON they are not the secret's."""
    value = value.strip()
    is_quoted = len(value) > 2 and value[0] == value[-1] and value[0] in "\"'"
    return value[1:-1] if is_quoted else value
