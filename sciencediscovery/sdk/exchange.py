"""Exporting and importing runs."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from cas.blobs import shown
from cas.durability import sync_directory
from cas.errors import Conflict, Invalid, file_errors
from sciencediscovery.operations.exchange import Exported, ImportedRuns
from sciencediscovery.sdk.backend import Connected
from sciencediscovery.sdk.workspaces import PathLike
from versioning.payloads.masking import Masker

if TYPE_CHECKING:
    from sciencediscovery.exchange.layout import Sink

Progress = Callable[[str], None]


def _quietly(_text: str) -> None:
    pass


class Exchange(Connected):
    def export_run(
        self,
        run_id: str,
        destination: PathLike,
        *,
        format: Literal["oci", "atif"] = "oci",  # noqa: A002
        allow_secrets: bool = False,
        progress: Progress = _quietly,
    ) -> Exported:
        """Write a run, whole or not at all. An OCI layout is a folder, or an archive if its name ends in `.tar`."""
        from sciencediscovery.exchange.exporting import export_layout
        from sciencediscovery.transcripts.atif_export import export_atif

        if format not in ("oci", "atif"):
            raise Invalid("INVALID_REQUEST", f"The format is 'oci' or 'atif', not {format!r}.")
        path = Path(destination).resolve()
        if self.data_dir and path.is_relative_to(self.data_dir.resolve()):
            raise Invalid("INVALID_DESTINATION", f"An export must lie outside the data directory {self.data_dir}.")
        if format == "atif":
            written = export_atif(self, run_id, destination, allow_secrets=allow_secrets)
            return Exported([run_id], notes=written.notes)
        with file_errors(), _new_layout(path, is_archive=os.fspath(destination).lower().endswith(".tar")) as sink:
            known = None if allow_secrets else Masker(self.secrets)
            return export_layout(self.backend, run_id, sink, known=known, progress=progress)

    def import_path(
        self, path: PathLike, *, tag: str | None = None, agent: str | None = None, progress: Progress = _quietly
    ) -> ImportedRuns:
        """Import an OCI layout, as a folder or tar, or a file of transcripts. Importing it again adds nothing.

        `tag` chooses among a layout's manifests. `agent` names the runs of a transcript that does not.
        """
        from sciencediscovery.exchange.importing import import_layout
        from sciencediscovery.exchange.layout import Layout, is_layout
        from sciencediscovery.transcripts.importing import import_file

        with file_errors():
            if not is_layout(Path(path)):
                imported = import_file(self, path, agent=agent, progress=progress)
                return ImportedRuns(imported.runs, imported.subagents, notes=imported.notes)
            if Path(path).is_dir():
                return import_layout(self.backend, Layout(Path(path)), tag=tag, progress=progress)
            with open(path, "rb") as archive:
                return import_layout(self.backend, Layout(archive), tag=tag, progress=progress)


@contextmanager
def _new_layout(path: Path, *, is_archive: bool) -> Iterator["Sink"]:
    """Built beside `path`, which appears only if the block succeeds."""
    from sciencediscovery.exchange.layout import FolderSink, TarSink

    if path.exists() and (is_archive or not path.is_dir() or any(path.iterdir())):
        raise Conflict("DESTINATION_EXISTS", f"{shown(path)} exists. Remove it, or export to another name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as folder:
        partial = Path(folder, "layout")
        if is_archive:
            with open(partial, "wb") as file:
                yield TarSink(file)
                file.flush()
                os.fsync(file.fileno())
        else:
            yield FolderSink(partial)
            sync_directory(partial / "blobs" / "sha256")
            sync_directory(partial)
        partial.rename(path)
    sync_directory(path.parent)
