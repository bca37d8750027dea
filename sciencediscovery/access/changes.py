"""What all changes of access share: who makes one, its transaction, and its entry in the operators' log."""

import secrets
from base64 import urlsafe_b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from django.contrib.auth.models import User
from django.db import transaction

from cas.errors import Conflict
from cas.models import Installation, OperatorLogEntry, Project

_SHOWN_DETAILS = ("purpose", "role", "was", "admin", "operator", "active", "reason")


@dataclass(frozen=True)
class Actor:
    """Who asks for a change: a user in the browser, or with no `user`, whoever can open the store itself.

    A browser may send one form several times. Each of those requests has the same `key`, so that only the first
    changes anything, and the same `seed`, so that each can show the new token or password. The seed is never stored.
    Without one, a new secret is drawn at random.
    """

    user: User | None = None
    key: str = ""
    seed: bytes = field(default=b"", repr=False)

    @property
    def name(self) -> str:
        return self.user.username if self.user else "local"

    def new_token(self) -> str:
        bits = self.seed or secrets.token_bytes(36)
        return f"sdt_{bits[:4].hex()}_{bits[4:36].hex()}"

    def new_password(self) -> str:
        return urlsafe_b64encode(self.seed[:15] or secrets.token_bytes(15)).decode()

    def earlier_entry(self) -> OperatorLogEntry | None:
        """The first log entry that an earlier sending of the same form wrote."""
        return OperatorLogEntry.objects.filter(key=self.key).order_by("pk").first() if self.key else None

    def log(self, action: str, subject: str, project: Project | None = None, **details: Any) -> None:
        """Operators see every entry. The maintainers of `project` see this one too."""
        OperatorLogEntry.objects.create(
            key=self.key,
            action=action,
            actor=self.name,
            project_name=project.name if project else "",
            subject=subject,
            details=details,
        )


LOCAL = Actor()


@contextmanager
def changing_access(by: Actor) -> Iterator[None]:
    """A transaction in which no other change of access runs, so that nobody makes a token while losing their role."""
    with transaction.atomic():
        Installation.objects.select_for_update().get()
        if by.earlier_entry():
            raise Conflict("FORM_REPEATED", "This form was sent before, so nothing more was changed.")
        yield


def describe_access_change(entry: OperatorLogEntry) -> str:
    """Its details as text, such as `role: reader, was: writer`. Other kinds of entry give an empty text."""
    words = {True: "yes", False: "no"}
    shown = [name for name in _SHOWN_DETAILS if entry.details.get(name, "") != ""]
    return ", ".join(f"{name}: {words.get(entry.details[name], entry.details[name])}" for name in shown)
