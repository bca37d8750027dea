"""Reading many turns, each together with the turn before it."""

from cas import limits
from cas.memory import Budget
from cas.models import Project
from cas.references import StateRef
from versioning.cached_objects import CachedObjects
from versioning.diffs.lists import Lists
from versioning.diffs.turn_content import TurnContent
from versioning.payloads.reader import PayloadReader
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
        self.forget_large()
        turn = self._content(step)
        parent, previous = turn.past.step.parent, None
        if parent and turn.past.step.turn:
            previous = self._recent.pop(parent, None) or self._content(parent)
        self._recent = dict([*self._recent.items(), (step, turn)][-_KEPT_TURNS:])
        return turn, previous

    def unloaded_if_large(self, turn: TurnContent) -> TurnContent:
        """The same turn. Drop `turn` for it, so that two large turns are not in memory together."""
        return self._content(turn.past.ref) if _is_large(turn) else turn

    def forget_large(self) -> None:
        self._recent = {step: turn for step, turn in self._recent.items() if not _is_large(turn)}

    def _content(self, step: StateRef) -> TurnContent:
        payloads = PayloadReader(self.source, Budget("A turn"))
        return TurnContent(PastTurn(self.source, step, payloads), self._lists)

    def _reset(self) -> None:
        self.source = CachedObjects(self._project)
        self._lists = Lists(self.source)
        self._recent = {}
        self._turns_read = 0


def _is_large(turn: TurnContent) -> bool:
    return turn.past.payloads.size > limits.SMALL_MEMORY // _KEPT_TURNS
