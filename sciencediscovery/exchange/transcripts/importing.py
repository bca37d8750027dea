"""Importing transcript files. A file is read and checked whole before anything of it is stored."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cas.blobs import Blob, blob_of, shown
from cas.errors import Invalid, file_errors
from cas.memory import Budget
from cas.references import as_state_ref, sha256
from sciencediscovery.exchange.transcripts.atif import AtifReader, is_atif
from sciencediscovery.exchange.transcripts.files import (
    ITEM_MEMORY,
    JsonItem,
    SideFiles,
    parse_json_or_lines,
    read_bytes,
)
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

OnProgress = Callable[[str], object]


class _ParsedRun(NamedTuple):
    id: str
    run: SourceRun
    side_files: dict[str, Blob]
    # If the file has several runs, this run's line or item. The run cites only that, so its export has no other run.
    own_part: Blob | None


def import_file(
    project: ProjectConnection, path: PathLike, *, agent: str | None = None, progress: OnProgress | None = None
) -> Imported:
    """Import each run of a file, or of a folder's `trajectory.json`. `agent` is for runs that name none."""
    with file_errors():
        file = Path(path, "trajectory.json") if Path(path).is_dir() else Path(path)
        new_masker = partial(Masker, project.secrets)
        return import_bytes(
            project.backend, new_masker, read_bytes(file), shown(file.name), path=file, agent=agent, progress=progress
        )


def import_bytes(
    backend: Backend,
    new_masker: Callable[[], Masker],
    content: bytes,
    name: str,
    *,
    path: Path | None = None,
    agent: str | None = None,
    progress: OnProgress | None = None,
) -> Imported:
    """Import the runs in `content`. Side files are looked for beside `path`. Without a path, no file is read."""
    notes: list[str] = []
    found = list(_parse_runs(content, name, path, notes))
    all_runs = [run for parsed in found for run in _with_descendants(parsed.run)]
    for run in all_runs:
        run.agent = run.agent or name_of(agent) or name_of(Path(name).stem) or "imported"
        _check_recordable(run, name)
    notes += _notes_on(all_runs)

    # Upload the source files of all runs at once. A lease protects them until a run cites them.
    source, outbox = blob_of(content), Outbox(backend)
    blobs = [source]
    for parsed in found:
        blobs += [parsed.own_part or source, *parsed.side_files.values()]
    for blob in blobs:
        outbox.add(blob)
    outbox.send(Upload(pin=False), *(blob.ref for blob in blobs))
    imported = Imported([], [], list(dict.fromkeys(notes)), source.ref)
    for number, parsed in enumerate(found, 1):
        origin = {
            "name": name,
            "file": (parsed.own_part or source).ref,
            "side_files": [[key, blob.ref] for key, blob in parsed.side_files.items()],
        }
        shared_file = as_state_ref(source.ref) if parsed.own_part else None
        report = partial(_report, progress, f"Run {number:,} of {len(found):,}")
        builder = RunBuilder(backend, new_masker, origin, shared_file, report)
        imported.runs.append(builder.record(parsed.run, parsed.id).id)
        imported.subagents += [info.id for info in builder.finished.values() if info.id != parsed.id]
    return imported


def _notes_on(runs: list[SourceRun]) -> Iterator[str]:
    calls = (result.call for run in runs for turn in run.turns for result in turn.results)
    unmatched = sum(1 for call in calls if UNMATCHED in call and call["id"] is not None)
    if unmatched:
        yield f"Tool results that answer no call of their turn were kept as observations: {unmatched:,}."
    for run in runs:
        for score in run.unusable_scores:
            yield f"The score {score!r} was left out where it is not a finite number."


def _report(progress: OnProgress | None, run: str, turn: str) -> None:
    if progress:
        progress(f"{run}, {turn}")


def _documents(content: bytes, name: str, budget: Budget) -> list[JsonItem]:
    """One JSON value for each run. A file's lines or list items are either runs, or the messages of a single run."""
    values = parse_json_or_lines(content, name, budget)
    if len(values) == 1 and isinstance(values[0].value, list):
        budget.spend(ITEM_MEMORY * len(values[0].value))
        values = [JsonItem(f"Item {number} of {name}", item) for number, item in enumerate(values[0].value, 1)]
    values = [one for one in values if one.value not in (None, {}, [])]
    if not values:
        raise Invalid("UNKNOWN_TRANSCRIPT", f"{name} holds no run.")
    items = [one.value for one in values]
    if any(map(is_message, items)) and not any(map(_is_run, items)):
        return [JsonItem(name, items)]
    return values


def _is_run(value: Any) -> bool:
    return isinstance(value, list) or is_atif(value) or bool(dialects.history_key(dialects.mapping(value)))


def _parse_runs(content: bytes, name: str, path: Path | None, notes: list[str]) -> Iterator[_ParsedRun]:
    folder = path.parent.resolve() if path else None
    own_path = path.resolve() if path else None
    seen: Counter[str] = Counter()
    budget = Budget(f"The transcript {name}")
    documents = _documents(content, name, budget)
    for place, value, line in documents:
        document, own_part = plain(value, place), None
        if len(documents) > 1:
            own_part = blob_of(line or jsontext.dump(value))
        files = SideFiles(folder, notes, budget)
        if is_atif(document):
            run = AtifReader(files, own_path).read(document, place, folder)
        else:
            run = read_messages(document, place)
        # Hash the parsed value, so that the file's name, encoding and layout do not affect the id. Equal runs in one
        # file are numbered, so that they stay separate.
        identity = sha256(json.dumps([document, files.contents], sort_keys=True))
        seen[identity] += 1
        yield _ParsedRun(run_id(f"{identity}#{seen[identity]}"), run, files.blobs, own_part)


def _with_descendants(run: SourceRun) -> Iterator[SourceRun]:
    yield run
    for child in run.children:
        yield from _with_descendants(child)


def _check_recordable(run: SourceRun, name: str) -> None:
    """Raise for a value that the recorder would refuse, while nothing has been stored yet."""
    plain([run.opening, {"source": {"details": run.details}}], name)
    for turn in run.turns:
        plain([turn.reply, *(result.call for result in turn.results)], name)
