"""The `sciencediscovery` command. Each module here adds its verbs, and imports what they need only when they run."""

import atexit
import gc
import pkgutil
import sys
from importlib import import_module

try:
    import cas  # noqa: F401 - it refuses Windows, which the command says without a traceback
except ImportError as error:
    sys.exit(str(error))

from sciencediscovery.cli.base import main

# A command makes many objects and few cycles. With its default thresholds, Python's cycle collector would take a
# sixth of a short command's time.
gc.set_threshold(50_000, 10, 100)
atexit.register(gc.freeze)

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")

__all__ = ["main"]
