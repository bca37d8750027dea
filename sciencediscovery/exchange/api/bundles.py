"""Exporting and importing bundles of artifact versions."""

from typing import Any

from artifacts import portable
from sciencediscovery.exchange.bundles import manifests
from sciencediscovery.protocol import artifacts as ops
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.handlers import handles


@handles
def make_manifest(op: ops.MakeManifest, caller: Caller) -> dict[str, Any]:
    versions = portable.chosen(caller.project, op.versions, with_inputs=op.with_inputs)
    return manifests.build([version.entry for version in versions])


@handles
def import_bundle(op: ops.ImportBundle, caller: Caller) -> ops.BundleImported:
    report, entries = manifests.check(op.manifest)
    digest = report.require_valid()
    return ops.BundleImported(digest, len(entries), portable.import_versions(caller.project, caller.blobs, entries))
