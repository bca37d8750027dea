"""A run as a file describes it, whatever the file's format."""

import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from cas import limits
from versioning.conversations import dialects
from versioning.conversations.dialects import Json
from versioning.records.jsontext import printable
from versioning.runs.turn_reader import ToolResult

# Marks the stand-in call of a result that answers none of its turn's calls.
UNMATCHED = "unmatched"


class Score(NamedTuple):
    name: str
    score: float
    evaluator: str = "imported"
    rationale: str = ""
    turn: int | None = None


@dataclass(eq=False)
class SourceTurn:
    lead: list[Any]  # What the history gained since the last turn's `said`, or all of it if `is_fresh`.
    is_fresh: bool
    reply: Any
    said: list[Any]  # The reply and its results, as messages.
    started_at: datetime | None
    results: list[ToolResult] = field(default_factory=list)
    children: list["SourceRun"] = field(default_factory=list)


@dataclass(eq=False)
class SourceRun:
    """A reader fills one in the order of its file, and then calls `settle`."""

    format: str
    agent: str = ""
    session: str = ""
    settings: Json = field(default_factory=dict)  # Each request, but for its messages.
    history_key: str = "messages"
    details: Json = field(default_factory=dict)  # What else the source says of the run.
    opening: list[Any] = field(default_factory=list)  # Messages before the first turn that no turn saw.
    turns: list[SourceTurn] = field(default_factory=list)
    children: list["SourceRun"] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    unscored: list[str] = field(default_factory=list)
    times: list[datetime] = field(default_factory=list)
    tokens: tuple[int, int] = (0, 0)  # In and out, where the source counts only for the whole run.
    _lead: list[Any] = field(default_factory=list)
    _is_fresh: bool = False
    _unanswered: list[Json] = field(default_factory=list)

    def add_input(self, message: Any) -> None:
        self._lead.append(message)

    def add_reply(self, reply: Any, messages: list[Any], started_at: datetime | None) -> None:
        self.turns.append(SourceTurn(self._lead, self._is_fresh, reply, list(messages), started_at))
        self._lead, self._is_fresh = [], False
        self._unanswered = [dialects.normal_call(call) for message in messages for call in dialects.calls_in(message)]

    def add_results(self, message: Any, results: list[tuple[Any, Any, bool]]) -> None:
        """A message that answers the latest reply. Where ids repeat or are absent, calls are answered in order."""
        self._lead.append(message)
        if not self.turns:
            return
        self.settle()
        for call_id, content, is_error in results:
            fitting = (index for index, call in enumerate(self._unanswered) if call_id in (None, call["id"]))
            if (index := next(fitting, None)) is None:
                self.add_observation(content, call_id, is_error=is_error)
            else:
                self.turns[-1].results.append(ToolResult(self._unanswered.pop(index), content, is_error))

    def add_observation(self, content: Any, call_id: Any = None, *, is_error: bool = False) -> None:
        call = {"id": call_id, "name": "observation", "args": {}, UNMATCHED: True}
        self.turns[-1].results.append(ToolResult(call, content, is_error))

    def add_time(self, value: Any) -> datetime | None:
        """ISO 8601, taken as UTC if it names no zone, or Unix time in seconds or milliseconds."""
        try:
            if type(value) in (int, float) and value > 0:
                found = datetime.fromtimestamp(value / 1000 if value > 1e11 else value, UTC)
            else:
                found = datetime.fromisoformat(value)
                found = found.astimezone(UTC) if found.tzinfo else found.replace(tzinfo=UTC)
        except (TypeError, ValueError, OverflowError, OSError):
            return None
        self.times.append(found)
        return found

    def add_rewards(self, holder: Json) -> None:
        named: Json = {key: holder.get(key) for key in ("reward", "score")} | dialects.mapping(holder.get("rewards"))
        self.scores += [Score(name_of(name), float(value)) for name, value in named.items() if self.counts(name, value)]

    def counts(self, name: Any, value: Any) -> bool:
        """Whether this is a score. One that has a name and a value, but is no finite number, goes into `unscored`."""
        if not name_of(name) or value in (None, ""):
            return False
        if is_unusable := dialects.number_of(value) is None:
            self.unscored.append(name_of(name))
        return not is_unusable

    def forget(self) -> None:
        """From here on, the model sees nothing of what was said so far."""
        self.settle()
        self._is_fresh = True

    def settle(self) -> None:
        """Messages that no reply follows go with the turn before them."""
        (self.turns[-1].said if self.turns else self.opening).extend(self._lead)
        self._lead = []


def name_of(value: Any) -> str:
    """Text from a file, made fit to be the name of an agent, a session or a score."""
    words = re.sub(r"[\x00-\x1f]", " ", value).split() if isinstance(value, str) else []
    return printable(" ".join(words))[: limits.NAME_CHARACTERS].strip()
