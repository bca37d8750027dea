"""Importing transcript files. A file is read and checked whole before anything of it is stored."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cas.blobs import Blob, blob_of, shown
from cas.errors import Invalid, file_errors
from cas.references import as_state_ref, sha256
from sciencediscovery.exchange.transcripts.atif import AtifReader, is_atif
from sciencediscovery.exchange.transcripts.files import SideFiles, Value, read_bytes, values_in
from sciencediscovery.exchange.transcripts.messages import is_message, read_messages
from sciencediscovery.exchange.transcripts.run_builder import RunBuilder, run_id
from sciencediscovery.exchange.transcripts.source import UNMATCHED, SourceRun, name_of
from sciencediscovery.protocol.backend import Backend, ProjectConnection
from sciencediscovery.protocol.objects import Upload
from sciencediscovery.protocol.transcripts import Imported
from sciencediscovery.recording.outbox import Outbox
from sciencediscovery.recording.workspaces import PathLike
from versioning.conversations import dialects
from versioning.payloads.masking import Masker
from versioning.payloads.values import plain
from versioning.records import jsontext

Progress = Callable[[str], object]


class _Read(NamedTuple):
    id: str
    run: SourceRun
    side_files: dict[str, Blob]
    own_part: Blob | None  # Of a file with several runs. A run cites only this, so its export holds no other run.


def import_file(
    project: ProjectConnection, path: PathLike, *, agent: str | None = None, progress: Progress | None = None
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
    unscored = (score for run in everyone for score in run.unscored)
    notes += [f"The score {score!r} was left out where it is not a finite number." for score in unscored]

    # Once for all runs. The bytes rest on a lease until a run cites them.
    source, outbox = blob_of(content), Outbox(backend)
    blobs = [source, *(blob for read in found for blob in (read.own_part or source, *read.side_files.values()))]
    for blob in blobs:
        outbox.add(blob)
    outbox.send(Upload(pin=False), *(blob.ref for blob in blobs))
    imported = Imported([], [], list(dict.fromkeys(notes)), source.ref)
    for number, read in enumerate(found, 1):
        origin = {
            "name": name,
            "file": (read.own_part or source).ref,
            "side_files": [[key, blob.ref] for key, blob in read.side_files.items()],
        }
        tell = partial(_tell, progress, f"Run {number:,} of {len(found):,}")
        replay = RunBuilder(backend, masker, origin, as_state_ref(source.ref) if read.own_part else None, tell)
        imported.runs.append(replay.record(read.run, read.id).id)
        imported.subagents += [info.id for info in replay.finished.values() if info.id != read.id]
    return imported


def _tell(progress: Progress | None, run: str, turn: str) -> None:
    if progress:
        progress(f"{run}, {turn}")


def _documents(content: bytes, name: str) -> list[Value]:
    """One for each run. A file's lines, or the items of its one list, are either runs or the messages of one."""
    values = values_in(content, name)
    if len(values) == 1 and isinstance(items := values[0].value, list):
        values = [Value(f"Item {number} of {name}", item) for number, item in enumerate(items, 1)]
    values = [one for one in values if one.value not in (None, {}, [])]
    if not values:
        raise Invalid("UNKNOWN_TRANSCRIPT", f"{name} holds no run.")
    is_run = (
        isinstance(value, list) or is_atif(value) or dialects.history_key(dialects.mapping(value))
        for _, value, _ in values
    )
    if any(is_message(value) for _, value, _ in values) and not any(is_run):
        return [Value(name, [value for _, value, _ in values])]
    return values


def _read(content: bytes, name: str, path: Path | None, notes: list[str]) -> Iterator[_Read]:
    folder, itself = (path.parent.resolve(), path.resolve()) if path else (None, None)
    seen: Counter[str] = Counter()
    documents = _documents(content, name)
    for place, value, line in documents:
        document, own_part = plain(value, place), None
        if len(documents) > 1:
            own_part = blob_of(line.encode(errors="surrogatepass") if line else jsontext.dump(value))
        files = SideFiles(folder, notes)
        if is_atif(document):
            run = AtifReader(files, itself).read(document, place, folder)
        else:
            run = read_messages(document, place)
        # By value, so that the file's name, encoding and layout do not matter. Equal rollouts are still two runs.
        identity = sha256(json.dumps([document, files.contents], sort_keys=True))
        seen[identity] += 1
        yield _Read(run_id(f"{identity}#{seen[identity]}"), run, files.blobs, own_part)


def _family(run: SourceRun) -> Iterator[SourceRun]:
    yield run
    for child in run.children:
        yield from _family(child)


def _check(run: SourceRun, name: str) -> None:
    """Raise now what the recorder would raise halfway."""
    plain([run.opening, {"source": {"details": run.details}}], name)
    for turn in run.turns:
        plain([turn.reply, *(result.call for result in turn.results)], name)
