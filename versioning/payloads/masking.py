"""Keeping credentials out of payloads. Masking happens before hashing, so they never reach the store."""

import os
import re
from collections.abc import Mapping
from typing import Any

from versioning.payloads import credentials
from versioning.payloads.known_secrets import KnownSecrets, marker
from versioning.payloads.settings import SettingsMasking

_TOKEN_START = "sdt_"  # noqa: S105
_TOKEN = re.compile(credentials.OUR_TOKEN)
_TOKEN_BYTES = re.compile(credentials.OUR_TOKEN.encode())


def without_tokens(text: str) -> str:
    """Mask ScienceDiscovery tokens. They are recognised by their form, whoever they belong to."""
    return _TOKEN.sub(marker("SCIENCEDISCOVERY_TOKEN"), text) if _TOKEN_START in text else text


class Masker:
    """Replaces each known secret with `[REDACTED:NAME]`, and remembers whether it ever had to."""

    def __init__(
        self, secrets: Mapping[str, str] | None = None, *, environment: bool = True, known: KnownSecrets | None = None
    ) -> None:
        """With `environment`, this process's variables count too. A server must leave that off.

        Maskers that are given the same `known` share all that any of them learns.
        """
        self.has_masked = False
        self.known = known or KnownSecrets()
        self._environment = environment
        self._seen_variables: dict[Any, Any] = {}
        self._harmless_tools: list[bytes] = []
        self.known.add((secrets or {}).items())
        self.refresh()

    def refresh(self) -> None:
        """Take in variables that were set since the last call."""
        # This runs for every value that is stored. Reading `os.environ` itself would decode each variable each time.
        variables: Mapping[Any, Any] = getattr(os.environ, "_data", os.environ)
        if self._environment and variables != self._seen_variables:
            current = dict(variables)
            self.add_variables({os.fsdecode(name): os.fsdecode(value) for name, value in current.items()})
            self._seen_variables = current

    def add_variables(self, variables: Mapping[str, str]) -> None:
        self.known.add(
            (name, secret)
            for name, value in variables.items()
            for secret in credentials.secrets_of_variable(name, value)
        )

    def may_occur_in(self, content: bytes) -> bool:
        """A quick test. If it is false, `mask` would change nothing."""
        self.refresh()  # A tool may have loaded an `.env` file just now.
        for secret in self.known.longest_first():
            if secret.anchor_bytes in content:
                return True
        return bool(_TOKEN_BYTES.search(content))

    def mask(self, value: Any) -> Any:
        """A plain value without the secrets in its strings and keys."""
        if isinstance(value, str):
            masked = value
            for secret in self.known.longest_first():
                if secret.anchor in masked:
                    masked = secret.pattern.sub(secret.marker, masked)
            masked = without_tokens(masked)
            if masked != value:
                self.has_masked = True
            return masked
        if isinstance(value, dict):
            return {self.mask(key): self.mask(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mask(item) for item in value]
        return value

    def mask_bytes(self, content: bytes) -> bytes:
        """Text in UTF-8 without its secrets. Bytes that are not UTF-8 stay as they are."""
        if not self.may_occur_in(content):
            return content
        masked: str = self.mask(content.decode(errors="surrogateescape"))
        return masked.encode(errors="surrogateescape")

    def mask_settings(self, settings: Any, field: str) -> Any:
        """A request, a behaviour or the like without its credentials, which become known secrets.

        The conversation in it is left alone.
        """
        masking = SettingsMasking(field, self._harmless_tools)
        masked = masking.masked(settings)
        self._learn_from(masking)
        return masked

    def mask_variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Environment variables without their secrets, even those too short to be recognised in other text."""
        masking = SettingsMasking("env", self._harmless_tools)
        masked = masking.masked_variables(variables)
        self._learn_from(masking)
        return masked

    def _learn_from(self, masking: SettingsMasking) -> None:
        self.known.add(masking.secrets, is_learned=True)
        self.has_masked |= masking.has_masked
