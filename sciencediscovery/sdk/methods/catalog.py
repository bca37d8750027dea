"""A project's artifacts, bundles, executions and audit records."""

from typing import Unpack

from sciencediscovery.protocol import artifacts as ops
from sciencediscovery.protocol.backend import ProjectConnection
from sciencediscovery.recording.outbox import Outbox
from sciencediscovery.recording.workspaces import PathLike
from sciencediscovery.sdk import executions
from sciencediscovery.sdk.artifacts import Artifacts, VersionsLike, targets_of
from sciencediscovery.sdk.audit import Audit


class Catalog(ProjectConnection):
    @property
    def artifacts(self) -> Artifacts:
        return Artifacts(self)

    @property
    def audit(self) -> Audit:
        return Audit(self)

    def execute(
        self, command: executions.Command, *, workspace: PathLike = ".", **options: Unpack[executions.Options]
    ) -> executions.Executed:
        """Run and record a list of arguments, or a line for `/bin/sh`. A failed command is a result, not an error."""
        return executions.Execution(self, command, workspace, options).perform()

    def export_bundle(self, versions: VersionsLike, destination: PathLike, *, with_inputs: bool = False) -> str:
        """Write versions to a ZIP file, if asked with all that they came from. Returns the manifest's digest."""
        from sciencediscovery.exchange.bundles import archives  # zipfile is slow to import

        manifest = self.backend.call(ops.MakeManifest(targets_of(versions), with_inputs))
        archives.write(self.backend, manifest, destination)
        return str(manifest["manifest_digest"])

    def import_bundle(self, path: PathLike) -> ops.BundleImported:
        """Add all of a bundle's versions, or none. What the project has already is never replaced."""
        from sciencediscovery.exchange.bundles import archives

        with archives.Bundle(path) as bundle:
            bundle.report.require_valid()
            outbox = Outbox(self.backend)
            for blob in bundle.blobs:
                outbox.add(blob)
            return outbox.send(ops.ImportBundle(bundle.manifest), *(blob.ref for blob in bundle.blobs))
