"""`deeplab.load`"""

from collections.abc import Sequence
from pathlib import Path

from deeplab.checkpoints.manager import CheckpointName
from deeplab.commands.validation import validate_arguments
from deeplab.config import OutputStride
from deeplab.filesystem import resolve_path
from deeplab.inference.backends import ModelSource, open_model
from deeplab.inference.predictor import InferenceOptions, Predictor


@validate_arguments
def load(
    model: str | Path,
    *,
    checkpoint: CheckpointName = "best",
    scales: Sequence[float] = (1.0,),
    flip: bool = False,
    tile: int | None = None,
    output_stride: OutputStride | None = None,
    devices: str | None = None,
) -> Predictor:
    """Open a run or an export, ready to `segment` a path, a Pillow image or an array."""
    options = InferenceOptions(scales, flip, tile)
    source = ModelSource(resolve_path(model), checkpoint, output_stride, devices)
    metadata, forward = open_model(source)
    return Predictor.from_metadata(metadata, forward, options)
