"""Content-addressed bytes, and the rows that say which project holds them."""

import os
import sys

if sys.platform == "win32":
    raise ImportError("ScienceDiscovery does not run on Windows itself. Install it in WSL 2 (`wsl --install`).")

# The folder that holds this package and its siblings. A child process gets it, to import the same code.
INSTALL_FOLDER = os.path.dirname(os.path.dirname(__file__))
