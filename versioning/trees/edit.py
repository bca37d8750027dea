"""A new tree from an old one and a few changed files, for runners that have no SDK to scan for them."""

from collections.abc import Callable, Mapping

from cas import limits
from cas.blobs import shown
from cas.errors import Invalid
from cas.references import DataRef, StateRef
from versioning.records import Record
from versioning.trees.nodes import Directory, Entry, File, encode_name, encode_tree, is_name
from versioning.trees.reader import TreeReader

_PathParts = tuple[bytes, ...]


def edit_tree(
    trees: TreeReader,
    tree: StateRef,
    files: Mapping[bytes, tuple[DataRef, bool] | None],
    emit: Callable[[Record], None],
) -> StateRef:
    """Apply `files`: each path gets (content, is executable), or is removed by None. Parents are created."""
    folders: dict[_PathParts, dict[bytes, Entry]] = {(): dict(trees.entries(tree))}
    for path, file in sorted(files.items(), key=lambda pair: pair[1] is not None):  # Removals first.
        parts = tuple(path.split(b"/"))
        *parents, name = parts
        limits.check(len(parents), limits.TREE_DEPTH, "Depth of a path")
        if not all(map(is_name, parts)):
            raise Invalid("INVALID_PATH", f"{shown(path)!r} must be relative, without empty, '.' or '..' parts.")
        for depth, parent in enumerate(parents, 1):
            if parts[:depth] not in folders:
                entry = folders[parts[: depth - 1]].get(parent)
                if entry and not isinstance(entry, Directory):
                    raise Invalid(
                        "INVALID_PATH", f"{shown(path)!r} lies under {shown(parent)!r}, which is no directory."
                    )
                folders[parts[:depth]] = dict(trees.entries(entry.tree)) if isinstance(entry, Directory) else {}
        siblings = folders[parts[:-1]]
        if file is None:
            siblings.pop(name, None)
            folders = {key: value for key, value in folders.items() if key[: len(parts)] != parts}
        elif parts in folders or isinstance(siblings.get(name), Directory):
            raise Invalid("INVALID_PATH", f"{shown(path)!r} is a directory. Remove it first.")
        else:
            content, is_executable = file
            siblings[name] = File(encode_name(name), content, 0o111 if is_executable else 0)
    for parts in sorted(folders, key=len, reverse=True):  # Deepest first, so the last record is the root's.
        record = encode_tree(folders[parts])
        emit(record)
        if parts:
            folders[parts[:-1]][parts[-1]] = Directory(encode_name(parts[-1]), record.ref)
    return record.ref
