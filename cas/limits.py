"""Limits on input. `docs/limits.md` lists these and each feature's own, and a test checks that it agrees with them."""

from cas.errors import TooLarge

MIB = 1 << 20

JSON_BODY_BYTES = 256 * MIB
URL_BYTES = 8_190  # The most that gunicorn allows. Any name fits, even with each byte escaped.
RECORD_BYTES = 128 * MIB
NESTING = 200
BATCH_OBJECTS = 50_000
BATCH_RECORD_BYTES = 256 * MIB
TREE_DEPTH = 1_000
TREE_ENTRIES = 5_000_000
NAME_CHARACTERS = 200
MEDIA_TYPE_CHARACTERS = 255
TRANSCRIPT_BYTES = 1024 * MIB
SUBAGENT_DEPTH = 50
PAYLOAD_BYTES = 4096 * MIB
LINE_CHARACTERS = 2_048
TEXT_CHARACTERS = 100_000
PAGE_ITEMS = 5_000
BATCH_ARTIFACTS = 50
REPAIR_OBJECTS = 200
STALL_SECONDS = 120
FAILED_LOGINS = 10
LOCKOUT_MINUTES = 15


def check(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise TooLarge("LIMIT_EXCEEDED", f"{what}: {amount:,} is over the limit of {limit:,}.", limit=limit)
