"""Identifying the code that drives an agent."""

import platform
import sys
from collections.abc import Sequence
from pathlib import Path

from cas.errors import file_errors
from cas.references import digest_of, sha256_file
from sciencediscovery.recording.workspaces import PathLike
from versioning.records import jsontext
from versioning.records.kinds import HarnessBuild


def harness_build(sources: Sequence[PathLike] | PathLike | None) -> HarnessBuild:
    """A digest of files, and of the Python files in folders. By default, of the running script."""
    if sources is None:
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        sources = [script] if script and Path(script).is_file() else []
    with file_errors():
        hashes = [
            (str(file.relative_to(path.parent)), sha256_file(file).hash)
            for path in map(
                Path, [sources] if isinstance(sources, str) or not isinstance(sources, Sequence) else sources
            )
            for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])
        ]
    return HarnessBuild(
        digest_of(jsontext.dump(sorted(hashes))), f"{platform.python_implementation()} {platform.python_version()}"
    )
