"""The mask of a GeoTIFF or a stack, as a palette TIFF with the source's pages and georeference."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from deeplab import tiff
from deeplab.errors import InputError
from deeplab.filesystem import write_atomically
from deeplab.images import IGNORE_INDEX, Color, create_palette_image

SOFTWARE = "deeplab"
# Pixel scale, tie points, transformation, the three tags of the CRS's keys, and RPCs.
GEOREFERENCE_CODES = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
NODATA_TAG = (42113, "s", 0, str(IGNORE_INDEX), False)

type Tags = list[Any]  # as tifffile's `extratags`


def read_georeference(path: Path) -> Tags:
    """A georeference describes the stored pixels, so it does not fit a mask that was rotated."""
    if not tiff.is_tiff(path):
        return []
    with tiff.open_tiff(path, path) as file:
        tags = file.pages.first.tags
        return [
            # Keys point into the text by byte offset, and astuple keeps the stored bytes.
            tag.astuple() if tag.dtype == 2 else (tag.code, tag.dtype, tag.count, tag.value, False)
            for tag in tags
            if tag.code in GEOREFERENCE_CODES and tags.valueof("Orientation", 1) == 1
        ]


@contextmanager
def open_tiff_mask(
    path: Path, georeference: Tags, colors: list[Color]
) -> Iterator[Callable[[np.ndarray], object]]:
    """Yield a function that appends a page. `path` is written only if the block succeeds."""
    palette = create_palette_image(np.zeros((1, 1)), colors).getpalette()
    with write_atomically(path) as partial_path, tifffile.TiffWriter(partial_path) as writer:
        yield lambda mask: writer.write(
            mask,
            photometric="palette",
            colormap=257 * np.array(palette, np.uint16).reshape(-1, 3).T,
            tile=(256, 256) if georeference else None,
            compression="zlib",
            compressionargs={"level": 1},
            software=SOFTWARE,
            metadata=None,
            extratags=[*georeference, NODATA_TAG],
        )


def is_own_tiff(path: Path) -> bool:
    with suppress(InputError), tiff.open_tiff(path, path) as file:
        return file.pages.first.software == SOFTWARE
    return False
