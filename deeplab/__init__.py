"""DeepLab v3 semantic segmentation."""

import importlib
from typing import TYPE_CHECKING, Any

from deeplab.errors import InputError, RunError, Stopped

if TYPE_CHECKING:
    from deeplab.commands.evaluate import evaluate
    from deeplab.commands.export import export
    from deeplab.commands.import_checkpoint import import_checkpoint
    from deeplab.commands.load import load
    from deeplab.commands.predict import predict
    from deeplab.commands.prepare import prepare
    from deeplab.commands.train import train

__all__ = [
    "InputError",
    "RunError",
    "Stopped",
    "evaluate",
    "export",
    "import_checkpoint",
    "load",
    "predict",
    "prepare",
    "train",
]
__version__ = "0.3.0"


def __getattr__(name: str) -> Any:
    """Import a command on first use, so that `--help` loads no large library."""
    if name not in __all__:
        raise AttributeError(f"module 'deeplab' has no attribute '{name}'")
    return getattr(importlib.import_module(f"deeplab.commands.{name}"), name)
