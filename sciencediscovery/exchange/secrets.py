"""Looking for likely secrets in bytes that are about to leave the store. A finding never quotes the secret."""

import codecs
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from cas.errors import Conflict
from versioning.payloads.masking import Masker
from versioning.records import jsontext

_OVERLAP = 1_024  # Each chunk is scanned with this much of the one before, in case a secret spans both.
_MOST_LISTED = 20

# Each pattern begins with a literal, which `re` finds quickly. One combined pattern would be ten times slower.
_FORMATS = [
    (name, re.compile(pattern))
    for name, pattern in {
        "an API key": rb"sk-(?:(?:proj|ant|or|live|svcacct)-[\w-]{16}|[\w-]{0,20}?[A-Za-z0-9]{20})",
        "a ScienceDiscovery token": rb"sdt_[0-9a-f]{8}_[0-9a-f]{64}",
        "a Stripe key": rb"sk_live_[A-Za-z0-9]{20}",
        # A peptide's sequence can begin with AKIA too, so require a digit or a letter that is no amino acid.
        "an AWS access key": rb"AKIA(?=[A-Z]{0,15}[0-9BJOUXZ])[A-Z0-9]{16}(?![A-Za-z0-9])",
        "a GitHub token": rb"g(?:h[opsur]_[A-Za-z0-9]{30}|ithub_pat_\w{40})",
        "a GitLab token": rb"glpat-[\w-]{20}",
        "a Google API key": rb"AIza[\w-]{35}(?![\w+/-])",
        "a Hugging Face token": rb"hf_[A-Za-z0-9]{34}(?!\w)",
        "a Slack token": rb"xox[abprs]-[0-9]{5}[\w-]{10}",
        "a private key": rb"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\{1,4}[rn]){1,9}[A-Za-z0-9+/-]{7}",
        "a bearer token": rb"Bearer (?=[\w.~+/-]{0,200}?[0-9])[\w.~+/-]{20}",
    }.items()
]
_URL_PASSWORD = re.compile(rb"://[\w.%-]{0,100}:([^\s/@\"'\\]{8,200})@[\w-]")

# Assignments such as `api_key = VALUE`, matched in lower-cased text. JSON may have escaped the quotes, more than once.
# The groups are the rest of the name after the keyword, the value, and the character that follows the value.
_QUOTE = rb"""\\{0,7}["']?"""
_VALUE = rb"""([^\s"'\\,;&<>(){}\[\]\x00-\x1f\x7f-\xff]{16,200})"""
_ASSIGNED = rb"([\w-]{0,40}+)" + _QUOTE + rb"[ \t]{0,9}[:=][ \t]{0,9}" + _QUOTE + _VALUE + rb"(.?)"
_ASSIGNMENTS = [re.compile(word + _ASSIGNED) for word in (b"key", b"token", b"secret", b"pass", b"credential")]
_NAME_START = re.compile(rb"(?:\\[nrt])?([\w-]*)$")

_SECRET_WORDS = frozenset({"secret", "password", "passwd", "pgpassword", "passphrase", "apikey"})
# In code and data, most keys and tokens are not secrets. These count only in an upper-case name, or with a qualifier.
_AMBIGUOUS_WORDS = frozenset({"key", "keys", "token", "credential", "credentials", "secrets"})
_QUALIFIERS = frozenset({"api", "access", "auth", "bearer", "private", "refresh", "session"})
_HARMLESS_WORDS = frozenset(
    {"public", "gpg", "cache", "inchi", "file", "path", "dir", "url", "name", "id", "sha", "hash", "digest", "checksum"}
)
_PLACEHOLDER = re.compile(
    r"[$%*~]|\.{0,2}/[a-z._-]+/|[a-z]+://|sha256:|-?\d*\.\d+$|(?i:.*(your|placeholder|change.?me|xxxx))"
)
_DOTTED_NAME = re.compile(r"[A-Za-z_]+(\.[A-Za-z_]+)+")


class Finding(msgspec.Struct):
    where: str
    what: list[str]


class Scan:
    """Scans one object, chunk by chunk. The keys of `found` describe the secrets that it seems to hold.

    Besides the usual formats, it looks for the exact values that `masker` knows.
    """

    def __init__(self, masker: Masker) -> None:
        self.found: dict[str, None] = {}
        self._masker = masker
        self._tail: bytes | None = None
        self._is_utf16 = False

    def feed(self, chunk: bytes) -> bytes:
        """Scan the next chunk, and return it unchanged."""
        if self._tail is None:
            self._is_utf16 = chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if len(self.found) < _MOST_LISTED:
            text = (self._tail or b"") + (chunk.replace(b"\0", b"") if self._is_utf16 else chunk)
            self._tail = text[-_OVERLAP:]
            self.found |= dict.fromkeys(_likely_secrets(text))
            if not self.found and self._masker.may_occur_in(text):
                self.found["a secret of this process's environment"] = None
        return chunk


def found_in(chunks: Iterable[bytes], masker: Masker) -> list[str]:
    scan = Scan(masker)
    for chunk in chunks:
        scan.feed(chunk)
    return list(scan.found)[:_MOST_LISTED]


def check(parts: Iterable[tuple[str, Any]]) -> None:
    """Raise `SECRETS_FOUND` if any part holds a likely secret. Each is a place's description and a JSON value."""
    masker = Masker(environment=False)
    scanned = (Finding(where, found_in([jsontext.dump(value)], masker)) for where, value in parts)
    if findings := [finding for finding in scanned if finding.what]:
        raise refusal(findings[:_MOST_LISTED], len(findings))


def refusal(findings: Sequence[Finding], count: int) -> Conflict:
    """The error for `count` findings, of which `findings` may be only the first few."""
    lines = [f"  {finding.where}: {', '.join(finding.what[:5])}" for finding in findings[:_MOST_LISTED]]
    more = [f"  and {count - len(lines):,} more"] if count > len(lines) else []
    advice = "Nothing was written. To export them anyway, pass --allow-secrets (allow_secrets in Python and REST)."
    message = "\n".join(["The export would hold likely secrets:", *lines, *more, advice])
    return Conflict("SECRETS_FOUND", message, findings=msgspec.to_builtins(findings), count=count)


def _likely_secrets(text: bytes) -> Iterator[str]:
    lowered = text.lower()
    for pattern in _ASSIGNMENTS:
        for found in pattern.finditer(lowered):
            before = _NAME_START.search(text[max(0, found.start() - 60) : found.start()])
            name = ((before[1] if before else b"") + text[found.start() : found.end(1)]).decode()
            value = text[found.start(2) : found.end(2)].decode()
            is_variable = name.isupper() and b" " not in text[found.end(1) : found.start(2)]
            is_call_or_subscript = found[3] in (b"(", b"[")
            # A generated secret has a digit, and `LAYER_KEY = "normalised_counts"` is just code. But a person's
            # password may have no digit, so in an environment variable (`NAME=value`) any value counts.
            if not is_call_or_subscript and (is_variable or re.search("[0-9]", value)) and _is_secret(name, value):
                yield f"a value for {name}"
    for kind, pattern in _FORMATS:
        if any(_starts_word(text, found.start()) for found in pattern.finditer(text)):
            yield kind
    for found in _URL_PASSWORD.finditer(text):
        if not re.match(rb"[$%*{<\[]|(?i:password$)", found[1]):
            yield "a password in a URL"


def _starts_word(text: bytes, position: int) -> bool:
    """Whether a word starts at `position`. One also starts after an escape, such as a line break in a JSON string."""
    return not text[position - 1 : position].isalnum() or text[position - 2 : position - 1] == b"\\"


def _is_secret(name: str, value: str) -> bool:
    words = set(re.split(r"[^a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))
    if words & _HARMLESS_WORDS or _PLACEHOLDER.match(value) or _DOTTED_NAME.fullmatch(value):
        return False
    if words & _SECRET_WORDS:
        return True
    return bool(words & _AMBIGUOUS_WORDS and (name.isupper() or words & _QUALIFIERS))
