"""Exporting and importing runs."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from cas.errors import Invalid, file_errors
from sciencediscovery.protocol.backend import ProjectConnection, masker_of
from sciencediscovery.protocol.exchange import Exported, ImportedRuns
from sciencediscovery.recording.workspaces import PathLike

OnProgress = Callable[[str], None]


def _ignore_progress(_text: str) -> None:
    pass


class Exchange(ProjectConnection):
    def export_run(
        self,
        run_id: str,
        destination: PathLike,
        *,
        format: Literal["oci", "atif"] = "oci",  # noqa: A002
        allow_secrets: bool = False,
        allow_findings: Iterable[str] = (),
        progress: OnProgress = _ignore_progress,
    ) -> Exported:
        """Export a run with its subagents. The export is written whole or not at all, and replaces no file.

        `"oci"` writes all that another store needs to import the run: as a tar archive if `destination` ends in `.tar`,
        and otherwise as a folder. `"atif"` writes only the conversation.

        If the export would hold likely secrets, this raises `SECRETS_FOUND`. `allow_findings` takes the ids of those
        that are harmless, and `allow_secrets` skips the scan.
        """
        from sciencediscovery.exchange.destinations import building, require_free
        from sciencediscovery.exchange.oci.exporting import export_layout
        from sciencediscovery.exchange.oci.layout import FolderSink, TarSink
        from sciencediscovery.exchange.secrets import Scanner
        from sciencediscovery.exchange.transcripts.atif_export import export_atif

        if format not in ("oci", "atif"):
            raise Invalid("INVALID_REQUEST", f"The format is 'oci' or 'atif', not {format!r}.")
        path = Path(destination).resolve()
        if self.data_dir and path.is_relative_to(self.data_dir.resolve()):
            raise Invalid("INVALID_DESTINATION", f"An export must lie outside the data directory {self.data_dir}.")
        if format == "atif":
            written = export_atif(self, run_id, destination, allow_secrets=allow_secrets, allow_findings=allow_findings)
            return Exported([run_id], notes=written.notes)
        is_archive = os.fspath(destination).lower().endswith(".tar")
        scanner = None if allow_secrets else Scanner(masker_of(self), allow_findings)
        with file_errors():
            require_free(path, for_folder=not is_archive)
            with building(path) as partial, ExitStack() as files:
                sink = TarSink(files.enter_context(open(partial, "wb"))) if is_archive else FolderSink(partial)
                return export_layout(self.backend, run_id, sink, scanner=scanner, progress=progress)

    def import_path(
        self,
        path: PathLike,
        *,
        tag: str | None = None,
        agent: str | None = None,
        progress: OnProgress = _ignore_progress,
    ) -> ImportedRuns:
        """Import runs from an OCI layout, in a folder or a tar archive, or from a transcript file.

        Importing the same thing again adds nothing. `tag` chooses a manifest if the layout has several. `agent` is the
        agent's name for a transcript that gives none.
        """
        from sciencediscovery.exchange.oci.importing import import_layout
        from sciencediscovery.exchange.oci.layout import Layout, is_layout
        from sciencediscovery.exchange.transcripts.importing import import_file

        with file_errors():
            if not is_layout(Path(path)):
                imported = import_file(self, path, agent=agent, progress=progress)
                return ImportedRuns(imported.runs, imported.subagents, notes=imported.notes)
            if Path(path).is_dir():
                return import_layout(self.backend, Layout(Path(path)), tag=tag, progress=progress)
            with open(path, "rb") as archive:
                return import_layout(self.backend, Layout(archive), tag=tag, progress=progress)
