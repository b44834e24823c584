"""The mask as a palette PNG of class indices."""

from pathlib import Path

from PIL import Image, PngImagePlugin

from deeplab.filesystem import read_bytes
from deeplab.images import create_palette_image
from deeplab.writers.writer import Prediction, Writer


def save_png(image: Image.Image, path: Path) -> None:
    signature = PngImagePlugin.PngInfo()
    signature.add_text("Software", "deeplab")
    image.save(path, "PNG", pnginfo=signature, compress_level=1)


def is_own_png(path: Path) -> bool:
    return b"tEXtSoftware\0deeplab" in read_bytes(path, 1024)  # before the pixels, after a palette


def write_mask(path: Path, prediction: Prediction) -> None:
    save_png(create_palette_image(prediction.mask, prediction.encoding.colors), path)


WRITER = Writer(".png", write_mask, is_own_png)
