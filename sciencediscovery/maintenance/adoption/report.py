"""What an adoption did."""

import msgspec


class Fault(msgspec.Struct):
    subject: str  # A digest, a ref's name or a run's id.
    code: str
    detail: str


class Adopted(msgspec.Struct):
    objects: int = 0  # Reached from refs, and re-hashed.
    ref_moves: int = 0  # This and the next three count only what is new.
    runs: list[str] = []
    pinned: int = 0
    legacy: int = 0
    damaged: list[Fault] = []
    not_read: list[str] = []
