"""Looking into stored trees."""

from collections.abc import Iterable, Iterator

import msgspec

from cas import limits
from cas.batching import batches
from cas.blobs import Blob, ObjectSource, shown
from cas.errors import NotFound
from cas.references import Ref, StateRef
from versioning.trees.nodes import EMPTY_TREE, Directory, Entry, entries_of, unshared_entries

_AT_ONCE = 1_000
_WIDE_BYTES = 50_000  # About 150 files. Wider trees are compared without parsing the entries that they share.


class Change(msgspec.Struct):
    """A file, link or empty directory that two trees disagree on."""

    path: bytes
    old: Entry | None
    new: Entry | None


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
        """What differs, shallowest first. Equal subtrees are never read."""
        level = [(b"", old, new)] if old != new else []
        count = 0
        while level:
            limits.check(level[0][0].count(b"/"), limits.TREE_DEPTH, "Depth of a tree")
            self._fetch(ref for _prefix, *pair in level if not _are_wide(*pair) for ref in pair)
            deeper = []
            for prefix, left, right in level:
                before, after = self._entries_to_compare(left, right)
                differing = [name for name in before.keys() | after.keys() if before.get(name) != after.get(name)]
                for name in sorted(differing):
                    count += 1
                    limits.check(count, limits.TREE_ENTRIES, "Differences between two trees")
                    if count == 50_000:  # A few small trees can stand for an enormous one, so check the limits early.
                        self._check_expansion(old)
                        self._check_expansion(new)
                    old_tree, old_leaf = _subtree_and_leaf(before.get(name))
                    new_tree, new_leaf = _subtree_and_leaf(after.get(name))
                    if old_tree != new_tree:
                        deeper.append((prefix + name + b"/", old_tree, new_tree))
                    both_folders = isinstance(before.get(name), Directory) and isinstance(after.get(name), Directory)
                    if old_leaf != new_leaf and not both_folders:
                        yield Change(prefix + name, old_leaf, new_leaf)
            level = deeper

    def _entries_to_compare(self, left: StateRef, right: StateRef) -> Iterable[dict[bytes, Entry]]:
        if not _are_wide(left, right):
            return self._trees[left], self._trees[right]
        return unshared_entries(*(Blob(blob.ref, blob.read()) for blob in self._source.fetch([left, right])))

    def _check_expansion(self, tree: StateRef) -> None:
        level, count, depth = {tree: 1}, 0, 0  # How many times each tree occurs at this depth.
        while level:
            limits.check(depth, limits.TREE_DEPTH, "Depth of a tree")
            self._fetch(level)
            deeper: dict[StateRef, int] = {}
            for ref, times in level.items():
                count += times * len(self._trees[ref])
                for entry in self._trees[ref].values():
                    if isinstance(entry, Directory):
                        deeper[entry.tree] = deeper.get(entry.tree, 0) + times
            limits.check(count, limits.TREE_ENTRIES, "Entries that a tree expands to")
            level, depth = deeper, depth + 1

    def _fetch(self, trees: Iterable[Ref]) -> None:
        absent = [ref for ref in dict.fromkeys(trees) if ref not in self._trees]
        for batch in batches(absent, _AT_ONCE):
            for record in self._source.fetch(batch):
                self._trees[record.ref] = entries_of(record)


def _are_wide(left: StateRef, right: StateRef) -> bool:
    return min(left.size, right.size) > _WIDE_BYTES and max(left.size, right.size) <= limits.RECORD_BYTES


def _subtree_and_leaf(entry: Entry | None) -> tuple[StateRef, Entry | None]:
    """A directory with entries is a subtree and no leaf. Anything else is a leaf, with an empty subtree."""
    if isinstance(entry, Directory) and entry.tree != EMPTY_TREE.ref:
        return entry.tree, None
    return EMPTY_TREE.ref, entry
