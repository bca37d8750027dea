"""`cas`, `versioning` and `artifacts` are top-level packages, so a user's module of the same name can hide one."""

import os
from importlib.util import find_spec

_HOME = os.path.dirname(os.path.dirname(__file__))


def require(*names: str) -> None:
    """Name the module that is in the way, before importing it would run it and fail obscurely."""
    for name in names:
        found, ours = find_spec(name), os.path.join(_HOME, name, "__init__.py")
        if found and found.origin and os.path.realpath(found.origin) != os.path.realpath(ours):
            raise ImportError(
                f"{found.origin} hides ScienceDiscovery's own package `{name}`. "
                "Rename it, or move it into a package of yours.",
                name=name,
                path=found.origin,
            )
