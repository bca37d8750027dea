"""The steps of an ATIF trajectory, from a run's turns. Each turn is read only for what it adds."""

import json
from typing import Any

from cas.blobs import ObjectSource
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


class Steps:
    def __init__(self, source: ObjectSource) -> None:
        self.steps: list[Json] = []
        self.tools: dict[str, Json] = {}
        self._source = source
        self._settings = PayloadReader(source)  # Kept, since they seldom change.
        self._system: Any = None
        self._position = 0  # How much of the transcript the steps cover.
        self._calls: list[tuple[Json, str]] = []  # The unanswered calls of the latest agent step, with their ids.
        self._agent_step: Json | None = None
        # The transcript repeats the latest turn's reply and results, which its step already has.
        self._expects_reply = False
        self._expected_results: list[tuple[Any, Any]] = []

    def add_turn(self, row: Turn, past: PastTurn) -> Json:
        """Add what led up to the turn, and then the turn's own step, which is returned."""
        settings = self._settings_of(past)
        gained = self._gained(past.before)
        history = self._add_cut(row.messages_dropped, past.before, gained) if row.messages_dropped else []
        system = settings.get("system") or settings.get("instructions")
        if system and (history or system != self._system):
            self._add("system", message=parts.content_of(system, self._source))
        self._system = system
        self._add_messages(history if row.messages_dropped else gained, new=gained if history else None)
        for tool in dialects.mappings(settings.get("tools")):
            self.tools.setdefault(parts.as_text(tool), tool)
        return self._add_own_step(row, past, settings)

    def add_rest(self, state: PastState) -> None:
        """What the run's last state holds beyond its turns."""
        self._add_messages(self._gained(state))

    def _add_cut(self, dropped: int, state: PastState, gained: list[Any]) -> list[Any]:
        """Mark that the history lost messages. If most are gone, return it, to be written out anew.

        Doing that for each small cut would make the file quadratic.
        """
        is_replaced = Lists(self._source).length(state.record.history) <= 2 * dropped + len(gained)
        history = state.history if is_replaced else []
        kept = {parts.as_text(message) for message in history}
        self._add_messages([message for message in gained if parts.as_text(message) not in kept])
        kind, boundary = ("compaction", "replace") if is_replaced else ("pruning", "truncate")
        text = f"The model's context lost {dropped:,} of its messages."
        self._add("system", message=text, extra={"context_management": {"type": kind, "boundary": boundary}})
        self._expects_reply, self._expected_results, self._agent_step = False, [], None
        return history

    def _add_own_step(self, row: Turn, past: PastTurn, settings: Json) -> Json:
        reply, body = past.model_result, mapping(past.model_result)
        step = self._add_reply([] if reply is None else dialects.reply_messages(reply))
        model, effort, count = (
            body.get("model") or settings.get("model"),
            body.get("reasoning_effort"),
            body.get("llm_call_count"),
        )
        step |= parts.present(
            timestamp=row.started_at.isoformat() if row.started_at else None,
            model_name=model if isinstance(model, str) else None,
            reasoning_effort=effort if isinstance(effort, str | float) else None,
            metrics=parts.metrics_of(reply),
        )
        if type(count) is int and (count > 0 or (count == 0 and not step.keys() & {"metrics", "reasoning_content"})):
            step["llm_call_count"] = count
        step["extra"] = mapping(body.get("extra")) | {
            "turn": row.turn,
            "step": row.step.digest,
            "workspace": row.workspace.digest,
        }
        for result in past.tool_results:
            call = mapping(result.call)
            if UNMATCHED not in call and not any(known["id"] == call.get("id") for known, _ in self._calls):
                self._add_call(step, {"id": None} | call)  # The runner made the call out of the reply's text.
            self._add_result(call, result.content, is_error=result.is_error)
        self._expects_reply = reply is not None
        self._expected_results = [(mapping(result.call).get("id"), result.content) for result in past.tool_results]
        return step

    def _add_messages(self, messages: list[Any], new: list[Any] | None = None) -> None:
        """With `new`, any other message is a repeat of an earlier step."""
        for group in dialects.grouped(messages):
            if not dialects.is_from_model(group[0]):
                if (step := self._add_input(group[0])) and new is not None and group[0] not in new:
                    step["is_copied_context"] = True
            elif self._expects_reply:
                self._expects_reply = False
            else:
                self._add_reply(group)["is_copied_context"] = True  # No turn of this run said it.

    def _add_input(self, message: Any) -> Json | None:
        content = message.get("content", message) if isinstance(message, dict) else message
        results = dialects.results_in(message)
        for call_id, result, is_error in results:
            if not self._was_expected(call_id):
                self._add_result({"id": call_id}, result, is_error=is_error)
        if not results and (None, content) in self._expected_results:
            self._expected_results.remove((None, content))
            return None
        role, text = dialects.role_of(message), parts.content_of(content, self._source)
        if results and (role != "user" or not text):
            return None
        return self._add("system" if role in ("system", "developer") else "user", message=text)

    def _was_expected(self, call_id: Any) -> bool:
        for index, (expected, _content) in enumerate(self._expected_results):
            if call_id in (None, expected):
                del self._expected_results[index]
                return True
        return False

    def _add_reply(self, messages: list[Any]) -> Json:
        self._agent_step = step = self._add("agent", **parts.spoken(messages, self._source))
        self._calls, self._expected_results = [], []
        for message in messages:
            for call in dialects.calls_in(message):
                self._add_call(step, dialects.normal_call(call))
        return step

    def _add_call(self, step: Json, call: Json) -> None:
        calls = step.setdefault("tool_calls", [])
        calls.append(parts.tool_call(call, f"call_{step['step_id']}_{len(calls)}"))
        self._calls.append((call, calls[-1]["tool_call_id"]))

    def _add_result(self, call: Json, content: Any, *, is_error: bool) -> None:
        fitting = (index for index, (known, _) in enumerate(self._calls) if known["id"] == call.get("id"))
        index = None if UNMATCHED in call else next(fitting, None)
        extra = parts.present(is_error=is_error or None, call_id=call.get("id") if index is None else None)
        result = parts.present(source_call_id=None if index is None else self._calls.pop(index)[1], extra=extra)
        observe(
            self._agent_step or self._add("system", message=""),
            result | {"content": parts.content_of(content, self._source)},
        )

    def _add(self, source: str, **fields: Any) -> Json:
        self.steps.append({"step_id": len(self.steps) + 1, "source": source, **fields})
        return self.steps[-1]

    def _gained(self, state: PastState) -> list[Any]:
        lists, transcript = Lists(self._source), state.record.transcript
        slots, self._position = lists.items(transcript, self._position), lists.length(transcript)
        return state.payloads.load_many(slots)

    def _settings_of(self, past: PastTurn) -> Json:
        """Parts of the request, read without its messages."""
        request = records.read_kind(self._source, past.context.model_context, kinds.ModelContextSnapshot).input
        node = _node(self._source, request)
        if node and node.kind == "PayloadList":
            return {}
        if node and node.kind == "PayloadMap" and "entries" in node.value:
            slots = {json.loads(key): slot for key, slot in node.value["entries"]}
            return {key: self._settings.load(slots[key]) for key in _SETTINGS if key in slots}
        return mapping(past.model_input)


def observe(step: Json, result: Json) -> None:
    step.setdefault("observation", {"results": []})["results"].append(result)


def _node(source: ObjectSource, slot: Any) -> records.Record | None:
    return records.read(source, ref) if (ref := slot_ref(slot)) and ref.is_record else None
