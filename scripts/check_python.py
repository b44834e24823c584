"""A build hook that adds instructions to pip's bare "requires a different Python" error."""

import os
import sys
from pathlib import Path

from hatchling.metadata.plugin.interface import MetadataHookInterface


class PythonVersionCheck(MetadataHookInterface):
    def update(self, metadata: dict[str, object]) -> None:
        version = Path(self.root, ".python-version").read_text().strip()
        # Only pip is stopped: `python -m build` makes a valid wheel on any version.
        if "PIP_BUILD_TRACKER" in os.environ and not sys.version.startswith(f"{version}."):
            sys.exit(
                f"deeplab needs Python {version}, because TensorFlow has no build for a later "
                f"version. Install it with `uv python install {version}` or `pyenv install "
                f"{version}`, then run pip in an environment made by `python{version} -m venv`."
            )
