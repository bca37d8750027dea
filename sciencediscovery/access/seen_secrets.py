"""Recognising a secret that a token's earlier request had in its settings.

A runner that speaks plain JSON sends its API key in one request, and may quote it in the error of a later one, which
another process may serve. We must not keep the key, so the token's row keeps a fingerprint of it. Fingerprints are
keyed with the token, which is not stored, so the database alone reveals only a secret's name and length.
"""

import hmac
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote, quote_plus

from django.db import transaction

from cas.references import sha256
from sciencediscovery.access.models import Token
from versioning.payloads.known_secrets import Secret

_MOST_KEPT = 200  # For each token. The oldest are forgotten.
_LONGEST = 8_192  # Bytes.
_HINT_BYTES = 4
_MOST_TRIES = 10_000  # For each fingerprint, so that no request can keep us hashing for long.


class Fingerprint(NamedTuple):
    name: str
    length: int
    digest: str
    hint: int  # A few bytes from the middle, encrypted. They tell us which places in a text are worth hashing.


def remember(token: str, secrets: Iterable[Secret]) -> None:
    new = [_fingerprint(token, secret.name, spelling) for secret in secrets for spelling in _spellings(secret.value)]
    if not new or not token:
        return
    with transaction.atomic():
        row = Token.objects.select_for_update().get(secret_hash=sha256(token))
        kept = dict.fromkeys([*(Fingerprint(*stored) for stored in row.seen_secrets), *new])
        row.seen_secrets = list(kept)[-_MOST_KEPT:]
        row.save(update_fields=["seen_secrets"])


def recognise(token: str, stored: Iterable[Any], content: bytes) -> Iterator[tuple[str, str]]:
    """The name and value of each secret in `content` whose fingerprint is among the token's `stored` ones."""
    for name, length, digest, hint in stored:
        middle = (hint ^ _hint_key(token, digest)).to_bytes(_HINT_BYTES)
        position = length // 2 - 1
        for _ in range(_MOST_TRIES):
            position = content.find(middle, position + 1)
            if position < 0:
                break
            start = position - length // 2
            if _digest(token, candidate := content[start : start + length]) == digest:
                yield from ((name, text) for text in _with_unescaped(candidate.decode(errors="surrogatepass")))
                break


def _with_unescaped(spelling: str) -> list[str]:
    """The recorder parses a tool call's arguments, so it may meet a secret with fewer escapes than were sent."""
    texts = [spelling]
    with suppress(ValueError):
        for _ in range(2):
            texts.append(json.loads(f'"{texts[-1]}"'))
    return texts


def _spellings(value: str) -> list[bytes]:
    """The value as it is, and as JSON, Python's `repr` or a URL would have it."""
    in_json = [json.dumps(value, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False)]
    in_json.append(in_json[0].replace("/", "\\/"))
    in_json += [json.dumps(text, ensure_ascii=False)[1:-1] for text in in_json]
    raw = value.encode(errors="surrogatepass")
    texts = dict.fromkeys([value, *in_json, repr(value)[1:-1], quote(raw), quote(raw, safe=""), quote_plus(raw)])
    return [spelling for text in texts if len(spelling := text.encode(errors="surrogatepass")) <= _LONGEST]


def _fingerprint(token: str, name: str, secret: bytes) -> Fingerprint:
    digest = _digest(token, secret)
    middle = secret[len(secret) // 2 :][:_HINT_BYTES]
    return Fingerprint(name, len(secret), digest, int.from_bytes(middle) ^ _hint_key(token, digest))


def _digest(token: str, content: bytes) -> str:
    return hmac.digest(token.encode(), content, "sha256")[:16].hex()


def _hint_key(token: str, digest: str) -> int:
    return int.from_bytes(hmac.digest(token.encode(), b"hint " + digest.encode(), "sha256")[:_HINT_BYTES])
