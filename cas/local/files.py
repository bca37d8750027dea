"""A data directory's files as they lie on disk, whatever the database says."""

import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from cas.local.layout import LocalLayout
from cas.references import POOLS, Ref, make_ref
from cas.system.durability import sync, sync_directory, write_all

_is_hash = re.compile(r"[0-9a-f]{64}").fullmatch


def pool_files(store: LocalLayout) -> Iterator[Ref]:
    """A reference for each file in both pools, made from its name and size. The bytes are not checked."""
    for pool in POOLS:
        yield from _files(store.folders[pool], pool)


def legacy_files(store: LocalLayout) -> Iterator[Ref]:
    """Like `pool_files`, for the original system's older layout, which had no pools. All count as `agent-state`."""
    for folder in sorted(store.data_dir.glob("cas/sha256/[0-9a-f][0-9a-f]/")):
        yield from (ref for ref in _files(folder, "agent-state") if ref.hex.startswith(folder.name))


def replace_file(path: Path, content: bytes) -> None:
    """Write a small file durably. A crash leaves the old content or the new."""
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".tmp", delete=False) as temporary:
        write_all(temporary.fileno(), content)
        sync(temporary.fileno())
    os.replace(temporary.name, path)
    sync_directory(path.parent)


def _files(folder: str | Path, pool: str) -> Iterator[Ref]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if _is_hash(entry.name):
                try:
                    yield make_ref(pool, "sha256:" + entry.name, entry.stat().st_size)
                except FileNotFoundError:  # Collected since it was listed.
                    continue
