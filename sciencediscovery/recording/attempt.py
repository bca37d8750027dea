"""One try at a turn, from when its input is stored until it is committed or has failed."""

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
    """What an attempt did: its action and observation records, and the messages that it adds to the transcript."""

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
    replayed: list[Any] | None = None  # For an imported turn: its reply and results, as the source's own messages.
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
        if tools := dialects.mapping(reply).get("tools"):  # OpenAI's Responses API repeats the request's, with logins.
            reply["tools"] = self.payloads.masker.mask_settings(tools, "reply")
        self._reply = self.payloads.embed(reply)
        self._messages = dialects.reply_messages(reply)

    def add_result(self, call: dict[str, Any], content: Any, *, is_error: bool) -> None:
        content = plain(content, f"the result of {call['name']!r}")
        self._results.append(_Result(call, content, is_error, self.payloads.embed(content)))

    def add_event(self, stream: str, event: dict[str, Any]) -> None:
        self.events.setdefault(stream, []).append(self.payloads.embed(plain(event, "event")))

    def actions(self, observed: int) -> Actions:
        """Record the reply, then the results in the order of its calls. `observed` counts the run's earlier results."""
        done = Actions([], [], list(self._messages))
        if self._reply is not None:
            done.actions.append(self.payloads.put_kind(kinds.ModelAction(self.context.model_context, self._reply)))
        results = self._in_call_order()
        for sequence, result in enumerate(results, observed):
            call = self.payloads.put_plain(result.call)[0]
            observation = self.payloads.put_kind(kinds.ToolObservation(call, result.slot, result.is_error, sequence))
            outcome = kinds.ToolOutcome(result.slot, result.is_error)
            done.observations.append(observation)
            done.actions.append(self.payloads.put_kind(kinds.ToolAction(call, outcome, observation)))
        if self.replayed is not None:
            return done._replace(messages=self.replayed)
        answers = [(result.call, result.content, result.is_error) for result in results]
        done.messages.extend(dialects.result_messages(self._messages, answers))
        return done

    def segments(self, ends: dict[str, int]) -> list[kinds.SegmentRange]:
        """Record each stream's events. `ends` says how many events each stream had before this turn."""
        segments = []
        for stream, events in self.events.items():
            start = ends.get(stream, 0)
            segment = self.payloads.put_kind(kinds.EventSegment(stream, list(events)))
            segments.append(kinds.SegmentRange(stream, start, start + len(events), segment))
        return segments

    def _in_call_order(self) -> list[_Result]:
        if len(self._results) <= 1:
            return self._results
        asked = [dialects.normal_call(call) for message in self._messages for call in dialects.calls_in(message)]
        ids = [call["id"] for call in asked]

        def position(result: _Result) -> int:
            if result.call in asked:  # Match the whole call first, since models do repeat ids.
                return asked.index(result.call)
            return ids.index(result.call["id"]) if result.call["id"] in ids else len(ids)

        return sorted(self._results, key=position)


def normal_call(call: Any) -> dict[str, Any]:
    call = plain(call, "call")
    if not isinstance(call, dict):
        raise Invalid(
            "INVALID_TOOL_CALL", 'A tool call is {"id", "name", "args"}, or an OpenAI or Anthropic tool call.'
        )
    return dialects.normal_call(call)
