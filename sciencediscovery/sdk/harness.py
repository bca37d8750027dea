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
    """A digest of the given files, and of the Python files in the given folders. By default, of the running script."""
    if sources is None:
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        sources = [script] if script and Path(script).is_file() else []
    elif isinstance(sources, str) or not isinstance(sources, Sequence):
        sources = [sources]
    hashes = []
    with file_errors():
        for path in map(Path, sources):
            files = sorted(path.rglob("*.py")) if path.is_dir() else [path]
            hashes += [(str(file.relative_to(path.parent)), sha256_file(file).hash) for file in files]
    interpreter = f"{platform.python_implementation()} {platform.python_version()}"
    return HarnessBuild(digest_of(jsontext.dump(sorted(hashes))), interpreter)
