"""`cas`, `versioning` and `artifacts` are top-level packages, so a user's module of the same name can hide one."""

import os
from importlib.util import find_spec

# The folder that holds our four packages. `cas.INSTALL_FOLDER` is the same, but `cas` may be the one that is hidden.
_INSTALL_FOLDER = os.path.dirname(os.path.dirname(__file__))


def require(*names: str) -> None:
    """Raise if a user's module hides one of these packages. Importing it instead would run it, and fail obscurely."""
    for name in names:
        found, ours = find_spec(name), os.path.join(_INSTALL_FOLDER, name, "__init__.py")
        if found and found.origin and os.path.realpath(found.origin) != os.path.realpath(ours):
            raise ImportError(
                f"{found.origin} hides ScienceDiscovery's own package `{name}`. "
                "Rename it, or move it into a package of yours.",
                name=name,
                path=found.origin,
            )
