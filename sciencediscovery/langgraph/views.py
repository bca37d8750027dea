"""The view of a checkpoint: its conversation and state as JSON, from which `timeline` makes turns."""

from collections.abc import Callable
from typing import Any, NamedTuple

from langgraph.checkpoint.base import Checkpoint
from langgraph.checkpoint.serde.types import TASKS, _DeltaSnapshot

from sciencediscovery.checkpoints.kinds import LangGraphCheckpoint, Part
from sciencediscovery.langgraph import display
from sciencediscovery.langgraph.display import Json
from sciencediscovery.langgraph.encoding import Encoder
from sciencediscovery.langgraph.reader import CheckpointReader


class CheckpointView(NamedTuple):
    id: str
    messages: list[Json]
    state: Json  # The other channels, without LangGraph's internal ones.
    # Together, these two tell which nodes ran between this checkpoint and its child.
    versions_seen: dict[str, Any]
    sent_to: list[str]  # The nodes that a pending `Send` addresses.
    timestamp: str


# What the first checkpoint of a namespace has for a parent.
EMPTY_VIEW = CheckpointView("", [], {}, {}, [], "")


class _Converted(NamedTuple):
    """A channel's value as JSON, with the parts that tell whether the channel has changed since."""

    value: Any = None
    part: Part | None = None
    item_parts: list[Part] = []  # Only for a list that is long enough for the encoder to track.


class ViewBuilder:
    """Makes the views of one namespace. `encoder` is the one that encodes that namespace's checkpoints."""

    def __init__(self, thread: str, namespace: str, encoder: Encoder) -> None:
        self._thread, self._namespace = thread, namespace
        self._encoder = encoder
        self._converted: dict[str, _Converted] = {}  # By channel, as of the last checkpoint that was encoded.

    def build(
        self,
        reader: CheckpointReader,
        parent: str | None,
        checkpoint: Checkpoint,
        values: dict[str, Any],
        record: LangGraphCheckpoint,
        parent_view: CheckpointView | None = None,
    ) -> CheckpointView:
        """Pass `parent_view` only for the checkpoint that was just encoded. Then only what changed is converted."""
        values = {name: _unwrapped(value) for name, value in values.items()}
        conversation = display.conversation_channel(values, record.replayed)
        state = {}
        for name, part in record.channels:
            if name != conversation and display.is_internal(name):
                continue
            convert = display.message_of if name == conversation else display.as_json
            if parent_view:
                state[name] = self._convert_changes(name, values[name], part, convert)
            else:
                state[name] = _convert_whole(values[name], convert)
        messages = state.pop(conversation, []) if conversation else []
        if conversation and conversation in record.replayed:
            messages = self._delta_messages(reader, parent, conversation, parent_view)

        sends = checkpoint["channel_values"].get(TASKS)
        sent_to = [send.node for send in sends if hasattr(send, "node")] if isinstance(sends, list) else []
        versions_seen = {node: dict(versions) for node, versions in checkpoint["versions_seen"].items()}
        return CheckpointView(checkpoint["id"], messages, state, versions_seen, sent_to, checkpoint["ts"])

    def _convert_changes(self, channel: str, value: Any, part: Part, convert: Callable[[Any], Any]) -> Any:
        old = self._converted.get(channel, _Converted())
        if part == old.part:
            return old.value
        parts = self._encoder.item_parts((channel,)) if type(value) is list else []
        if not parts or len(parts) != len(value):
            new = _Converted(_convert_whole(value, convert), part)
        elif old.item_parts and parts[: len(old.item_parts)] == old.item_parts:  # The list has only grown.
            appended = value[len(old.item_parts) : len(parts)]
            new = _Converted(old.value + _convert_whole(appended, convert), part, parts)
        else:
            known = dict(zip(old.item_parts, old.value, strict=True)) if old.item_parts else {}
            items = [known.get(item_part) or convert(item) for item_part, item in zip(parts, value, strict=False)]
            new = _Converted(items, part, parts)
        self._converted[channel] = new
        return new.value

    def _delta_messages(
        self, reader: CheckpointReader, parent: str | None, channel: str, parent_view: CheckpointView | None
    ) -> list[Json]:
        """The conversation in a DeltaChannel, which has no value in the checkpoint and is rebuilt from writes."""
        if parent_view and parent_view.id and (stored := reader.find(self._thread, self._namespace, parent)):
            return display.with_writes(parent_view.messages, reader.writes_to(stored, channel))
        history = reader.delta_history(self._thread, self._namespace, parent, [channel])[channel]
        messages = display.with_writes([], [_unwrapped(history.get("seed", []))])
        return display.with_writes(messages, [value for _task, _channel, value in history["writes"]])


def _unwrapped(value: Any) -> Any:
    return value.value if type(value) is _DeltaSnapshot else value


def _convert_whole(value: Any, convert: Callable[[Any], Any]) -> Any:
    return list(map(convert, value)) if type(value) is list else convert(value)
