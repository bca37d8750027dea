"""A bundle's manifest: building it, and finding everything that is wrong with one."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from cas import limits
from cas.errors import Error, Invalid
from cas.references import digest_of
from versioning.records import canonical, descriptors
from versioning.records.descriptors import ArtifactVersion

_IDENTITY = {"schema_id": "sciencediscovery.bundle", "schema_version": "1"}
_POLICY = {"import_mode": "staged-all-or-nothing", "destructive_overwrite": "reject"}
_SCHEMAS = [{"schema_id": descriptors.SCHEMA[0], "schema_version": descriptors.SCHEMA[1]}]
_SECTIONS = ("manifest_identity", "artifacts", "required_schemas", "verification_policy", "manifest_digest")
_is_digest = re.compile(r"sha256:[0-9a-f]{64}").fullmatch


class Finding(msgspec.Struct):
    category: str
    message: str
    path: str | None = None


class Report(msgspec.Struct):
    is_valid: bool = True
    manifest_digest: str | None = None
    verified_artifacts: int = 0
    errors: list[Finding] = []
    warnings: list[Finding] = []

    def add(self, category: str, message: str, path: str | None = None) -> None:
        self.errors.append(Finding(category, message, path))
        self.is_valid = False

    def require_valid(self) -> str:
        """Raise if there is any error. Otherwise return the manifest's digest."""
        if self.errors:
            first, more = self.errors[0], len(self.errors) - 1
            message = f"{first.category}: {first.message}"
            if more:
                message += f" `bundle verify` lists {more:,} more."
            raise Invalid("INVALID_BUNDLE", message, errors=msgspec.to_builtins(self.errors))
        return str(self.manifest_digest)


def location(entry: ArtifactVersion) -> str:
    """Where an entry's bytes lie in the bundle."""
    return f"files/v{entry.provenance.version}/{entry.logical_path}"


def build(entries: Iterable[ArtifactVersion]) -> dict[str, Any]:
    """The same versions always give the same manifest: it is sorted, and names no time or author of the export."""
    body = {
        "manifest_identity": _IDENTITY,
        "artifacts": msgspec.to_builtins(sorted(entries, key=_order)),
        "required_schemas": _SCHEMAS,
        "verification_policy": _POLICY,
    }
    return body | {"manifest_digest": digest_of(canonical.canonicalize(body))}


def check(manifest: Any) -> tuple[Report, list[ArtifactVersion]]:
    """Returns a report of the manifest's faults, and the entries that are well-formed, whose bytes can be checked."""
    report = Report()
    if not isinstance(manifest, dict):
        report.add("invalid-manifest", "The manifest is not a JSON object.")
        return report, []
    _check_sections(manifest, report)
    _check_digest(manifest, report)
    listed = manifest.get("artifacts", [])
    if not isinstance(listed, list):
        report.add("invalid-manifest", "`artifacts` is not a list.")
        return report, []
    limits.check(len(listed), descriptors.BUNDLE_VERSIONS, "Versions in a bundle")
    entries = [entry for item in listed if (entry := _checked_entry(item, report))]
    if entries != sorted(entries, key=_order):
        report.add("invalid-manifest", "`artifacts` is not sorted by path and version.")
    _check_across_entries(entries, report)
    return report, entries


def _order(entry: ArtifactVersion) -> tuple[str, int]:
    return entry.logical_path, entry.provenance.version


def _check_sections(manifest: dict[str, Any], report: Report) -> None:
    for section in _SECTIONS:
        if section not in manifest:
            report.add("missing-required-section", f"The manifest has no `{section}`.")
    for section in sorted(manifest.keys() - _SECTIONS):
        report.add("invalid-manifest", f"The manifest has an unknown section {section[:80]!r}.")
    for section, expected, category in (
        ("manifest_identity", _IDENTITY, "invalid-manifest"),
        ("verification_policy", _POLICY, "invalid-manifest"),
        ("required_schemas", _SCHEMAS, "unsupported-required-schema"),
    ):
        if manifest.get(section, expected) != expected:
            report.add(category, f"`{section}` is {manifest[section]!r:.200}. This release reads only {expected}.")


def _check_digest(manifest: dict[str, Any], report: Report) -> None:
    body = dict(manifest)
    stated = body.pop("manifest_digest", None)
    try:
        report.manifest_digest = digest_of(canonical.canonicalize(body))
    except Error as error:
        report.add("invalid-manifest", error.message)
    if "manifest_digest" not in manifest:
        return
    if not isinstance(stated, str) or not _is_digest(stated):
        report.add("invalid-manifest-digest", f"{stated!r:.100} is not 'sha256:' and 64 lowercase hex digits.")
    elif report.manifest_digest not in (None, stated):
        report.add("stale-manifest-digest", f"The manifest says {stated}, but hashes to {report.manifest_digest}.")


def _checked_entry(item: Any, report: Report) -> ArtifactVersion | None:
    """The entry, or None after adding its faults to `report`."""
    path = item.get("logical_path") if isinstance(item, dict) else None
    if not isinstance(path, str):
        report.add("invalid-manifest", f"The entry {item!r:.100} has no `logical_path`.")
        return None
    errors_before = len(report.errors)
    digest, size = item.get("raw_byte_digest"), item.get("size_bytes")
    schema = (item.get("schema_id"), item.get("schema_version"))
    try:
        if descriptors.logical_path(path) != path:
            report.add("invalid-artifact-path", f"{path!r} begins or ends with a space.", path)
    except Error as error:
        report.add("invalid-artifact-path", error.message, path)
    if not _is_digest(str(digest)):
        report.add("invalid-artifact-digest", f"{path} has the digest {digest!r:.100}.", path)
    if isinstance(size, int) and size < 0:
        report.add("negative-artifact-size", f"{path} has the size {size}.", path)
    if schema != descriptors.SCHEMA:
        report.add("unsupported-required-schema", f"{path} needs the schema {schema!r:.200}.", path)
    if len(report.errors) > errors_before:
        return None
    try:
        return msgspec.convert(item, ArtifactVersion)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        category = "invalid-provenance-binding" if "provenance" in str(error) else "invalid-manifest"
        report.add(category, f"{path}: {error}.", path)
        return None


def _check_across_entries(entries: list[ArtifactVersion], report: Report) -> None:
    locations: set[str] = set()
    artifact_at: dict[str, str] = {}  # The id of the artifact that each path belongs to.
    ids: set[str] = set()
    for entry in entries:
        provenance, path = entry.provenance, entry.logical_path
        own_ids = (entry.artifact_ref, provenance.version_id)
        if (
            location(entry) in locations
            or artifact_at.setdefault(path, provenance.artifact_id) != provenance.artifact_id
        ):
            report.add("duplicate-artifact-path", f"{path} is listed twice.", path)
        elif entry.artifact_ref != f"{provenance.artifact_id}@{provenance.version}" or not ids.isdisjoint(own_ids):
            report.add("invalid-provenance-binding", f"The ids of {path} disagree, or are another entry's.", path)
        locations.add(location(entry))
        ids.update(own_ids)
    for entry in entries:
        if outside := [uid for uid in entry.provenance.inputs if uid not in ids]:
            message = f"{len(outside):,} of the inputs of {entry.logical_path} are not in the bundle."
            report.warnings.append(Finding("input-not-included", message, entry.logical_path))
