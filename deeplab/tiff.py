"""Reads the pages of TIFF, GeoTIFF, ImageJ and OME-TIFF files through tifffile."""

import io
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from deeplab.errors import InputError
from deeplab.filesystem import read_bytes
from deeplab.rasters import MAX_BANDS, MAX_PIXELS, SIZE_ADVICE, Channels, Window

MAX_PAGES = 20_000
MAX_PAGE_BYTES = 1_600_000_000  # a record must stay below protobuf's 2 GiB
MAX_UNWINDOWED_BYTES = 2**27  # of a page, and of a strip or tile that windows are cut from
SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PILLOW_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946)  # CCITT, LZW, JPEG, zlib, PackBits
GRAY_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
logging.getLogger("tifffile").addHandler(logging.NullHandler())  # failures raise InputError

type ImageFile = Path | bytes


class Page(NamedTuple):
    """One image of a file. Microscopes store each of its channels in a separate directory."""

    offsets: tuple[int, ...]  # of the image file directories, so that access takes constant time
    has_row_directories: bool = False  # as tifffile writes a [height, width, bands] array


def is_tiff(file: ImageFile) -> bool:
    return (read_bytes(file, 4) if isinstance(file, Path) else file[:4]) in SIGNATURES


@contextmanager
def open_tiff(file: ImageFile, name: object) -> Iterator[Any]:
    try:
        source = file if isinstance(file, Path) else io.BytesIO(file)
        with tifffile.TiffFile(source, _multifile=False) as tiff:
            yield tiff
    except InputError:
        raise
    except Exception as error:  # tifffile and its codecs raise many types on a corrupt file
        raise InputError(f"{name}: cannot be read ({error}). Replace or remove it.") from None


def find_pages(tiff: Any, name: object) -> list[Page]:
    with suppress(IndexError):
        tiff.pages[MAX_PAGES]
        raise InputError(f"{name}: has over {MAX_PAGES:,} pages, the limit. Split the stack.")
    # Overviews and transparency masks describe another directory's image.
    offsets = np.array(
        [p.offset for p in tiff.pages if not p.subfiletype & 5] or [tiff.pages[0].offset]
    )
    if tiff.is_imagej and tiff.imagej_metadata.get("images", 1) > len(offsets):
        raise InputError(f"{name}: lacks a directory for each page. Save the stack as OME-TIFF.")
    if len(offsets) > 1 and (tiff.is_imagej or tiff.is_ome or tiff.is_shaped):
        series = tiff.series[0]
        shape = series.shape[: -series.keyframe.ndim]
        if math.prod(shape) == len(offsets):
            if series.axes == "QYX" and series.shape[2] < min(MAX_BANDS + 1, *series.shape[:2]):
                return [Page(tuple(offsets.tolist()), has_row_directories=True)]
            if (axis := series.axes.find("C", 0, len(shape))) >= 0:
                offsets = np.moveaxis(offsets.reshape(shape), axis, -1).reshape(-1, shape[axis])
    return [Page(tuple(row)) for row in offsets.reshape(len(offsets), -1).tolist()]


def list_pages(file: ImageFile, name: object) -> list[Page]:
    with open_tiff(file, name) as tiff:
        return find_pages(tiff, name)


def merge_pages(pages: list[Page]) -> Page:
    """Return one image whose bands are those of all `pages`."""
    return Page(tuple(offset for page in pages for offset in page.offsets))


def read_directory(tiff: Any, offset: int) -> Any:
    tiff.filehandle.seek(offset)
    return tifffile.TiffPage(tiff, index=0)


def find_windowed_size(path: Path, page: Page | None) -> tuple[int, int] | None:
    """Return the height and width of a page that is large and can be read by windows."""
    with open_tiff(path, path) as tiff:
        page = page or find_pages(tiff, path)[0]
        first, *others = (read_directory(tiff, offset) for offset in page.offsets[: MAX_BANDS + 1])
        if any(other.shaped != first.shaped for other in others):
            return None
        segment_bytes = 0 if first.is_final else first.nbytes // math.prod(first.chunked)
        is_large = len(page.offsets) * first.nbytes > MAX_UNWINDOWED_BYTES >= segment_bytes
        is_upright = first.tags.valueof("Orientation", 1) == 1 and not page.has_row_directories
        is_windowed = is_large and is_upright and has_known_color_space(first)
        return (first.imagelength, first.imagewidth) if is_windowed else None


def check_limits(directory: Any, page: Page, name: object, is_whole: bool) -> None:
    width, height, count = directory.imagewidth, directory.imagelength, len(page.offsets)
    band_count = width if page.has_row_directories else count * directory.samplesperpixel
    if band_count > MAX_BANDS:
        raise InputError(f"{name}: has {band_count} bands; the limit is {MAX_BANDS}. Remove some.")
    if max(width * height, directory.tilewidth * directory.tilelength) > MAX_PIXELS:
        raise InputError(f"{name}: is {width}x{height}; {SIZE_ADVICE}")
    if is_whole and count * directory.nbytes > MAX_PAGE_BYTES:
        raise InputError(
            f"{name}: decodes to over {MAX_PAGE_BYTES / 1e9} GB, the limit. Split it into tiles."
        )


def find_alpha_index(directory: Any) -> int | None:
    is_alpha = [kind != EXTRASAMPLE.UNSPECIFIED for kind in directory.extrasamples]
    return directory.samplesperpixel - 1 if is_alpha[-1:] == [True] else None


def is_plain_image(directory: Any) -> bool:
    """Return whether Pillow, which converts every color space, keeps all of the values."""
    if directory.compression not in PILLOW_COMPRESSIONS or "GDAL_NODATA" in directory.tags:
        return False
    if directory.samplesperpixel == 1:
        return directory.dtype.name in ("bool", "uint8", "uint16", "int16")
    if directory.extrasamples:
        is_alpha = len(directory.extrasamples) == 1 and find_alpha_index(directory)
        return bool(is_alpha) and directory.dtype == np.uint8 and not directory.is_geotiff
    return directory.dtype == np.uint8 and directory.photometric not in GRAY_PHOTOMETRICS


def has_known_color_space(directory: Any) -> bool:
    is_jpeg = directory.compression == COMPRESSION.JPEG  # its decoder converts YCbCr
    return directory.photometric <= PHOTOMETRIC.PALETTE or is_jpeg


def decode_window(directory: Any, rows: slice, columns: slice) -> np.ndarray:
    """Return [planes, height, width, samples], from only the strips or tiles in the window."""
    file, offsets = directory.parent.filehandle, directory.dataoffsets
    plane_count, _, height, width, sample_count = directory.shaped
    if directory.is_final:  # uncompressed, and often a single strip
        dtype = directory.dtype.newbyteorder(directory.parent.byteorder)
        mapped = np.memmap(file.path, dtype, "r", offsets[0], directory.shaped)
        return np.array(mapped[:, 0, rows, columns], directory.dtype)
    shape = plane_count, rows.stop - rows.start, columns.stop - columns.start, sample_count
    planes = np.full(shape, directory.fillvalue, directory.dtype)  # sparse files omit tiles
    row_step = directory.tilelength or directory.rowsperstrip
    column_step = directory.tilewidth or width
    indices = np.arange(len(offsets)).reshape(plane_count, -(-height // row_step), -1)
    indices = indices[:, rows.start // row_step : -(-rows.stop // row_step)]
    indices = indices[..., columns.start // column_step : -(-columns.stop // column_step)]
    jpeg_options = {"jpegtables": directory.jpegtables, "jpegheader": directory.jpegheader}
    for index in indices.ravel().tolist():
        if offsets[index] and (byte_count := directory.databytecounts[index]):
            file.seek(offsets[index])
            data = file.read(byte_count)  # first, as looking up `decode` can move the file position
            segment, position, _ = directory.decode(data, index, **jpeg_options)
            top, left = position[2] - rows.start, position[3] - columns.start
            part = segment[0, max(-top, 0) : shape[1] - top, max(-left, 0) : shape[2] - left]
            planes[position[0], max(top, 0) :, max(left, 0) :][: len(part), : part.shape[1]] = part
    return planes


def decode_directory(directory: Any, window: Window | None) -> np.ndarray:
    """Return [height, width, samples], from a planar or an interleaved directory."""
    if not has_known_color_space(directory):
        raise ValueError(f"its color space is {PHOTOMETRIC(directory.photometric).name}, not RGB")
    if directory.imagedepth > 1 or directory.dtype.kind not in "buif":
        raise ValueError("it is not a plane of real numbers")
    if window:
        planes = decode_window(directory, *window)
    else:
        planes = directory.asarray(squeeze=False, maxworkers=1)[:, 0]
    return np.moveaxis(planes, 0, 2).reshape(*planes.shape[1:3], -1)


def read_channels(
    file: ImageFile,
    name: object,
    page: Page | None = None,
    is_mask: bool = False,
    window: Window | None = None,
) -> Channels | None:
    """Read `page`, or else the only page. Return None if Pillow should read the file."""
    with open_tiff(file, name) as tiff:
        if len(pages := [page] if page else find_pages(tiff, name)) > 1:
            raise InputError(f"{name}: has {len(pages)} pages. Save each page as its own file.")
        directories = []
        for offset in pages[0].offsets:
            directories.append(read_directory(tiff, offset))
            check_limits(directories[-1], pages[0], name, not window)
        first: Any = directories[0]
        is_inverted = first.photometric == PHOTOMETRIC.MINISWHITE and first.samplesperpixel == 1
        is_first_image = not (page or window) and pages[0].offsets == (tiff.pages.first.offset,)
        if is_first_image and is_plain_image(first) and not (is_mask and is_inverted):
            return None
        planes = [decode_directory(directory, window) for directory in directories]
        array = np.stack(planes)[..., 0] if pages[0].has_row_directories else np.dstack(planes)
        orientation = int(first.tags.valueof("Orientation", 1))
        array = array.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else array
        array = array[::-1] if orientation in (3, 4, 7, 8) else array
        array = array[:, ::-1] if orientation in (2, 3, 6, 7) else array
        nodata = tiff.pages.first.tags.valueof("GDAL_NODATA")
        is_single = len(planes) == 1
        has_palette = is_single and first.photometric == PHOTOMETRIC.PALETTE
        return Channels(
            array * np.uint8(255) if array.dtype == bool else array,
            find_alpha_index(first) if is_single else None,
            float(nodata) if nodata else None,
            tiff.is_geotiff,
            orientation,
            (first.colormap.T >> 8).astype(np.uint8) if has_palette else None,
            is_inverted and is_single,
        )
