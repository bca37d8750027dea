"""The `sciencediscovery` command. Each module here adds its verbs, and imports what they need only when they run."""

import pkgutil
from importlib import import_module

from sciencediscovery.cli.base import main

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")

__all__ = ["main"]
