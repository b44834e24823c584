"""Turns a file's decoded channels into bands: selection, transparency and nodata."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

MAX_PIXELS = 400_000_000
MAX_BANDS = 32
SIZE_ADVICE = f"the limit is {MAX_PIXELS // 10**6} megapixels. Split it into tiles."
FLOAT_NODATA = -9999  # by convention, also in files that do not declare it
MAX_MAGNITUDE = 1e30  # GDAL and ArcGIS fill with the extremes of float32

type Window = tuple[slice, slice]  # rows and columns, each with a start and a stop in the image


class Channels(NamedTuple):
    """The upright values that a file stores."""

    array: np.ndarray  # [height, width, channels]
    alpha_index: int | None = None
    nodata: float | None = None
    is_georeferenced: bool = False
    orientation: int = 1  # the EXIF orientation that was applied
    palette: np.ndarray | None = None  # [values, 3], if `array` holds indices
    is_inverted: bool = False  # viewers show 0 as white
    original: tuple[bytes, Image.Image] | None = None  # if Pillow decoded the file


class Raster(NamedTuple):
    pixels: np.ndarray  # [height, width, bands], and 0 where not valid
    is_valid: np.ndarray | None  # [height, width]; None if every pixel is valid
    source_band_count: int  # before the selection
    has_transparency: bool


def find_valid_pixels(pixels: np.ndarray, nodata: float | None) -> np.ndarray | None:
    is_valid = None
    if pixels.dtype.kind == "f":
        is_valid = (abs(pixels) < np.float32(MAX_MAGNITUDE)).all(2)  # False for NaN too
        nodata = FLOAT_NODATA if nodata is None else nodata
    if nodata is not None and abs(nodata) < MAX_MAGNITUDE:
        # In a single band, 0 and any 8-bit value are also ordinary measurements.
        combine = np.any if nodata == 0 or pixels.dtype == np.uint8 else np.all
        has_data = combine(pixels != nodata, axis=2)
        is_valid = has_data if is_valid is None else is_valid & has_data
    return is_valid


def create_raster(channels: Channels, band_numbers: Sequence[int] | None = None) -> Raster:
    """`band_numbers` count from 1. The alpha channel is a band only if they include it."""
    pixels, alpha_index = channels.array, channels.alpha_index
    channel_count = pixels.shape[2]
    indices = [number - 1 for number in band_numbers or ()]
    alpha = None if alpha_index is None or alpha_index in indices else pixels[..., alpha_index]
    if indices or alpha is not None:
        pixels = pixels.take(indices or [i for i in range(channel_count) if i != alpha_index], 2)
    is_valid = find_valid_pixels(pixels, channels.nodata)
    has_transparency = alpha is not None and bool(alpha.min() < max(alpha.max(), 255))
    if alpha is not None and has_transparency:
        if pixels.dtype == np.uint8 and not channels.is_georeferenced:
            darkness = (255 - pixels) * alpha[..., None].astype(np.uint16)
            pixels = 255 - ((darkness + 127) // 255).astype(np.uint8)  # composite over white
        else:
            is_valid = alpha > 0 if is_valid is None else is_valid & (alpha > 0)
    if is_valid is None or is_valid.all():
        is_valid = None
    else:
        pixels = np.where(is_valid[..., None], pixels, 0)
    return Raster(pixels, is_valid, channel_count - (alpha is not None), has_transparency)
