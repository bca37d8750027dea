"""The content of a turn, for comparing. Times, token counts and provider ids differ on every call, so are left out."""

import hashlib
from functools import cached_property
from typing import Any

import msgspec

from versioning import records
from versioning.conversations import dialects
from versioning.diffs.lists import Lists, Stretch
from versioning.diffs.values import exact
from versioning.payloads.reader import slot_ref
from versioning.records import jsontext, kinds
from versioning.runs.turn_reader import PastTurn

# These keys are dropped from replies, messages, calls and content blocks. Inside a call's arguments or a tool's
# result they are the user's data, and stay.
_PER_CALL = frozenset(
    {"id", "call_id", "tool_call_id", "tool_call_ids", "tool_use_id", "toolCallId", "responseId"}
    | {"signature", "encrypted_content", "created", "created_at", "timestamp", "system_fingerprint"}
    | {"usage", "usage_metadata", "usageMetadata", "response_metadata"}
)
_PER_REQUEST = ("previous_response_id",)


def bare_message(message: Any) -> Any:
    """A message without the fields that differ on every call."""
    if not isinstance(message, dict):
        return message
    bare = _without_ids(message)
    if isinstance(calls := bare.get("tool_calls"), list):
        bare["tool_calls"] = [_without_ids(call) if isinstance(call, dict) else call for call in calls]
    if isinstance(blocks := bare.get("content"), list) and bare.get("role") != "tool":
        bare["content"] = [_without_ids(block) if "type" in dialects.mapping(block) else block for block in blocks]
    return bare


def _without_ids(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in _PER_CALL}


class TurnContent:
    """The parts of a turn that count when it is compared with another."""

    def __init__(self, past: PastTurn, lists: Lists) -> None:
        self.past = past
        self._lists = lists

    @property
    def history(self) -> Any:
        """The slot of the messages that the model was sent."""
        return self.past.after.record.history

    @cached_property
    def request(self) -> tuple[str, dict[str, Any]]:
        """The key under which the request has its messages, and the slots of all else in it."""
        past = self.past
        slot = records.read_kind(past.source, past.step.model_context, kinds.ModelContextSnapshot).input
        if (ref := slot_ref(slot)) and ref == slot_ref(self.history):
            return "", {}
        fields = self._entries(slot)
        if key := dialects.history_key({key: [] for key, item in fields.items() if item == self.history}):
            return key, {name: item for name, item in fields.items() if name not in (key, *_PER_REQUEST)}
        # A request that was not split by the recorder: the original system's, or one without a list of messages.
        whole = past.payloads.load(slot)
        if not isinstance(whole, dict):
            return "", {}
        key = dialects.history_key(whole) or ""
        rest = {name: item for name, item in whole.items() if name not in (key, *_PER_REQUEST)}
        return key, {name: jsontext.dump(msgspec.to_builtins(item)).decode() for name, item in rest.items()}

    @cached_property
    def reply(self) -> list[Any]:
        whole = self.past.model_result
        if whole is None:
            return []
        messages = dialects.reply_messages(_without_ids(whole) if isinstance(whole, dict) else whole)
        others = [choice.get("message") for choice in dialects.mappings(dialects.mapping(whole).get("choices"))[1:]]
        return [bare_message(message) for message in messages + others]

    @cached_property
    def calls(self) -> list[Any]:
        return [bare_message(call) for call in self.past.payloads.load_many(a.call for a in self.past.tool_actions)]

    @cached_property
    def contents(self) -> list[Any]:
        return [result.content for result in self.past.tool_results]

    @property
    def tool_results(self) -> list[dict[str, Any]]:
        return [
            {**dialects.mapping(call), "content": result.content, "is_error": result.is_error}
            for call, result in zip(self.calls, self.past.tool_results, strict=True)
        ]

    def gained(self, previous: "TurnContent | None") -> list[Stretch]:
        """How the messages changed since the turn before, with the new ones loaded."""
        found = self._lists.stretches(previous.history if previous else "[]", self.history)
        return [stretch._replace(added=self.past.payloads.load_many(stretch.added)) for stretch in found]

    def fingerprint(self, gained: list[Stretch]) -> str:
        """A hash for finding where two runs part. If all earlier turns were equal, equal hashes mean equal turns.

        Different hashes almost always mean different turns. But one value can be stored in two ways, so only a full
        comparison proves it.
        """
        parts = [
            [(start, removed, [*map(bare_message, added)]) for start, removed, added in gained],
            self.request,
            self.reply,
            self.calls,
            [(action.result.content, action.result.is_error) for action in self.past.tool_actions],
            self.past.after.record.runtime,
            self.past.workspace,
        ]
        return hashlib.sha256(exact(parts).encode()).hexdigest()[:32]

    def _entries(self, slot: Any) -> dict[str, Any]:
        ref = slot_ref(slot)
        node = records.read(self.past.source, ref) if ref and ref.is_record else None
        try:
            entries = node.value["entries"] if node and node.kind == "PayloadMap" else []
            return {jsontext.parse(key): item for key, item in entries}
        except (KeyError, TypeError, ValueError):
            return {}
