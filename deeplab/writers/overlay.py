"""The mask blended over the image."""

from pathlib import Path

from deeplab.images import overlay_mask
from deeplab.writers.mask import is_own_png, save_png
from deeplab.writers.writer import Prediction, Writer


def write_overlay(path: Path, prediction: Prediction) -> None:
    image, mask, encoding = prediction
    save_png(overlay_mask(image.read_preview(), mask, encoding.colors), path)


WRITER = Writer("_overlay.png", write_overlay, is_own_png)
