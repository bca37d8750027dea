"""One try at a turn, from its rooted input until it is committed or has failed."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from cas.errors import Conflict, Invalid
from cas.references import StateRef
from versioning.conversations import dialects
from versioning.conversations.transcript import Transcript
from versioning.payloads.values import plain
from versioning.payloads.writer import NewSlot, PayloadWriter
from versioning.records import kinds


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


class _Result(NamedTuple):
    call: dict[str, Any]
    content: Any
    is_error: bool
    slot: NewSlot


class Actions(NamedTuple):
    actions: list[StateRef]
    observations: list[StateRef]
    messages: list[Any]


@dataclass
class Attempt:
    """Values are copied as they are given, so the caller may change them afterwards."""

    payloads: PayloadWriter
    ref: StateRef
    context: kinds.ContextAssemblyRecord
    history: NewSlot
    transcript: Transcript
    events: dict[str, list[NewSlot]] = field(default_factory=dict)
    children: list[StateRef] = field(default_factory=list)
    replayed: list[Any] | None = None  # For an imported turn, its reply and results in the source's own words.
    finished_at: str | None = None  # When a replayed turn ended, if that is known.
    _reply: NewSlot | None = None
    _messages: list[Any] = field(default_factory=list)
    _results: list[_Result] = field(default_factory=list)

    def set_reply(self, reply: Any) -> None:
        if self._reply is not None:
            raise Conflict(
                "REPLY_RECORDED", "This turn has a reply. Call `turn.retry()` before asking the model again."
            )
        reply = plain(reply, "reply")
        self._reply = self.payloads.embed(reply)
        self._messages = dialects.reply_messages(reply)

    def add_result(self, call: dict[str, Any], content: Any, *, is_error: bool) -> None:
        content = plain(content, f"the result of {call['name']!r}")
        self._results.append(_Result(call, content, is_error, self.payloads.embed(content)))

    def add_event(self, stream: str, event: dict[str, Any]) -> None:
        self.events.setdefault(stream, []).append(self.payloads.embed(plain(event, "event")))

    def actions(self, observed: int) -> Actions:
        """The reply, then the results in the order of its calls. The run has had `observed` results before."""
        done = Actions([], [], list(self._messages))
        if self._reply is not None:
            done.actions.append(self.payloads.put_kind(kinds.ModelAction(self.context.model_context, self._reply)))
        results = self._in_call_order()
        for sequence, result in enumerate(results, observed):
            call = self.payloads.put_plain(result.call)[0]
            done.observations.append(
                self.payloads.put_kind(kinds.ToolObservation(call, result.slot, result.is_error, sequence))
            )
            done.actions.append(
                self.payloads.put_kind(
                    kinds.ToolAction(call, kinds.ToolOutcome(result.slot, result.is_error), done.observations[-1])
                )
            )
        if self.replayed is not None:
            return done._replace(messages=self.replayed)
        done.messages.extend(dialects.result_messages(self._messages, [result[:3] for result in results]))
        return done

    def segments(self, ends: dict[str, int]) -> list[kinds.SegmentRange]:
        return [
            kinds.SegmentRange(
                stream,
                ends.get(stream, 0),
                ends.get(stream, 0) + len(events),
                self.payloads.put_kind(kinds.EventSegment(stream, list(events))),
            )
            for stream, events in self.events.items()
        ]

    def _in_call_order(self) -> list[_Result]:
        if len(self._results) <= 1:
            return self._results
        asked = [dialects.normal_call(call) for message in self._messages for call in dialects.calls_in(message)]
        ids = [call["id"] for call in asked]

        def position(result: _Result) -> int:
            if result.call in asked:  # Models do repeat ids.
                return asked.index(result.call)
            return ids.index(result.call["id"]) if result.call["id"] in ids else len(ids)

        return sorted(self._results, key=position)


def normal_call(call: Any) -> dict[str, Any]:
    if not isinstance(call := plain(call, "call"), dict):
        raise Invalid(
            "INVALID_TOOL_CALL", 'A tool call is {"id", "name", "args"}, or an OpenAI or Anthropic tool call.'
        )
    return dialects.normal_call(call)
