"""Print pip constraints that hold each dependency at the lowest version that `pyproject.toml` allows."""

import re
import tomllib
from itertools import chain
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = [requirements for name, requirements in project["optional-dependencies"].items() if name != "dev"]
for requirement in chain(project["dependencies"], *extras):
    name, version = re.match(r"([\w-]+).*?>=([\d.]+)", requirement).groups()
    print(f"{name}=={version}")
