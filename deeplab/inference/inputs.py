"""Reads a user's file, Pillow image or array as a model's input, one window at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from deeplab import images, tiff
from deeplab.datasets.bands import create_preview, fill_nodata, format_accepted_bands
from deeplab.errors import InputError
from deeplab.rasters import Channels, Raster, Window
from deeplab.schemas import BandEncoding, LabelEncoding

BLOCK_PIXELS = 2**22  # read at a time, in a pass over the whole image

type ImageSource = str | Path | Image.Image | np.ndarray


class InputImage:
    def __init__(
        self,
        name: object,
        size: tuple[int, ...],
        read_channels: Callable[[Window], Channels],
        encoding: LabelEncoding,
    ) -> None:
        """`size` is the height and width. Raise unless the model takes the image's bands."""
        self.name, self.size, self.read_channels = name, size, read_channels
        self.bands = bands = encoding.bands
        if not all(size):
            raise InputError(f"{name}: has no pixels.")
        raster = self.read_raster(np.s_[0:1, 0:1])
        count, dtype = raster.source_band_count, raster.pixels.dtype.name
        if not (bands.accepts(count, dtype) if bands else count in (1, 3)):
            raise InputError(
                f"{name}: has {count} {dtype} bands, but the model takes "
                f"{format_accepted_bands(bands)}."
            )
        self.pixel_range = encoding.pixel_range
        if not (bands or self.pixel_range or dtype == "uint8"):
            self.pixel_range = self.compute_value_range()

    def split_rows(self) -> Iterator[Window]:
        height, width = self.size
        for top in range(0, height, row_count := -(-BLOCK_PIXELS // width)):
            yield np.s_[top : min(top + row_count, height), 0:width]

    def read_raster(self, window: Window) -> Raster:
        numbers = self.bands.numbers if self.bands else None
        return images.select_bands(self.read_channels(window), self.name, numbers)

    def compute_value_range(self) -> images.PixelRange:
        extremes: list[float] = []
        for pixels, is_valid, *_ in map(self.read_raster, self.split_rows()):
            values = pixels if is_valid is None else pixels[is_valid]
            extremes += [float(values.min()), float(values.max())] if values.size else []
        return min(extremes, default=0), max(extremes, default=0)

    def read_window(self, window: Window) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the network's input, and which pixels are valid unless all are."""
        raster = self.read_raster(window)
        if not self.bands:
            return images.convert_raster_to_rgb(raster, self.pixel_range), raster.is_valid
        float_bands = self.bands.model_copy(update={"dtype": "float32"})
        return fill_nodata(raster, float_bands), raster.is_valid

    def read_preview(self) -> np.ndarray:
        """Return the whole image as uint8 RGB."""
        blocks = (self.read_window(window)[0] for window in self.split_rows())
        return np.vstack([create_preview(block, self.bands) for block in blocks])


def list_pages(path: Path, bands: BandEncoding | None) -> list[tiff.Page | None]:
    """Return a file's images. Pages are the bands of one image if the model takes that many."""
    pages = tiff.list_pages(path, path) if tiff.is_tiff(path) else []
    if len(pages) < 2:
        return [None]
    if bands and len(pages[0].offsets) == 1:
        with tiff.open_tiff(path, path) as file:
            count = file.pages.first.samplesperpixel
        if count not in bands.source_counts and count * len(pages) in bands.source_counts:
            return [tiff.merge_pages(pages)]
    return [*pages]


def wrap_channels(name: object, channels: Channels, encoding: LabelEncoding) -> InputImage:
    def slice_channels(window: Window) -> Channels:
        return channels._replace(array=channels.array[window])

    return InputImage(name, channels.array.shape[:2], slice_channels, encoding)


def open_page(path: Path, page: tiff.Page | None, encoding: LabelEncoding) -> InputImage:
    if tiff.is_tiff(path) and (size := tiff.find_windowed_size(path, page)):
        return InputImage(path, size, partial(images.read_channels, path, path, page), encoding)
    channels = images.read_channels(path, path, page)._replace(original=None)
    return wrap_channels(path, channels, encoding)


def open_input(image: ImageSource, encoding: LabelEncoding) -> InputImage:
    if isinstance(image, str | Path):
        if len(pages := list_pages(path := Path(image).expanduser(), encoding.bands)) > 1:
            raise InputError(f"{path}: has {len(pages)} pages. Pass a stack to deeplab.predict.")
        return open_page(path, pages[0], encoding)
    if isinstance(image, Image.Image):
        return wrap_channels("image", images.decode_channels(image), encoding)
    if not isinstance(image, np.ndarray):
        raise InputError(f"image: must be a path, a Pillow image or an array, not {type(image)}.")
    if image.ndim not in (2, 3) or not image.size or image.dtype.kind not in "buif":
        raise InputError(
            f"image: must be [height, width, bands] or gray, not {image.dtype} {image.shape}."
        )
    array = np.atleast_3d(image)
    if not encoding.bands:
        if image.dtype != np.uint8 and not encoding.pixel_range:
            raise InputError(f"image: this model takes uint8 in 0..255, not {image.dtype}.")
        array = array[..., :-1] if array.shape[2] in (2, 4) else array  # without alpha
    return wrap_channels("image", Channels(array), encoding)
