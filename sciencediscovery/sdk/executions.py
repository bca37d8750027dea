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
from sciencediscovery.protocol.backend import Backend, ProjectConnection, masker_of
from sciencediscovery.protocol.runs import GetRun
from sciencediscovery.recording.outbox import Outbox
from sciencediscovery.recording.workspaces import PathLike
from sciencediscovery.sdk import processes
from sciencediscovery.sdk.artifacts import EXECUTION_VARIABLE, VersionsLike, targets_of
from sciencediscovery.sdk.audit import without_kind
from sciencediscovery.sdk.workspace_files import WorkspaceFiles
from versioning.payloads import variables
from versioning.payloads.audit_fields import AuditFields
from versioning.records import audits
from versioning.records.descriptors import moment
from versioning.trees.lock import without_workspace_lock

Command = str | Sequence[PathLike]

_SCRIPT_SUFFIXES = (".py", ".r", ".rmd", ".qmd", ".jl", ".sh", ".js", ".ts", ".m", ".pl", ".rb", ".sql", ".ipynb")
# Linux limits an environment variable to this size, so no secret that we mask is longer.
_LONGEST_SECRET = 128 * 1024


class Options(TypedDict, total=False):
    """The options of `execute`. `docs/artifacts.md` explains each."""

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
    """A command that has run. `id` is that of its audit record, and `fields` is all that was recorded."""

    id: str
    fields: audits.Execution
    _backend: Backend

    @property
    def exit_code(self) -> int:
        """As a shell reports it: 127 if there is no such program, and 128 + N after signal N."""
        return self.fields.exit_code

    @property
    def derivations(self) -> list[audits.Derivation]:
        """The files that the command created or modified."""
        return self.fields.derivations

    @property
    def stdout(self) -> str:
        """The command's standard output, read from the store. Secrets in it are masked."""
        return read_object(self._backend, self.fields.stdout).decode(errors="backslashreplace")

    @property
    def stderr(self) -> str:
        """The command's standard error, read from the store. Secrets in it are masked."""
        return read_object(self._backend, self.fields.stderr).decode(errors="backslashreplace")


def _store_variables(project: ProjectConnection) -> dict[str, str]:
    """Environment variables that point the command's own SDK or CLI calls at this project.

    They never add a token, because the command may be code that a model wrote. It can only inherit one.
    """
    backend: Any = project.backend
    if project.data_dir:
        settings = {"URL": "", "DATA_DIR": str(project.data_dir)}
    else:
        settings = {"URL": backend.url}
        if config.setting("TOKEN") != project.secrets.get("SCIENCEDISCOVERY_TOKEN"):
            settings["TOKEN"] = ""  # The inherited token may be for another server, so do not send it to this one.
    settings["PROJECT"] = backend.project
    return {f"SCIENCEDISCOVERY_{name}": value for name, value in settings.items()}


class CommandRecorder:
    """Runs one command and records it.

    The constructor checks the options, the run and the inputs, so that we do not run a command and then fail to record
    it. The workspace is not locked while the command runs, because it may itself declare, materialize or snapshot.
    """

    def __init__(self, project: ProjectConnection, command: Command, workspace: PathLike, options: Options) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise Invalid("INVALID_REQUEST", f"`execute` has no option {min(unknown)!r}.")
        self._argv = ["/bin/sh", "-c", command] if isinstance(command, str) else [os.fsdecode(word) for word in command]
        if not command or "\0" in "".join(self._argv):
            raise Invalid("INVALID_REQUEST", "A command is a shell line or a list of arguments, with no NUL in it.")
        self._backend, self._options = project.backend, options
        self._workspace = WorkspaceFiles(project, workspace)
        self._workspace.require()

        producer = {name: options.get(name) for name in ("session", "run", "turn")}
        self._operation = parse(RecordAudit, {"kind": "execution", "fields": {}, "id": str(uuid.uuid4()), **producer})
        if self._operation.run:
            self._backend.call(GetRun(self._operation.run))  # Raises if there is no such run.
        named = [self._backend.call(GetVersion(target)).version_id for target in targets_of(options.get("inputs", ()))]
        self._inputs = list(dict.fromkeys([*named, *options.get("materialized", ()), *self._workspace.materialized()]))

        passed = options.get("env", {})
        # Python buffers what it prints to a pipe, and we want to show the output as it comes.
        self._variables = {"PYTHONUNBUFFERED": "1", **os.environ, **_store_variables(project), **passed}
        self._masker = masker_of(project)
        self._masker.add_variables(self._variables)
        self._recorded_variables = self._masker.mask_variables(variables.recordable(self._variables, passed))
        self._code = self._masked_command(command if isinstance(command, str) else self._argv)
        self._outbox = Outbox(self._backend)
        self._audit_fields = AuditFields(self._outbox.add, self._masker)

    def run(self) -> Executed:
        """After Ctrl-C the command is stopped and recorded, and only then is `KeyboardInterrupt` raised."""
        uid = str(self._operation.id)
        exclude, echo = self._options.get("exclude", ()), self._options.get("echo", True)
        with (
            file_errors(),
            without_workspace_lock(self._workspace.path),
            tempfile.NamedTemporaryFile() as out,
            tempfile.NamedTemporaryFile() as err,
        ):
            before = self._workspace.stamps(exclude)
            scripts = self._scripts()
            started_at = moment()
            workspace_key = self._workspace.key
            ended = processes.run(
                self._argv,
                self._workspace.path,
                self._variables | {EXECUTION_VARIABLE: uid},
                processes.Tee(out, sys.stdout if echo else None),
                processes.Tee(err, sys.stderr if echo else None),
                self._options.get("timeout"),
            )
            finished_at = moment()
            after = self._workspace.stamps(exclude)
            fields = audits.Execution(
                status=ended.status,
                command=shown(self._code)[:2_000],
                code=self._audit_fields.store(self._code, "code"),
                stdout=self._store_output(out),
                stderr=self._store_output(err),
                environment=self._audit_fields.store(self._recorded_variables, "environment"),
                exit_code=ended.exit_code,
                started_at=started_at,
                finished_at=finished_at,
                working_directory=shown(self._workspace.path),
                workspace=workspace_key,
                scripts=scripts,
                inputs=self._inputs,
                deleted=sorted(map(shown, before.keys() - after.keys())),
            )
            changed = [path for path, stamp in after.items() if before.get(path) != stamp]
            for path in sorted(changed):
                self._add_changed_file(fields, path, is_new=path not in before)
            self._send(fields)
        if ended.interrupt:
            raise ended.interrupt
        return Executed(uid, fields, self._backend)

    def _scripts(self) -> list[audits.Script]:
        """The scripts in the workspace that the command line names. Read them before the command can change them."""
        words = self._argv
        if len(words) > 2 and words[1] == "-c":  # As in `sh -c LINE`, where the words of LINE name the scripts.
            with suppress(ValueError):
                words = shlex.split(words[2])
        found = {}
        for position, word in enumerate(words):
            if word.lower().endswith(_SCRIPT_SUFFIXES) or (position == 0 and "/" in word):
                with suppress(Error, OSError):
                    path = self._workspace.relative(Path(word))
                    if (self._workspace.path / path).stat().st_size <= CHUNK:
                        masked = blob_of(self._masker.mask_bytes(self._workspace.read(path).read()), media_type=TEXT)
                        found[path] = audits.Script(path=path, content=as_state_ref(self._audit_fields.keep(masked)))
        return list(found.values())

    def _masked_command(self, command: str | list[str]) -> str:
        """The command as a shell line, without the known secrets and without any that its options hold."""
        if not isinstance(command, str):
            return shlex.join(self._masker.mask(self._masker.mask_settings(command, "command")))
        with suppress(ValueError):  # Only as separate words is the value in `--password VALUE` recognised.
            self._masker.mask_settings(shlex.split(command), "command")
        return str(self._masker.mask(self._masker.mask_settings(command, "command")))

    def _store_output(self, file: IO[bytes]) -> Ref:
        """Mask the secrets in a file of output, in place, and add the file to the record.

        The end of each chunk is held back and masked again with the next, because a secret may span the two.
        """
        with tempfile.TemporaryFile() as masked:
            file.seek(0)
            held = b""
            while chunk := file.read(CHUNK):
                held = self._masker.mask_bytes(held + chunk)
                masked.write(held[:-_LONGEST_SECRET])
                held = held[-_LONGEST_SECRET:]
            masked.write(held)
            masked.seek(0)
            file.seek(0)
            shutil.copyfileobj(masked, file)
        file.truncate()
        file.flush()
        return self._audit_fields.keep(blob_of_file(file.name, media_type=TEXT))

    def _add_changed_file(self, fields: audits.Execution, path: str, *, is_new: bool) -> None:
        try:
            blob = blob_of_file(self._workspace.path / path, "data")
        except (Error, OSError):
            fields.unrecorded.append(shown(path))
            return
        assert isinstance(blob.ref, DataRef)
        self._outbox.add(blob)
        fields.derivations.append(
            audits.Derivation(path=shown(path), change="created" if is_new else "modified", content=blob.ref)
        )

    def _send(self, fields: audits.Execution) -> None:
        """Store the record. A file that a background process is still writing is listed as unrecorded, not stored."""
        while True:
            self._operation.fields = without_kind(fields)
            try:
                self._outbox.send(
                    self._operation, *self._audit_fields.refs, *(file.content for file in fields.derivations)
                )
            except Conflict as error:
                root = shown(self._workspace.path)
                busy = [file for file in fields.derivations if error.facts.get("path") == f"{root}/{file.path}"]
                if error.code != "FILE_CHANGED" or not busy:
                    raise
                fields.derivations.remove(busy[0])
                fields.unrecorded.append(busy[0].path)
            else:
                return
