"""Writing a run as an ATIF file."""

import base64
import binascii
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from cas.blobs import shown
from cas.errors import file_errors
from cas.references import sha256
from sciencediscovery.exchange.destinations import building, require_free
from sciencediscovery.exchange.secrets import Scanner, check_trajectory
from sciencediscovery.exchange.transcripts.atif_parts import MEDIA
from sciencediscovery.protocol.backend import ProjectConnection, masker_of
from sciencediscovery.protocol.runs import GetRun
from sciencediscovery.protocol.transcripts import ExportAtif
from sciencediscovery.recording.workspaces import PathLike
from versioning.conversations.dialects import Json, mapping, mappings


class AtifFile(msgspec.Struct):
    path: str
    steps: int
    notes: list[str]


def export_atif(
    project: ProjectConnection,
    run_id: str,
    dest: PathLike,
    *,
    allow_secrets: bool = False,
    allow_findings: Iterable[str] = (),
) -> AtifFile:
    """Write `dest`, or `trajectory.json` in it if it is a folder, with images and sounds in `media/` beside it.

    A file that is already there with other content is never replaced.
    """
    # It is scanned here and not by the server, which does not know this process's secrets.
    trajectory = project.backend.call(ExportAtif(run_id, allow_secrets=True))
    if not allow_secrets:
        start = project.backend.call(GetRun(run_id)).start
        check_trajectory(trajectory, start.digest, Scanner(masker_of(project), allow_findings))
    path = Path(dest, "trajectory.json") if os.path.isdir(dest) or os.fspath(dest).endswith("/") else Path(dest)
    files, notes = {}, []
    for source in _media_sources(trajectory):
        content = _data_url_bytes(source["path"])
        if content is not None:
            source["path"] = f"media/{sha256(content)}.{MEDIA[source['media_type']]}"
            files[path.parent / source["path"]] = content
        else:
            notes.append(f"The run does not hold the bytes of {source['path'][:200]!r}.")
    files[path] = json.dumps(trajectory, indent=2, ensure_ascii=False).encode() + b"\n"
    with file_errors():
        # Check every path before writing any, so that a refusal writes nothing.
        for file, content in files.items():
            if not (file.is_file() and file.read_bytes() == content):
                require_free(file)
        for file, content in files.items():
            with building(file) as partial:
                partial.write_bytes(content)
    return AtifFile(shown(path), len(trajectory["steps"]), list(dict.fromkeys(notes)))


def _data_url_bytes(path: str) -> bytes | None:
    header, _, data = path.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        return None
    try:
        return base64.b64decode(data)
    except (binascii.Error, ValueError):
        return None


def _media_sources(trajectory: Json) -> Iterator[Any]:
    """The `source` of each image and sound in a trajectory and its subagents, for the caller to change in place."""
    for step in trajectory["steps"]:
        results = mappings(mapping(step.get("observation")).get("results"))
        for content in (step["message"], *(result.get("content") for result in results)):
            yield from (part["source"] for part in mappings(content) if "source" in part)
    for subagent in trajectory.get("subagent_trajectories", []):
        yield from _media_sources(subagent)
