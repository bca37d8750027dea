"""The steps of an ATIF trajectory, from a run's turns. Each turn is read only for what it adds."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cas.blobs import Blob, ObjectSource
from cas.memory import Budget
from cas.references import Ref
from sciencediscovery.exchange.transcripts import atif_parts as parts
from sciencediscovery.exchange.transcripts.source import UNMATCHED
from versioning import records
from versioning.conversations import dialects
from versioning.conversations.dialects import Json, mapping
from versioning.diffs.lists import Lists
from versioning.models import Turn
from versioning.payloads.reader import PayloadReader, slot_ref
from versioning.records import kinds
from versioning.runs.turn_reader import PastState, PastTurn

_SETTINGS = ("model", "system", "instructions", "tools")


class _Media(NamedTuple):
    """Stored images and sounds. The document has a copy in base64 for each use, and each is paid for."""

    source: ObjectSource
    budget: Budget

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        self.budget.spend(3 * sum(ref.size for ref in refs))
        return self.source.fetch(refs)


class StepBuilder:
    """Give it a run's turns in order. `steps` and `tools` then hold the trajectory's steps and tool definitions."""

    def __init__(self, source: ObjectSource, budget: Budget) -> None:
        self.steps: list[Json] = []
        self.tools: dict[str, Json] = {}
        self._source = source
        self._budget = budget
        self._media = _Media(source, budget)
        self._settings: dict[str, tuple[Any, Any]] = {}  # The latest slot and value of each.
        self._system: Any = None
        self._covered = 0  # How many messages of the transcript the steps cover.
        self._unanswered: list[tuple[Json, str]] = []  # The latest agent step's open calls, with their ATIF ids.
        self._agent_step: Json | None = None
        # The next messages of the transcript will be the latest turn's reply and results. Its step has them already,
        # so we skip them when they come.
        self._expects_reply = False
        self._expected_results: list[tuple[Any, Any]] = []

    def add_turn(self, row: Turn, past: PastTurn) -> Json:
        """Add what led up to the turn, and then the turn's own step, which is returned."""
        settings = self._settings_of(past)
        gained = self._new_messages(past.before)
        new_history = []
        if row.messages_dropped:
            new_history = self._add_compaction(row.messages_dropped, past.before, gained)
        system = settings.get("system") or settings.get("instructions")
        if system and (new_history or system != self._system):
            self._add_step("system", message=parts.content_of(system, self._media))
        self._system = system
        if row.messages_dropped:
            self._add_messages(new_history, new=gained)
        else:
            self._add_messages(gained)
        for tool in dialects.mappings(settings.get("tools")):
            self.tools.setdefault(parts.as_text(tool), tool)
        return self._add_turn_step(row, past, settings)

    def add_rest(self, state: PastState) -> None:
        """Add the messages in the run's last state that no step covers yet."""
        self._add_messages(self._new_messages(state))

    def _add_compaction(self, dropped: int, state: PastState, gained: list[Any]) -> list[Any]:
        """Add a step that says that the history lost `dropped` messages.

        If it lost a large share, this returns the remaining history, which the caller writes out again. Otherwise it
        returns nothing, because repeating the history after every small loss would make the file's size quadratic.
        """
        is_replaced = Lists(self._source).length(state.record.history) <= 2 * dropped + len(gained)
        history = state.history if is_replaced else []
        kept = {parts.as_text(message) for message in history}
        self._add_messages([message for message in gained if parts.as_text(message) not in kept])
        kind, boundary = ("compaction", "replace") if is_replaced else ("pruning", "truncate")
        text = f"The model's context lost {dropped:,} of its messages."
        self._add_step("system", message=text, extra={"context_management": {"type": kind, "boundary": boundary}})
        self._expects_reply, self._expected_results, self._agent_step = False, [], None
        return history

    def _add_turn_step(self, row: Turn, past: PastTurn, settings: Json) -> Json:
        reply, body = past.model_result, mapping(past.model_result)
        step = self._add_reply([] if reply is None else dialects.reply_messages(reply))
        model = body.get("model") or settings.get("model")
        effort, count = body.get("reasoning_effort"), body.get("llm_call_count")
        step |= parts.without_empty(
            timestamp=row.started_at.isoformat() if row.started_at else None,
            model_name=model if isinstance(model, str) else None,
            reasoning_effort=effort if isinstance(effort, str | float) else None,
            metrics=parts.metrics_of(reply),
        )
        # ATIF allows a count of 0 only in a step that shows no sign of a model call.
        lowest_count = 1 if "metrics" in step or "reasoning_content" in step else 0
        if type(count) is int and count >= lowest_count:
            step["llm_call_count"] = count
        step["extra"] = mapping(body.get("extra")) | {
            "turn": row.turn,
            "step": row.step.digest,
            "workspace": row.workspace.digest,
        }
        for result in past.tool_results:
            call = mapping(result.call)
            if UNMATCHED not in call and not any(known["id"] == call.get("id") for known, _ in self._unanswered):
                # The reply has no such call. The runner must have parsed it from the reply's text.
                self._add_call(step, {"id": None} | call)
            self._add_result(call, result.content, is_error=result.is_error)
        self._expects_reply = reply is not None
        self._expected_results = [(mapping(result.call).get("id"), result.content) for result in past.tool_results]
        return step

    def _add_messages(self, messages: list[Any], new: list[Any] | None = None) -> None:
        """If `new` is given, messages that are not in it repeat earlier steps, and are marked as copied context."""
        for group in dialects.grouped(messages):
            if not dialects.is_from_model(group[0]):
                step = self._add_input(group[0])
                if step and new is not None and group[0] not in new:
                    step["is_copied_context"] = True
            elif self._expects_reply:
                self._expects_reply = False
            else:
                self._add_reply(group)["is_copied_context"] = True  # It is not a new turn of this run.

    def _add_input(self, message: Any) -> Json | None:
        """Add a message that is not the model's. Returns its step, or None if it holds only tool results."""
        content = message.get("content", message) if isinstance(message, dict) else message
        results = dialects.results_in(message)
        for call_id, result, is_error in results:
            if not self._take_expected(call_id):
                self._add_result({"id": call_id}, result, is_error=is_error)
        if not results and (None, content) in self._expected_results:
            self._expected_results.remove((None, content))
            return None
        role, text = dialects.role_of(message), parts.content_of(content, self._media)
        if results and (role != "user" or not text):
            return None
        return self._add_step("system" if role in ("system", "developer") else "user", message=text)

    def _take_expected(self, call_id: Any) -> bool:
        """Whether the latest turn's step has this result already. Each of its results matches only once."""
        for index, (expected, _content) in enumerate(self._expected_results):
            if call_id in (None, expected):
                del self._expected_results[index]
                return True
        return False

    def _add_reply(self, messages: list[Any]) -> Json:
        self._agent_step = step = self._add_step("agent", **parts.reply_fields(messages, self._media))
        self._unanswered, self._expected_results = [], []
        for message in messages:
            for call in dialects.calls_in(message):
                self._add_call(step, dialects.normal_call(call, self._budget))
        return step

    def _add_call(self, step: Json, call: Json) -> None:
        calls = step.setdefault("tool_calls", [])
        calls.append(parts.tool_call(call, f"call_{step['step_id']}_{len(calls)}"))
        self._unanswered.append((call, calls[-1]["tool_call_id"]))

    def _add_result(self, call: Json, content: Any, *, is_error: bool) -> None:
        matches = (index for index, (known, _) in enumerate(self._unanswered) if known["id"] == call.get("id"))
        index = None if UNMATCHED in call else next(matches, None)
        if index is None:
            # ATIF's `source_call_id` must name a call of the same step, so any other id goes in `extra`.
            source_call_id, other_id = None, call.get("id")
        else:
            source_call_id, other_id = self._unanswered.pop(index)[1], None
        extra = parts.without_empty(is_error=is_error or None, call_id=other_id)
        result = parts.without_empty(source_call_id=source_call_id, extra=extra)
        step = self._agent_step or self._add_step("system", message="")
        add_observation(step, result | {"content": parts.content_of(content, self._media)})

    def _add_step(self, source: str, **fields: Any) -> Json:
        self.steps.append({"step_id": len(self.steps) + 1, "source": source, **fields})
        return self.steps[-1]

    def _new_messages(self, state: PastState) -> list[Any]:
        """The messages that the transcript has gained since the last call."""
        lists, transcript = Lists(self._source), state.record.transcript
        slots = lists.items(transcript, self._covered)
        self._covered = lists.length(transcript)
        return state.payloads.load_many(slots)

    def _settings_of(self, past: PastTurn) -> Json:
        """The request's model, system prompt and tools. If it is stored in parts, its messages are not read."""
        request = records.read_kind(self._source, past.context.model_context, kinds.ModelContextSnapshot).input
        node = _node(self._source, request)
        if node and node.kind == "PayloadList":
            return {}
        if node and node.kind == "PayloadMap" and "entries" in node.value:
            slots = {json.loads(key): slot for key, slot in node.value["entries"]}
            return {key: self._setting(key, slots[key]) for key in _SETTINGS if key in slots}
        return mapping(PayloadReader(self._source).load(request))

    def _setting(self, key: str, slot: Any) -> Any:
        """Settings seldom differ from turn to turn, so one is read, and paid for, only when it has changed."""
        if key not in self._settings or self._settings[key][0] != slot:
            self._settings[key] = slot, PayloadReader(self._source, self._budget).load(slot)
        return self._settings[key][1]


def add_observation(step: Json, result: Json) -> None:
    step.setdefault("observation", {"results": []})["results"].append(result)


def _node(source: ObjectSource, slot: Any) -> records.Record | None:
    """The top record of a payload that is stored in parts. None for any other payload."""
    ref = slot_ref(slot)
    return records.read(source, ref) if ref and ref.is_record else None
