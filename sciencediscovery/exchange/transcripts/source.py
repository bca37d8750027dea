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

# A result that answers none of its turn's calls gets a made-up call, which has this key.
UNMATCHED = "unmatched"


class Score(NamedTuple):
    name: str
    score: float
    evaluator: str = "imported"
    rationale: str = ""
    turn: int | None = None


@dataclass(eq=False)
class SourceTurn:
    # The messages between the last turn's `outputs` and this reply. With `replaces_history`, the whole history.
    inputs: list[Any]
    replaces_history: bool
    reply: Any
    outputs: list[Any]  # The reply and its results, as messages.
    started_at: datetime | None
    results: list[ToolResult] = field(default_factory=list)
    children: list["SourceRun"] = field(default_factory=list)


@dataclass(eq=False)
class SourceRun:
    """A reader adds the file's messages in order, and calls `flush_pending` at the end."""

    format: str
    agent: str = ""
    session: str = ""
    settings: Json = field(default_factory=dict)  # The fields of each request, other than its messages.
    history_key: str = "messages"  # The field of a request that holds its messages.
    details: Json = field(default_factory=dict)  # What else the source says of the run.
    opening: list[Any] = field(default_factory=list)  # Messages before the first turn that are not in its input.
    turns: list[SourceTurn] = field(default_factory=list)
    children: list["SourceRun"] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    unusable_scores: list[str] = field(default_factory=list)  # The names of scores that are not finite numbers.
    times: list[datetime] = field(default_factory=list)
    tokens: tuple[int, int] = (0, 0)  # Input and output, if the source gives only totals for the whole run.
    _pending: list[Any] = field(default_factory=list)  # Messages that belong to no turn yet.
    _replaces_history: bool = False
    _unanswered: list[Json] = field(default_factory=list)  # The latest reply's calls that have no result yet.

    def add_input(self, message: Any) -> None:
        self._pending.append(message)

    def add_reply(self, reply: Any, messages: list[Any], started_at: datetime | None) -> None:
        self.turns.append(SourceTurn(self._pending, self._replaces_history, reply, list(messages), started_at))
        self._pending, self._replaces_history = [], False
        self._unanswered = [dialects.normal_call(call) for message in messages for call in dialects.calls_in(message)]

    def add_results(self, message: Any, results: list[tuple[Any, Any, bool]]) -> None:
        """Add a message that answers the latest reply. Each result is a call's id, its content and whether it failed.

        Where ids repeat or are absent, the calls are answered in order.
        """
        self._pending.append(message)
        if not self.turns:
            return
        self.flush_pending()
        for call_id, content, is_error in results:
            matches = (index for index, call in enumerate(self._unanswered) if call_id in (None, call["id"]))
            index = next(matches, None)
            if index is None:
                self.add_observation(content, call_id, is_error=is_error)
            else:
                self.turns[-1].results.append(ToolResult(self._unanswered.pop(index), content, is_error))

    def add_observation(self, content: Any, call_id: Any = None, *, is_error: bool = False) -> None:
        call = {"id": call_id, "name": "observation", "args": {}, UNMATCHED: True}
        self.turns[-1].results.append(ToolResult(call, content, is_error))

    def add_time(self, value: Any) -> datetime | None:
        """Parse a time and add it to `times`. Returns None if `value` is not a time.

        It may be ISO 8601, taken as UTC if it names no zone, or Unix time in seconds or milliseconds.
        """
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
        for name, value in named.items():
            if self.accepts_score(name, value):
                self.scores.append(Score(name_of(name), float(value)))

    def accepts_score(self, name: Any, value: Any) -> bool:
        """Whether this is a usable score. A named value that is not a finite number is noted in `unusable_scores`."""
        if not name_of(name) or value in (None, ""):
            return False
        if dialects.number_of(value) is None:
            self.unusable_scores.append(name_of(name))
            return False
        return True

    def clear_history(self) -> None:
        """From here on, the model sees nothing of what was said so far."""
        self.flush_pending()
        self._replaces_history = True

    def flush_pending(self) -> None:
        """Add the pending messages to the end of the latest turn, or to `opening` if there is no turn yet."""
        if self.turns:
            self.turns[-1].outputs.extend(self._pending)
        else:
            self.opening.extend(self._pending)
        self._pending = []


def name_of(value: Any) -> str:
    """Clean up text from a file for use as the name of an agent, a session or a score."""
    words = re.sub(r"[\x00-\x1f]", " ", value).split() if isinstance(value, str) else []
    return printable(" ".join(words))[: limits.NAME_CHARACTERS].strip()
