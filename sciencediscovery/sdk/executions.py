"""Recording a command: its code, output, environment, exit status and the files that it changed."""

import os
import shlex
import shutil
import sys
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypedDict

from cas.blobs import CHUNK, blob_of, blob_of_file, read_object, shown
from cas.errors import Conflict, Error, Invalid, file_errors
from cas.references import TEXT, DataRef, Ref, as_state_ref
from sciencediscovery import config
from sciencediscovery.protocol import parse
from sciencediscovery.protocol.artifacts import GetVersion
from sciencediscovery.protocol.audit import RecordAudit
from sciencediscovery.protocol.backend import Backend, ProjectConnection
from sciencediscovery.protocol.runs import GetRun
from sciencediscovery.recording.outbox import Outbox
from sciencediscovery.recording.workspaces import PathLike
from sciencediscovery.sdk import processes
from sciencediscovery.sdk.artifacts import EXECUTION_VARIABLE, VersionsLike, targets_of
from sciencediscovery.sdk.audit import untagged
from sciencediscovery.sdk.workspace_files import Folder
from versioning.payloads.audit_fields import AuditFields
from versioning.payloads.masking import SHORTEST_SECRET, Masker, secret_in
from versioning.records import audits
from versioning.records.descriptors import moment
from versioning.trees.lock import without_workspace_lock

Command = str | Sequence[PathLike]

_SCRIPT_SUFFIXES = (".py", ".r", ".rmd", ".qmd", ".jl", ".sh", ".js", ".ts", ".m", ".pl", ".rb", ".sql", ".ipynb")
# Linux allows no longer variable, so no longer secret.
_LONGEST_SECRET = 128 * 1024


class Options(TypedDict, total=False):
    """`docs/artifacts.md` explains each."""

    inputs: VersionsLike
    exclude: Sequence[str]
    env: Mapping[str, str]
    timeout: float | None
    echo: bool
    session: str | None
    run: str | None
    turn: int | None
    materialized: Sequence[str]


@dataclass
class Executed:
    id: str
    fields: audits.Execution
    _backend: Backend

    @property
    def exit_code(self) -> int:
        return self.fields.exit_code

    @property
    def derivations(self) -> list[audits.Derivation]:
        return self.fields.derivations

    @property
    def stdout(self) -> str:
        """As recorded, so masked."""
        return read_object(self._backend, self.fields.stdout).decode(errors="backslashreplace")

    @property
    def stderr(self) -> str:
        return read_object(self._backend, self.fields.stderr).decode(errors="backslashreplace")


def _location(project: ProjectConnection) -> dict[str, str]:
    """Variables that lead a command's own calls to this project, whatever the inherited ones say.

    A command may be a model's code, so it gets no token that the environment did not already offer it.
    """
    backend: Any = project.backend
    found = {"URL": "", "DATA_DIR": str(project.data_dir)} if project.data_dir else {"URL": backend.url}
    if not project.data_dir and config.setting("TOKEN") != project.secrets.get("SCIENCEDISCOVERY_TOKEN"):
        found["TOKEN"] = ""  # It may be meant for another server.
    return {f"SCIENCEDISCOVERY_{name}": value for name, value in (found | {"PROJECT": backend.project}).items()}


class Execution:
    """Making one checks all that could refuse its record, so that no command runs in vain.

    The workspace is not locked while the command runs: it may itself declare, materialize or take a snapshot.
    """

    def __init__(self, project: ProjectConnection, command: Command, workspace: PathLike, options: Options) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise Invalid("INVALID_REQUEST", f"`execute` has no option {min(unknown)!r}.")
        self._argv = ["/bin/sh", "-c", command] if isinstance(command, str) else [os.fsdecode(word) for word in command]
        if not command or "\0" in "".join(self._argv):
            raise Invalid("INVALID_REQUEST", "A command is a shell line or a list of arguments, with no NUL in it.")
        self._code = command if isinstance(command, str) else shlex.join(self._argv)
        self._backend, self._options = project.backend, options
        self._folder = Folder(project, workspace)
        self._folder.require()
        place = {name: options.get(name) for name in ("session", "run", "turn")}
        self._operation = parse(RecordAudit, {"kind": "execution", "fields": {}, "id": str(uuid.uuid4()), **place})
        if self._operation.run:
            self._backend.call(GetRun(self._operation.run))
        named = [self._backend.call(GetVersion(target)).version_id for target in targets_of(options.get("inputs", ()))]
        self._inputs = list(dict.fromkeys([*named, *options.get("materialized", ()), *self._folder.materialized()]))
        # Python holds back what it prints into a pipe, and the output is meant to be live.
        self._variables = {"PYTHONUNBUFFERED": "1", **os.environ, **_location(project), **options.get("env", {})}
        given = {name: secret for name, value in options.get("env", {}).items() if (secret := secret_in(name, value))}
        self._masker = Masker(project.secrets | given)
        self._outbox = Outbox(self._backend)
        self._contents = AuditFields(self._outbox.add, self._masker)

    def perform(self) -> Executed:
        uid, exclude, echo = str(self._operation.id), self._options.get("exclude", ()), self._options.get("echo", True)
        with (
            file_errors(),
            without_workspace_lock(self._folder.path),
            tempfile.NamedTemporaryFile() as out,
            tempfile.NamedTemporaryFile() as err,
        ):
            before, scripts, started_at = self._folder.stamps(exclude), self._scripts(), moment()
            key = self._folder.key
            ended = processes.run(
                self._argv,
                self._folder.path,
                self._variables | {EXECUTION_VARIABLE: uid},
                processes.Tee(out, sys.stdout if echo else None),
                processes.Tee(err, sys.stderr if echo else None),
                self._options.get("timeout"),
            )
            finished_at, after = moment(), self._folder.stamps(exclude)
            code = self._masker.mask(self._code)
            fields = audits.Execution(
                status="cancelled" if ended.is_cancelled else "failed" if ended.exit_code else "succeeded",
                command=shown(code)[:2_000],
                code=self._contents.store(code, "code"),
                stdout=self._output(out),
                stderr=self._output(err),
                environment=self._contents.store(self._environment(), "environment"),
                exit_code=ended.exit_code,
                started_at=started_at,
                finished_at=finished_at,
                working_directory=shown(self._folder.path),
                workspace=key,
                scripts=scripts,
                inputs=self._inputs,
                deleted=sorted(map(shown, before.keys() - after.keys())),
            )
            for path in sorted(path for path, stamp in after.items() if before.get(path) != stamp):
                self._derive(fields, path, is_new=path not in before)
            self._send(fields)
        if ended.interrupt:
            raise ended.interrupt
        return Executed(uid, fields, self._backend)

    def _scripts(self) -> list[audits.Script]:
        """The workspace's programs that the command line names, as they were before it ran."""
        words = self._argv
        if words[1:2] == ["-c"] and len(words) > 2:
            with suppress(ValueError):
                words = shlex.split(words[2])
        found = {}
        for position, word in enumerate(words):
            if word.lower().endswith(_SCRIPT_SUFFIXES) or (position == 0 and "/" in word):
                with suppress(Error, OSError):
                    path = self._folder.relative(Path(word))
                    if (self._folder.path / path).stat().st_size <= CHUNK:
                        masked = blob_of(self._masked(self._folder.read(path).read()), media_type=TEXT)
                        found[path] = audits.Script(path=path, content=as_state_ref(self._contents.keep(masked)))
        return list(found.values())

    def _environment(self) -> dict[str, str]:
        """Beside its name even a short password is recognised, which in output it cannot be."""
        return {
            name: f"[REDACTED:{name}]" if value and secret_in(name, value.ljust(SHORTEST_SECRET)) else value
            for name, value in sorted(self._variables.items())
        }

    def _output(self, file: IO[bytes]) -> Ref:
        """Each piece is masked with the end of the one before, since a secret may lie across the cut."""
        with tempfile.TemporaryFile() as masked:
            file.seek(0)
            held = b""
            while chunk := file.read(CHUNK):
                held = self._masked(held + chunk)
                masked.write(held[:-_LONGEST_SECRET])
                held = held[-_LONGEST_SECRET:]
            masked.write(held)
            masked.seek(0)
            file.seek(0)
            shutil.copyfileobj(masked, file)
        file.truncate()
        file.flush()
        return self._contents.keep(blob_of_file(file.name, media_type=TEXT))

    def _masked(self, content: bytes) -> bytes:
        return os.fsencode(self._masker.mask(os.fsdecode(content))) if self._masker.may_occur_in(content) else content

    def _derive(self, fields: audits.Execution, path: str, *, is_new: bool) -> None:
        try:
            blob = blob_of_file(self._folder.path / path, "data")
        except (Error, OSError):
            fields.unrecorded.append(shown(path))
            return
        assert isinstance(blob.ref, DataRef)
        self._outbox.add(blob)
        fields.derivations.append(
            audits.Derivation(path=shown(path), change="created" if is_new else "modified", content=blob.ref)
        )

    def _send(self, fields: audits.Execution) -> None:
        """A file that something in the background still writes must not cost us the whole record."""
        while True:
            self._operation.fields = untagged(fields)
            try:
                self._outbox.send(self._operation, *self._contents.refs, *(file.content for file in fields.derivations))
            except Conflict as error:
                busy = [
                    file
                    for file in fields.derivations
                    if error.facts.get("path") == shown(self._folder.path) + "/" + file.path
                ]
                if error.code != "FILE_CHANGED" or not busy:
                    raise
                fields.derivations.remove(busy[0])
                fields.unrecorded.append(busy[0].path)
            else:
                return
