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
COMPARED_TREE_BYTES = 4096 * MIB
NAME_CHARACTERS = 200
MEDIA_TYPE_CHARACTERS = 255
TRANSCRIPT_BYTES = 256 * MIB
SUBAGENT_DEPTH = 50
LINE_CHARACTERS = 2_048
TEXT_CHARACTERS = 100_000
PAGE_ITEMS = 5_000
BATCH_ARTIFACTS = 50
REPAIR_OBJECTS = 200
HEADER_SECONDS = 20
STALL_SECONDS = 120
STALL_BYTES = 4_096  # A transfer has stalled if it moves less than this in STALL_SECONDS.
FAILED_LOGINS = 10
LOCKOUT_MINUTES = 15

# Estimates of memory: see `cas.memory`. Work on a value makes a few copies of it, and a process must fit in 2 GB.
VALUE_MEMORY = 320 * MIB
RECORD_MEMORY = 900 * MIB  # A record is not copied, and the tree of a folder of 390,000 files takes this much.
PAGE_MEMORY = 64 * MIB
SMALL_MEMORY = 24 * MIB
BUSY_SECONDS = 20


def check(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise TooLarge("LIMIT_EXCEEDED", f"{what}: {amount:,} is over the limit of {limit:,}.", limit=limit)
