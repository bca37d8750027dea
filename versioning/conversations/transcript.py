"""The transcript: everything that was ever said in a run, whatever compaction did to the history."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from cas.blobs import ObjectSource
from versioning.conversations import dialects
from versioning.payloads.reader import PayloadReader
from versioning.payloads.reopening import reopened
from versioning.payloads.sequences import Sequence
from versioning.payloads.writer import NewSlot, PayloadWriter
from versioning.records.kinds import AgentStateSnapshot


@dataclass(frozen=True)
class Transcript:
    """Immutable: each change returns a new transcript, so a failed turn leaves the previous one as it was.

    `settled` holds the messages that are final. `tail` holds the latest reply and its tool results, which a runner may
    reword for its next request. If the next history has them, that wording is settled. If not, the tail is.
    """

    writer: PayloadWriter
    settled: Sequence
    history: list[NewSlot] = field(default_factory=list)
    history_length: int = 0  # The length that `history` had then. Its owner may have appended to it since.
    tail: list[Any] = field(default_factory=list)
    dropped: int = 0  # How many messages of the previous history are missing from this one.

    @classmethod
    def of_state(cls, writer: PayloadWriter, source: ObjectSource, state: AgentStateSnapshot) -> "Transcript":
        reader = PayloadReader(source)

        def slots_of(whole: Any) -> list[Any]:
            """The original system inlines messages of any size, which are stored anew here."""
            slots = reader.items(whole)
            inline = iter(reader.load_many(slot for slot in slots if isinstance(slot, str)))
            return [writer.put(next(inline)) if isinstance(slot, str) else slot for slot in slots]

        if split := reopened(source, writer.emit, state.transcript, without_last=state.transcript_tail):
            settled, tail = split
        else:
            slots = slots_of(state.transcript)
            end = len(slots) - state.transcript_tail
            settled, tail = Sequence(writer.emit).extend(slots[:end]), slots[end:]
        history = slots_of(state.history)
        return cls(writer, settled, history, len(history), reader.load_many(tail))

    def advanced(self, history: list[NewSlot], messages: list[Any]) -> "Transcript":
        """Add the messages that are new in the next request. `history` holds the slots of its `messages`."""
        gained, dropped = self._compared(history)
        # Whatever follows the model's new reply is new too, even if an older message had the same words.
        first_new = gained[0] if gained else len(history)
        newest_first = reversed(range(first_new, len(history)))
        reply = next((index for index in newest_first if _is_from_model(messages[index])), -1)
        if reply in gained:
            gained = [*(index for index in gained if index < reply), *range(reply, len(history))]
        kept = self._unrepeated_tail([messages[index] for index in gained], only_grew=not dropped)
        settled = self.settled.copy().extend(map(self.writer.put, kept)).extend(history[index] for index in gained)
        return Transcript(self.writer, settled, history, len(history), dropped=dropped)

    def replaced(self, history: list[NewSlot], own: list[Any]) -> "Transcript":
        """Use the transcript that the runner keeps itself, `own`, in place of ours."""
        settled = self.writer.track_list(own, "transcript").sequence.copy()
        return Transcript(self.writer, settled, history, len(history), dropped=self._compared(history)[1])

    def with_tail(self, messages: list[Any]) -> "Transcript":
        return replace(self, tail=messages)

    def root(self) -> NewSlot:
        return self.settled.copy().extend(map(self.writer.put, self.tail)).root()

    def _compared(self, history: list[NewSlot]) -> tuple[list[int], int]:
        """The positions that `history` has gained over ours, and how many messages it has dropped."""
        if history is self.history:  # A `TrackedList` changes a list of slots only by appending.
            return list(range(self.history_length, len(history))), 0
        gained = gained_positions(self.history[: self.history_length], history)
        return gained, self.history_length + len(gained) - len(history)

    def _unrepeated_tail(self, gained: list[Any], *, only_grew: bool) -> list[Any]:
        """The messages of the tail that the new messages do not repeat, in any wording."""
        if not self.tail:
            return []
        gained = [self.writer.masked(message) for message in gained]
        if only_grew and any(_is_from_model(message) for message in gained):
            return []
        repeated = set().union(*map(_identifiers, gained))
        return [
            message
            for message in map(self.writer.masked, self.tail)
            if message not in gained and repeated.isdisjoint(_identifiers(message))
        ]


def gained_positions(old: list[Any], new: list[Any]) -> list[int]:
    """Where `new` has items that `old` lacks. Items match in order, so one that recurs counts each time."""
    if new[: len(old)] == old:
        return list(range(len(old), len(new)))
    positions = defaultdict(list)
    for index, slot in enumerate(old):
        positions[slot].append(index)
    gained, cursor = [], 0
    for index, slot in enumerate(new):
        places = positions.get(slot, [])
        if (at := bisect_left(places, cursor)) < len(places):
            cursor = places[at] + 1
        else:
            gained.append(index)
    return gained


def _is_from_model(message: Any) -> bool:
    role = message.get("role") if isinstance(message, dict) else getattr(message, "role", None)
    return role in ("assistant", "model") or bool(dialects.calls_in(message))


def _identifiers(message: Any) -> set[tuple[str, str]]:
    """What stays the same when a runner rewords a reply or a result for its next request."""
    marks = {("call", str(dialects.normal_call(call)["id"])) for call in dialects.calls_in(message)}
    marks |= {("result", call_id) for call_id in dialects.answered_ids(message)}
    if text := dialects.text_of(message):
        marks.add(("text", text))
    return marks
