"""Reading many turns, each together with the turn before it."""

from cas.models import Project
from cas.references import StateRef
from versioning.cached_objects import CachedObjects
from versioning.diffs.lists import Lists
from versioning.diffs.turn_content import TurnContent
from versioning.runs.turn_reader import PastTurn

_TURNS_BETWEEN_RESETS = 128
_KEPT_TURNS = 4  # Several, because the turns of runs that were recorded at the same time alternate.


class TurnPairReader:
    """Caches records, since neighbouring turns share many. It starts afresh now and then, to bound its memory."""

    _recent: dict[StateRef, TurnContent]
    _turns_read: int

    def __init__(self, project: Project) -> None:
        self._project = project
        self._reset()

    def read(self, step: StateRef) -> tuple[TurnContent, TurnContent | None]:
        """A turn, and the one before it in its run. Only the last few turns' payloads are kept: they may be large."""
        if self._turns_read > _TURNS_BETWEEN_RESETS:
            self._reset()
        self._turns_read += 1
        turn = TurnContent(PastTurn(self.source, step), self._lists)
        parent, previous = turn.past.step.parent, None
        if parent and turn.past.step.turn:
            previous = self._recent.pop(parent, None) or TurnContent(PastTurn(self.source, parent), self._lists)
        self._recent = dict([*self._recent.items(), (step, turn)][-_KEPT_TURNS:])
        return turn, previous

    def _reset(self) -> None:
        self.source = CachedObjects(self._project)
        self._lists = Lists(self.source)
        self._recent = {}
        self._turns_read = 0
