"""Importing transcript files. A file is read and checked whole before anything of it is stored."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cas.blobs import Blob, blob_of, shown
from cas.errors import Invalid, file_errors
from cas.references import sha256
from sciencediscovery.operations.objects import FindMissing, Upload
from sciencediscovery.operations.transcripts import Imported
from sciencediscovery.sdk.backend import Backend, Connected
from sciencediscovery.sdk.outbox import explained
from sciencediscovery.sdk.workspaces import PathLike
from sciencediscovery.transcripts.atif import AtifReader, is_atif
from sciencediscovery.transcripts.files import SideFiles, read_bytes, values_in
from sciencediscovery.transcripts.messages import is_message, read_messages
from sciencediscovery.transcripts.replay import Replay, run_id
from sciencediscovery.transcripts.source import UNMATCHED, SourceRun, name_of
from versioning import dialects
from versioning.payloads.masking import Masker
from versioning.payloads.values import plain

Progress = Callable[[str], object]

_UPLOAD_OBJECTS = 1_000


class _Read(NamedTuple):
    id: str
    run: SourceRun
    side_files: dict[str, Blob]


def import_file(
    project: Connected, path: PathLike, *, agent: str | None = None, progress: Progress | None = None
) -> Imported:
    """Import each run of a file, or of a folder's `trajectory.json`. `agent` names runs whose source does not."""
    with file_errors():
        file = Path(path, "trajectory.json") if Path(path).is_dir() else Path(path)
        masker = partial(Masker, project.secrets)
        return import_bytes(
            project.backend, masker, read_bytes(file), shown(file.name), path=file, agent=agent, progress=progress
        )


def import_bytes(
    backend: Backend,
    masker: Callable[[], Masker],
    content: bytes,
    name: str,
    *,
    path: Path | None = None,
    agent: str | None = None,
    progress: Progress | None = None,
) -> Imported:
    """Side files are looked for beside `path`. Without it, no file is read."""
    notes: list[str] = []
    found = list(_read(content, name, path, notes))
    everyone = [run for read in found for run in _family(read.run)]
    for run in everyone:
        run.agent = run.agent or name_of(agent) or name_of(Path(name).stem) or "imported"
        _check(run, name)
    results = (result.call for run in everyone for turn in run.turns for result in turn.results)
    if unmatched := sum(UNMATCHED in call and call["id"] is not None for call in results):
        notes.append(f"Tool results that answer no call of their turn were kept as observations: {unmatched:,}.")

    source = blob_of(content)
    _upload(backend, [source, *(blob for read in found for blob in read.side_files.values())])
    imported = Imported([], [], list(dict.fromkeys(notes)), source.ref)
    for number, read in enumerate(found, 1):
        origin = {
            "name": name,
            "file": source.ref,
            "side_files": [[key, blob.ref] for key, blob in read.side_files.items()],
        }
        replay = Replay(backend, masker, origin, partial(_tell, progress, f"Run {number:,} of {len(found):,}"))
        imported.runs.append(replay.record(read.run, read.id).id)
        imported.subagents += [info.id for info in replay.finished.values() if info.id != read.id]
    return imported


def _tell(progress: Progress | None, run: str, turn: str) -> None:
    if progress:
        progress(f"{run}, {turn}")


def _documents(content: bytes, name: str) -> list[tuple[str, Any]]:
    """One for each run. A file's lines, or the items of its one list, are either runs or the messages of one."""
    values = values_in(content, name)
    if len(values) == 1 and isinstance(items := values[0][1], list):
        values = [(f"Item {number} of {name}", item) for number, item in enumerate(items, 1)]
    values = [(place, value) for place, value in values if value not in (None, {}, [])]
    if not values:
        raise Invalid("UNKNOWN_TRANSCRIPT", f"{name} holds no run.")
    is_run = (
        isinstance(value, list) or is_atif(value) or dialects.history_key(dialects.mapping(value))
        for _, value in values
    )
    if any(is_message(value) for _, value in values) and not any(is_run):
        return [(name, [value for _, value in values])]
    return values


def _read(content: bytes, name: str, path: Path | None, notes: list[str]) -> Iterator[_Read]:
    folder, itself = (path.parent.resolve(), path.resolve()) if path else (None, None)
    seen: Counter[str] = Counter()
    for place, document in _documents(content, name):
        document = plain(document, place)  # noqa: PLW2901
        files = SideFiles(folder, notes)
        if is_atif(document):
            run = AtifReader(files, itself).read(document, place, folder)
        else:
            run = read_messages(document, place)
        # By value, so that the file's name, encoding and layout do not matter. Equal rollouts are still two runs.
        identity = sha256(json.dumps([document, files.contents], sort_keys=True))
        seen[identity] += 1
        yield _Read(run_id(f"{identity}#{seen[identity]}"), run, files.blobs)


def _family(run: SourceRun) -> Iterator[SourceRun]:
    yield run
    for child in run.children:
        yield from _family(child)


def _check(run: SourceRun, name: str) -> None:
    """Raise now what the recorder would raise halfway."""
    plain([run.opening, {"source": {"details": run.details}}], name)
    for turn in run.turns:
        plain([turn.reply, *(result.call for result in turn.results)], name)


def _upload(backend: Backend, blobs: list[Blob]) -> None:
    """Once for all runs. The bytes rest on a lease until the first run cites them."""
    by_ref = {blob.ref: blob for blob in blobs}
    refs = list(by_ref)
    for start in range(0, len(refs), _UPLOAD_OBJECTS):
        if missing := [by_ref[ref] for ref in backend.call(FindMissing(refs[start : start + _UPLOAD_OBJECTS])).missing]:
            with explained(missing):
                backend.call(Upload(pin=False), missing)
