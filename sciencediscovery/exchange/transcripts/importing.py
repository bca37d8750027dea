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
from sciencediscovery.protocol.backend import Backend, ProjectConnection, masker_of
from sciencediscovery.protocol.objects import Upload
from sciencediscovery.protocol.transcripts import Imported
from sciencediscovery.recording.outbox import Outbox
from sciencediscovery.recording.workspaces import PathLike
from versioning.conversations import dialects
from versioning.payloads.masking import Masker
from versioning.payloads.values import plain
from versioning.records import jsontext

OnProgress = Callable[[str], object]

_REPLY_KEYS = ("steps", "subagent_trajectories", "response", "choices", "output")  # These hold no settings.


class _ParsedRun(NamedTuple):
    id: str
    run: SourceRun
    side_files: dict[str, Blob]
    # If the file has several runs, this run's line or item. The run cites only that, so its export has no other run.
    own_part: Blob | None
    is_masked: bool = False  # Whether a secret was masked in any file that the run cites.


def import_file(
    project: ProjectConnection, path: PathLike, *, agent: str | None = None, progress: OnProgress | None = None
) -> Imported:
    """Import each run of a file, or of a folder's `trajectory.json`. `agent` is for runs that name none."""
    with file_errors():
        file = Path(path, "trajectory.json") if Path(path).is_dir() else Path(path)
        masker = masker_of(project)
        return import_bytes(
            project.backend, masker, read_bytes(file), shown(file.name), path=file, agent=agent, progress=progress
        )


def import_bytes(
    backend: Backend,
    masker: Masker,
    content: bytes,
    name: str,
    *,
    path: Path | None = None,
    agent: str | None = None,
    progress: OnProgress | None = None,
) -> Imported:
    """Import the runs in `content`. Side files are looked for beside `path`. Without a path, no file is read."""
    notes: list[str] = []
    found = list(_parse_runs(content, name, path, masker, notes))
    all_runs = [run for parsed in found for run in _with_descendants(parsed.run)]
    for run in all_runs:
        run.agent = run.agent or name_of(agent) or name_of(Path(name).stem) or "imported"
        _check_recordable(run, name)
    notes += _notes_on(all_runs)

    # Upload the source files of all runs at once. A lease protects them until a run cites them.
    original, outbox = blob_of(content), Outbox(backend)
    source = _masked_file(original, masker)
    found = [_with_masked_files(parsed, masker, is_source_masked=source is not original) for parsed in found]
    if any(parsed.is_masked for parsed in found):
        notes.append("The source holds credentials, which are masked in the stored copy.")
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
        new_masker = partial(_masker_for_run, masker, has_masked=parsed.is_masked)
        builder = RunBuilder(backend, new_masker, origin, shared_file, report)
        imported.runs.append(builder.record(parsed.run, parsed.id).id)
        imported.subagents += [info.id for info in builder.finished.values() if info.id != parsed.id]
    return imported


def _masker_for_run(of_file: Masker, *, has_masked: bool) -> Masker:
    masker = Masker(environment=False, known=of_file.known)
    masker.has_masked = has_masked
    return masker


def _with_masked_files(parsed: _ParsedRun, masker: Masker, *, is_source_masked: bool) -> _ParsedRun:
    side_files = {
        key: _masked_file(blob, masker) if isinstance(blob.content, bytes) else blob  # Media files stay on disk.
        for key, blob in parsed.side_files.items()
    }
    own_part = _masked_file(parsed.own_part, masker) if parsed.own_part else None
    is_file_masked = own_part is not parsed.own_part if own_part else is_source_masked
    is_masked = is_file_masked or side_files != parsed.side_files
    return parsed._replace(side_files=side_files, own_part=own_part, is_masked=is_masked)


def _masked_file(file: Blob, masker: Masker) -> Blob:
    """A JSON file without the known secrets. If it holds none, the same blob is returned."""
    content = file.read()
    encoding = json.detect_encoding(content)
    text = content.decode(encoding, "surrogatepass")
    masked = masker.mask(text)
    return file if masked == text else blob_of(masked.encode(encoding, "surrogatepass"))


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


def _parse_runs(content: bytes, name: str, path: Path | None, masker: Masker, notes: list[str]) -> Iterator[_ParsedRun]:
    """`masker` learns the credentials in each run's settings."""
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
        for part in map(dialects.mapping, [document, *files.contents]):
            masker.mask_settings({key: item for key, item in part.items() if key not in _REPLY_KEYS}, place)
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
