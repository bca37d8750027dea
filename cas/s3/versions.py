"""Deleting the old versions that a bucket with versioning keeps of deleted keys."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from cas.batching import batches
from cas.references import POOLS
from cas.s3 import tables
from cas.s3.bucket import Bucket, NotAllowed, Version
from cas.stores import Freed, OldVersions

_OUR_KEY = re.compile(r"[a-z-]+/([0-9a-f]{64})\.[0-9a-f]{16}")


def clear(bucket: Bucket, hidden: Freed) -> OldVersions:
    """We list the whole bucket, and so also find what earlier collections were not allowed to delete."""
    if not hidden.files and not _is_known_to_have_versioning(bucket):
        return OldVersions()
    try:
        deleted = _deleted_keys(bucket)
    except NotAllowed as refusal:
        return OldVersions(kept=hidden, refusal=str(refusal))
    copies = [version for versions in deleted.values() for version in versions if not version.is_marker]
    refused = _delete(bucket, copies)
    # Markers go last, and only with all their versions. Without its marker, a key would count as not deleted.
    markers = [version for key in deleted.keys() - refused.keys() for version in deleted[key] if version.is_marker]
    _delete(bucket, markers)
    return OldVersions(
        freed=_total([copy for copy in copies if copy.key not in refused]),
        kept=_total([copy for copy in copies if copy.key in refused]),
        refusal=next(iter(refused.values()), ""),
    )


def _is_known_to_have_versioning(bucket: Bucket) -> bool:
    with suppress(NotAllowed):
        return bucket.has_versioning()
    return False


def _deleted_keys(bucket: Bucket) -> dict[str, list[Version]]:
    """The versions of each deleted key that no object names. If an object does, they are the way to restore it."""
    deleted = defaultdict[str, list[Version]](list)
    digests: dict[str, str] = {}
    for version in _all_versions(bucket):
        if version.is_marker and version.is_latest and (found := _OUR_KEY.fullmatch(version.key)):
            digests[version.key] = f"sha256:{found[1]}"
        if version.key in digests:
            deleted[version.key].append(version)
    for batch in batches(digests.values()):
        for key in tables.objects().filter(digest__in=batch).values_list("key", flat=True):
            deleted.pop(key, None)
    return deleted


def _all_versions(bucket: Bucket) -> Iterator[Version]:
    for pool in POOLS:
        yield from bucket.versions(f"{pool}/")


def _delete(bucket: Bucket, versions: list[Version]) -> dict[str, str]:
    try:
        return bucket.delete_versions(versions)
    except NotAllowed as refusal:
        return {version.key: str(refusal) for version in versions}


def _total(versions: list[Version]) -> Freed:
    return Freed(len({version.key for version in versions}), sum(version.size for version in versions))
