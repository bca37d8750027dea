"""Looking for likely secrets in bytes that are about to leave the store. A finding never quotes the secret."""

import codecs
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from cas.errors import Conflict
from versioning.payloads import credentials
from versioning.payloads.credentials import Found
from versioning.payloads.masking import Masker
from versioning.records import jsontext

_MARGIN = credentials.LONGEST_FINDING
_MOST_FINDINGS = 100  # Further ones are only counted.
_MOST_FILES = 3  # That are named for one secret. Of the other places that have it, only the first is.
_MOST_LISTED = 20


class Finding(msgspec.Struct):
    """One likely secret in one place. The same secret has the same `id` wherever it is."""

    id: str
    where: str
    what: list[str]


class Scanner:
    """Scans the parts of one export. Besides the usual shapes, it looks for the exact values that `masker` knows.

    `allowed` holds the ids of findings to pass over. One string may hold several, with commas between them.

    A finding's id is a hash of the secret and a `salt`. The salt is a random value of the run or artifact, so whoever
    sees only the id, as in a CI log, cannot test guesses at a password.
    """

    def __init__(self, masker: Masker, allowed: str | Iterable[str] = ()) -> None:
        self._masker = masker
        self._allowed = set(re.findall(r"\w+", allowed if isinstance(allowed, str) else ",".join(allowed)))
        self._findings: list[tuple[str, Callable[[], str], list[str]]] = []
        self._places: Counter[tuple[str, bool]] = Counter()
        self._count = 0

    def passing(
        self, chunks: Iterable[bytes], salt: str, place: Callable[[], str], *, is_file: bool
    ) -> Iterator[bytes]:
        """Yield the chunks of one object unchanged, and scan them. `finish` may call `place` to describe it."""
        found: dict[str, dict[str, None]] = {}  # Descriptions, by id.
        text, start, is_utf16 = b"", 0, None
        for chunk in chunks:
            if is_utf16 is None:
                is_utf16 = chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text += chunk.replace(b"\0", b"") if is_utf16 else chunk
            if len(text) > 4 * _MARGIN:  # The end is judged with the next chunk, where a secret may go on.
                self._search(text, range(start, len(text) - _MARGIN), salt, found)
                text, start = text[-2 * _MARGIN :], _MARGIN
            yield chunk
        self._search(text, range(start, len(text)), salt, found)
        for finding_id, what in found.items():
            self._count += 1
            most_places = _MOST_FILES if is_file else 1
            if len(self._findings) < _MOST_FINDINGS and self._places[finding_id, is_file] < most_places:
                self._places[finding_id, is_file] += 1
                self._findings.append((finding_id, place, list(what)))

    def scan(self, value: Any, salt: str, where: str) -> None:
        """Scan a JSON value."""
        for _chunk in self.passing([jsontext.dump(value)], salt, lambda: where, is_file=False):
            pass

    def finish(self) -> None:
        """Raise `SECRETS_FOUND` if there is a finding that was not allowed."""
        if not self._count:
            return
        findings = [Finding(finding_id, place(), what) for finding_id, place, what in self._findings]
        lines = [f"  {one.id}  {one.where}: {', '.join(one.what[:5])}" for one in findings[:_MOST_LISTED]]
        if self._count > len(lines):
            lines.append(f"  and {self._count - len(lines):,} more")
        advice = (
            "Nothing was written. To export one that is harmless, pass --allow-finding with its id (allow_findings in "
            "Python and REST). --allow-secrets (allow_secrets) skips the scan."
        )
        message = "\n".join(["The export would hold likely secrets:", *lines, advice])
        raise Conflict("SECRETS_FOUND", message, findings=msgspec.to_builtins(findings), count=self._count)

    def _search(self, text: bytes, positions: range, salt: str, found: dict[str, dict[str, None]]) -> None:
        for what, secret, position in (*credentials.find(text), *self._known_secrets_in(text)):
            if position in positions and len(found) < _MOST_FINDINGS:
                finding_id = _id_of(secret, salt)
                if finding_id not in self._allowed:
                    found.setdefault(finding_id, {})[what] = None

    def _known_secrets_in(self, text: bytes) -> Iterator[Found]:
        for secret in self._masker.known.longest_first():
            if secret.anchor_bytes in text:
                decoded, position, previous = text.decode(errors="surrogateescape"), 0, 0
                for match in secret.pattern.finditer(decoded):
                    position += len(decoded[previous : match.start()].encode(errors="surrogateescape"))
                    previous = match.start()
                    yield Found(f"the value of {secret.name}", secret.value.encode(errors="surrogatepass"), position)


def _id_of(secret: bytes, salt: str) -> str:
    """Escapes and line breaks are left out, so that a private key has one id in a file and in JSON text."""
    return hashlib.sha256(salt.encode() + re.sub(rb"\\+[nr]?|\s", b"", secret)).hexdigest()[:12]


def check_trajectory(trajectory: dict[str, Any], salt: str, scanner: Scanner) -> None:
    """Raise `SECRETS_FOUND` if a run in ATIF holds likely secrets."""
    for step in trajectory["steps"]:
        scanner.scan(step, salt, f"step {step['step_id']}")
    scanner.scan(trajectory | {"steps": []}, salt, "the agent's settings or a subagent")
    scanner.finish()
