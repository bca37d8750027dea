"""Looking into stored trees."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from cas import limits, memory
from cas.batching import batches
from cas.blobs import Blob, ObjectSource, shown
from cas.errors import NotFound
from cas.memory import Budget
from cas.references import Ref, StateRef
from versioning.trees.nodes import EMPTY_TREE, Directory, Entry, entries_of, unshared_entries

_AT_ONCE, _PAIRS_AT_ONCE = 1_000, 100
_CHANGE_MEMORY = 1_400  # In bytes, by the time that a change has been sent as JSON.
_PATH_MEMORY = 300  # For each entry that is there only because its folder is repeated.
_WIDE_BYTES = 50_000  # About 150 files. Wider trees are compared without parsing the entries that they share.


class Change(msgspec.Struct):
    """A file, link or empty directory that two trees disagree on."""

    path: bytes
    old: Entry | None
    new: Entry | None


class ChangeCounts(msgspec.Struct):
    added: int = 0
    changed: int = 0
    removed: int = 0

    def add(self, old: Entry | None, new: Entry | None, *, times: int) -> None:
        if old is None:
            self.added += times
        elif new is None:
            self.removed += times
        else:
            self.changed += times


_Pair = tuple[StateRef, StateRef]


class _Difference(NamedTuple):
    """How two folders differ under one name: in the folders below it, in the entry itself, or in both."""

    name: bytes
    subtrees: _Pair | None
    leaves: tuple[Entry | None, Entry | None] | None


class TreeReader:
    """Reads trees from `source`, and caches each one."""

    def __init__(self, source: ObjectSource) -> None:
        self._source = source
        self._trees: dict[Ref, dict[bytes, Entry]] = {EMPTY_TREE.ref: {}}

    def entries(self, tree: StateRef) -> dict[bytes, Entry]:
        self._fetch([tree])
        return self._trees[tree]

    def find(self, tree: StateRef, path: bytes) -> Entry:
        entry: Entry = Directory("", tree)
        for name in path.split(b"/") if path else ():
            if not isinstance(entry, Directory) or not (found := self.entries(entry.tree).get(name)):
                raise NotFound("PATH_NOT_FOUND", f"The tree holds nothing at {shown(path)}.")
            entry = found
        return entry

    def walk(self, tree: StateRef) -> Iterator[tuple[bytes, Entry]]:
        """Every path, parents first. A tree that would expand past the limits is refused before the first one."""
        self._check_expansion(tree)
        pending = [(b"", tree)]
        while pending:
            prefix, ref = pending.pop()
            for name, entry in self._trees[ref].items():
                yield prefix + name, entry
                if isinstance(entry, Directory):
                    pending.append((prefix + name + b"/", entry.tree))

    def changes(self, old: StateRef, new: StateRef) -> Iterator[Change]:
        """What differs, shallowest first. Equal subtrees are never read. Refuses to list more than fits in memory."""
        budget = Budget("The differences between two trees", memory.scaled(limits.RECORD_MEMORY))
        level = [(b"", old, new)] if old != new else []
        while level:
            limits.check(level[0][0].count(b"/"), limits.TREE_DEPTH, "Depth of a tree")
            pairs = dict.fromkeys((left, right) for _prefix, left, right in level)
            budget.spend(2 * sum(left.size + right.size for left, right in pairs))
            differences = dict(self._differences(pairs))
            deeper = []
            for prefix, left, right in level:
                for name, subtrees, leaves in differences[left, right]:
                    budget.spend(_CHANGE_MEMORY + 8 * (len(prefix) + len(name)))
                    if subtrees:
                        deeper.append((prefix + name + b"/", *subtrees))
                    if leaves:
                        yield Change(prefix + name, *leaves)
            level = deeper

    def count_changes(self, old: StateRef, new: StateRef) -> ChangeCounts:
        """How many `changes` there are. A repeated folder is compared once, and no path is built."""
        level = Counter([(old, new)] if old != new else [])  # How many times each pair occurs at this depth.
        counts, total, depth, size = ChangeCounts(), 0, 0, 0
        while level:
            limits.check(depth, limits.TREE_DEPTH, "Depth of a tree")
            size += sum(left.size + right.size for left, right in level)
            limits.check(size, limits.COMPARED_TREE_BYTES, "Bytes of the folders that differ between two trees")
            deeper: Counter[_Pair] = Counter()
            for pair, differences in self._differences(level):
                total += level[pair] * len(differences)
                limits.check(total, limits.TREE_ENTRIES, "Differences between two trees")
                for _name, subtrees, leaves in differences:
                    if subtrees:
                        deeper[subtrees] += level[pair]
                    if leaves:
                        counts.add(*leaves, times=level[pair])
            level, depth = deeper, depth + 1
        return counts

    def _differences(self, pairs: Iterable[_Pair]) -> Iterator[tuple[_Pair, list[_Difference]]]:
        """Each pair of trees with its differing entries, by name. Only a few trees are in memory at a time."""
        for batch in batches(pairs, _PAIRS_AT_ONCE):
            reader = TreeReader(self._source)
            reader._fetch(ref for pair in batch for ref in pair if not _are_wide(*pair) and ref.size <= _WIDE_BYTES)
            for pair in batch:
                before, after = reader._entries_to_compare(*pair)
                differing = [name for name in before.keys() | after.keys() if before.get(name) != after.get(name)]
                yield pair, [_difference(name, before.get(name), after.get(name)) for name in sorted(differing)]

    def _entries_to_compare(self, left: StateRef, right: StateRef) -> Iterable[dict[bytes, Entry]]:
        if not _are_wide(left, right):
            return [
                self._trees[ref] if ref in self._trees else entries_of(next(self._source.fetch([ref])))
                for ref in (left, right)
            ]
        memory.expect(3 * (left.size + right.size))
        return unshared_entries(*(Blob(blob.ref, blob.read()) for blob in self._source.fetch([left, right])))

    def _check_expansion(self, tree: StateRef) -> None:
        paths = Budget("The paths that a tree expands to", memory.scaled(limits.RECORD_MEMORY))
        # For each tree at this depth: how many times it occurs, and the lengths of the paths to it, added up.
        level, count, depth = {tree: (1, 0)}, 0, 0
        while level:
            limits.check(depth, limits.TREE_DEPTH, "Depth of a tree")
            self._fetch(level)
            deeper: dict[StateRef, tuple[int, int]] = {}
            for ref, (times, length) in level.items():
                entries = self._trees[ref]
                count += times * len(entries)
                limits.check(count, limits.TREE_ENTRIES, "Entries that a tree expands to")
                path_bytes = length * len(entries) + times * sum(map(len, entries))
                paths.spend(2 * path_bytes + (times - 1) * len(entries) * _PATH_MEMORY)
                for name, entry in entries.items():
                    if isinstance(entry, Directory):
                        more_times, more_length = deeper.get(entry.tree, (0, 0))
                        deeper[entry.tree] = more_times + times, more_length + length + times * (len(name) + 1)
            level, depth = deeper, depth + 1

    def _fetch(self, trees: Iterable[Ref]) -> None:
        absent = [ref for ref in dict.fromkeys(trees) if ref not in self._trees]
        for batch in batches(absent, _AT_ONCE):
            for record in self._source.fetch(batch):
                self._trees[record.ref] = entries_of(record)


def _are_wide(left: StateRef, right: StateRef) -> bool:
    return min(left.size, right.size) > _WIDE_BYTES and max(left.size, right.size) <= limits.RECORD_BYTES


def _difference(name: bytes, old: Entry | None, new: Entry | None) -> _Difference:
    old_tree, old_leaf = _subtree_and_leaf(old)
    new_tree, new_leaf = _subtree_and_leaf(new)
    both_folders = isinstance(old, Directory) and isinstance(new, Directory)
    subtrees = (old_tree, new_tree) if old_tree != new_tree else None
    return _Difference(name, subtrees, (old_leaf, new_leaf) if old_leaf != new_leaf and not both_folders else None)


def _subtree_and_leaf(entry: Entry | None) -> tuple[StateRef, Entry | None]:
    """A directory with entries is a subtree and no leaf. Anything else is a leaf, with an empty subtree."""
    if isinstance(entry, Directory) and entry.tree != EMPTY_TREE.ref:
        return entry.tree, None
    return EMPTY_TREE.ref, entry
