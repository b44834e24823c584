"""Prints the dependencies in pyproject.toml, so that pip can install them without the source.

python scripts/list_requirements.py [EXTRA...]
"""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = [project["optional-dependencies"][name] for name in sys.argv[1:]]
for requirements in (project["dependencies"], *extras):
    print(*requirements, sep="\n")
