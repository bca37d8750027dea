"""A model's input, read in part. A page of a long conversation reads only the nodes that lead to its messages."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import msgspec

from cas.blobs import ObjectSource
from sciencediscovery.web.pages.parts import Part, part
from versioning import records
from versioning.conversations import dialects
from versioning.diffs.alignment import Gap
from versioning.diffs.lists import Lists
from versioning.diffs.messages import message_gaps
from versioning.payloads.reader import slot_ref
from versioning.records import jsontext, kinds
from versioning.runs.turn_reader import PastAttempt


class MessageRow(NamedTuple):
    """A message of this input. If its mark is `dropped`, it is a message of the previous turn's input."""

    number: int
    mark: str
    message: Part[Any]


class ModelInput:
    def __init__(self, attempt: PastAttempt) -> None:
        self._reader, self._lists = attempt.payloads, Lists(attempt.source)
        slot = records.read_kind(attempt.source, attempt.context.model_context, kinds.ModelContextSnapshot).input
        history = attempt.before.record.history
        fields = _fields(attempt.source, slot)
        self.messages: Any  # The slot of the list of messages.
        self._settings: dict[str, Any] = {}
        if slot_ref(history) and (history == slot or history in fields.values()):
            self.messages = history
            self._settings = {key: value for key, value in fields.items() if value != history}
        else:  # Inline, as the original system has it, or a request that is not a conversation.
            whole = self._reader.load(slot)
            self.messages, key = dialects.history_of(whole), dialects.history_key(dialects.mapping(whole))
            if isinstance(whole, dict):
                self._settings = {name: _as_slot(value) for name, value in whole.items() if name != key}
            elif not self.messages:
                self._settings = {"input": _as_slot(whole)}

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The rest of the request: model, tools, system prompt and so on."""
        return dict(zip(self._settings, self._reader.load_many(self._settings.values()), strict=True))

    def __len__(self) -> int:
        return self._lists.length(self.messages)

    def read(self, positions: range) -> list[Part[Any]]:
        """Each message is loaded separately, so that a damaged one does not hide the others."""
        slots = self._lists.items(self.messages, positions.start, positions.stop) if positions else []
        return [part(partial(self._reader.load, slot)) for slot in slots]

    def since(self, earlier: "ModelInput") -> list[Gap]:
        if not (slot_ref(self.messages) and slot_ref(earlier.messages)):
            return message_gaps(self._reader, earlier.messages, self.messages)
        found, shift = [], 0
        for start, removed, added in self._lists.stretches(earlier.messages, self.messages):
            found.append(Gap(range(start, start + removed), range(start + shift, start + shift + len(added))))
            shift += len(added) - removed
        return found


class InputChanges:
    """A turn's messages merged with the previous turn's, as one sequence. Dropped messages keep their places."""

    def __init__(self, now: ModelInput, earlier: ModelInput | None) -> None:
        self.now, self.earlier = now, earlier
        found = now.since(earlier) if earlier is not None else []
        self.added, self.dropped = sum(len(gap.new) for gap in found), sum(len(gap.old) for gap in found)
        self._stretches: list[tuple[str, range]] = []
        at = 0
        for gap in found:
            self._stretches += [("", range(at, gap.new.start)), ("dropped", gap.old), ("added", gap.new)]
            at = gap.new.stop
        self._stretches.append(("", range(at, len(now))))

    def __len__(self) -> int:
        return len(self.now) + self.dropped

    def __getitem__(self, wanted: slice) -> list[MessageRow]:
        rows: list[MessageRow] = []
        for start, mark, positions in self._placed():
            inside = positions[max(wanted.start - start, 0) : max(wanted.stop - start, 0)]
            side = self.earlier if self.earlier is not None and mark == "dropped" else self.now
            rows += (
                MessageRow(number, mark, message) for number, message in zip(inside, side.read(inside), strict=False)
            )
        return rows

    def place_of(self, number: int) -> int:
        """The index in this sequence of message `number` of the present input, or the end if there is none."""
        kept = ((start, found) for start, mark, found in self._placed() if mark != "dropped")
        return next((start + found.index(number) for start, found in kept if number in found), len(self))

    def first_dropped(self) -> int:
        return next((start for start, mark, found in self._placed() if mark == "dropped" and found), 0)

    def _placed(self) -> Iterator[tuple[int, str, range]]:
        start = 0
        for mark, positions in self._stretches:
            yield start, mark, positions
            start += len(positions)


class PayloadMap(msgspec.Struct):
    entries: list[tuple[str, Any]] = []


def _fields(source: ObjectSource, slot: Any) -> dict[str, Any]:
    if (ref := slot_ref(slot)) and ref.is_record and (node := records.read(source, ref)).kind == "PayloadMap":
        return {str(jsontext.parse(key)): value for key, value in node.as_kind(PayloadMap).entries}
    return {}


def _as_slot(value: Any) -> Any:
    """A loaded value, in the form that a reader hands back unchanged."""
    try:
        return jsontext.dump(value).decode()
    except TypeError:  # It holds a reference.
        return value
