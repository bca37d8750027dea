"""A project's artifacts, bundles, executions and audit records."""

from collections.abc import Iterable
from typing import Unpack

from sciencediscovery.protocol import artifacts as ops
from sciencediscovery.protocol.backend import ProjectConnection, masker_of
from sciencediscovery.recording.outbox import Outbox
from sciencediscovery.recording.workspaces import PathLike
from sciencediscovery.sdk import executions
from sciencediscovery.sdk.artifacts import Artifacts, VersionsLike, targets_of
from sciencediscovery.sdk.audit import Audit


class Catalog(ProjectConnection):
    @property
    def artifacts(self) -> Artifacts:
        """Declare, find, read and materialize artifacts."""
        return Artifacts(self)

    @property
    def audit(self) -> Audit:
        """Add and read audit records. For the operators' log, see `audit_log`."""
        return Audit(self)

    def execute(
        self, command: executions.Command, *, workspace: PathLike = ".", **options: Unpack[executions.Options]
    ) -> executions.Executed:
        """Run a command in `workspace`, and record its code, output, environment and the files that it changed.

        `command` is a list of arguments, or a line for `/bin/sh`. A command that fails does not raise, so check
        `exit_code`. `docs/artifacts.md` explains the options.
        """
        return executions.CommandRecorder(self, command, workspace, options).run()

    def export_bundle(
        self,
        versions: VersionsLike,
        destination: PathLike,
        *,
        with_inputs: bool = False,
        allow_secrets: bool = False,
        allow_findings: Iterable[str] = (),
    ) -> str:
        """Write artifact versions to a ZIP file, and return the digest of its manifest.

        `with_inputs` adds the versions that they were made from, however indirectly. Likely secrets stop the
        export, as in `export_run`.
        """
        from sciencediscovery.exchange.bundles import archives  # zipfile is slow to import
        from sciencediscovery.exchange.secrets import Scanner

        manifest = self.backend.call(ops.MakeManifest(targets_of(versions), with_inputs))
        scanner = None if allow_secrets else Scanner(masker_of(self), allow_findings)
        archives.write(self.backend, manifest, destination, scanner)
        return str(manifest["manifest_digest"])

    def import_bundle(self, path: PathLike) -> ops.BundleImported:
        """Add the versions in a bundle: all of them or, after an error, none. No existing version is replaced."""
        from sciencediscovery.exchange.bundles import archives

        with archives.Bundle(path) as bundle:
            bundle.report.require_valid()
            outbox = Outbox(self.backend)
            for blob in bundle.blobs:
                outbox.add(blob)
            return outbox.send(ops.ImportBundle(bundle.manifest), *(blob.ref for blob in bundle.blobs))
