"""Opens a mask file as a Pillow image: any image format, a TIFF page or a MATLAB array."""

import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from deeplab import tiff
from deeplab.errors import InputError, format_truncated_list
from deeplab.filesystem import read_bytes
from deeplab.images import open_image
from deeplab.rasters import FLOAT_NODATA, Channels, find_valid_pixels

# Keys of Image.info, by which a mask reader reports to the scan. A PNG's keys cannot have NUL.
NOTES_KEY, NODATA_KEY = "deeplab\0notes", "deeplab\0nodata"
MAT_HEADER_SIZE, MAT_COMPRESSED_TAG = 128, b"\x0f\0\0\0"
MAT_MASK_NAME = re.compile(r"(segmentation|seg|mask|labels?|label_?map|gt)$", re.IGNORECASE)


def create_mask_image(array: np.ndarray) -> Image.Image:
    if array.dtype != np.uint8:
        if array.ndim > 2 or (array != (integers := array.astype(np.int32))).any():
            raise ValueError("a mask must contain one integer for each pixel")
        array = integers
    return Image.fromarray(array)


def convert_tiff_mask(channels: Channels) -> Image.Image:
    array, nodata, notes = channels.array, channels.nodata, []
    if (band_count := array.shape[2]) > 1:
        if band_count - (channels.alpha_index is not None) != 3 and channels.alpha_index != 1:
            raise ValueError(f"it has {band_count} bands, and a mask needs one band or RGB")
        return create_mask_image(array)
    if nodata == 0:  # gdal_rasterize is commonly told to give the background this tag
        nodata = None
        notes.append("Masks whose nodata value 0 is read as a class, unless you pass --ignore 0")
    if array.dtype.kind == "f" and (is_valid := find_valid_pixels(array, nodata)) is not None:
        array, nodata = np.where(is_valid, array[..., 0], FLOAT_NODATA), FLOAT_NODATA
    if channels.is_inverted:
        notes.append("WhiteIsZero masks, read by their stored values, which viewers show inverted")
    mask = create_mask_image(array.reshape(array.shape[:2]))
    if channels.palette is not None and mask.mode == "L":
        mask.putpalette(channels.palette.tobytes())
    mask.info |= {NOTES_KEY: notes, NODATA_KEY: nodata}
    return mask


def find_matrices(value: Any, name: str = "") -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value, 1):
            yield from find_matrices(child, f"{name}.{key}".lstrip("."))
    elif isinstance(value, np.ndarray) and value.ndim == 2 and value.dtype.kind in "buif":
        yield name, value


def read_mat_mask(path: Path) -> Image.Image:
    from scipy.io import loadmat

    data, offset = read_bytes(path), MAT_HEADER_SIZE
    try:
        # SciPy parses before it verifies the checksum, and can segfault on corrupt data.
        while data[offset : offset + 4] == MAT_COMPRESSED_TAG:
            end = offset + 8 + int.from_bytes(data[offset + 4 : offset + 8], "little")
            zlib.decompress(data[offset + 8 : end])
            offset = end
        matrices = dict(find_matrices(loadmat(io.BytesIO(data), simplify_cells=True)))
    except Exception:  # SciPy raises many built-in types on a corrupt file
        raise InputError(f"{path}: is not a valid MAT file. Save it with -v7.") from None
    if len(names := [*filter(MAT_MASK_NAME.search, matrices)] or [*matrices]) != 1:
        raise InputError(
            f"{path}: has {len(names)} matrices ({format_truncated_list(names)}). Save only the "
            "mask, or name only that variable 'mask'."
        )
    return create_mask_image(matrices[names[0]])


def open_mask(path: Path, page: tiff.Page | None = None) -> Image.Image:
    if path.suffix.lower() == ".mat":
        return read_mat_mask(path)
    if tiff.is_tiff(path) and (channels := tiff.read_channels(path, path, page, is_mask=True)):
        return convert_tiff_mask(channels)
    return open_image(read_bytes(path), path)
