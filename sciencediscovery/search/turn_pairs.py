"""Reading many turns, each together with the turn before it."""

from cas.models import Project
from cas.references import StateRef
from versioning.cached_objects import CachedObjects
from versioning.diffs.lists import Lists
from versioning.diffs.turn_content import TurnContent
from versioning.runs.turn_reader import PastTurn

_REMEMBERED_TURNS = 128


class Turns:
    """Keeps the records that it has read lately, since neighbouring turns share many."""

    _last: dict[StateRef, TurnContent]
    _count: int

    def __init__(self, project: Project) -> None:
        self._project = project
        self._forget()

    def read(self, step: StateRef) -> tuple[TurnContent, TurnContent | None]:
        """A turn, and the one before it in its run. Payloads are kept for no other turn, since they may be large."""
        if self._count > _REMEMBERED_TURNS:
            self._forget()
        self._count += 1
        turn = TurnContent(PastTurn(self.source, step), self._lists)
        parent, previous = turn.past.step.parent, None
        if parent and turn.past.step.turn:
            previous = self._last.pop(parent, None) or TurnContent(PastTurn(self.source, parent), self._lists)
        self._last = dict([*self._last.items(), (step, turn)][-4:])
        return turn, previous

    def _forget(self) -> None:
        self.source = CachedObjects(self._project)
        self._lists = Lists(self.source)
        self._last = {}
        self._count = 0
