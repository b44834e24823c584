"""Decodes a file to upright bands or 8-bit RGB. Training and prediction share this one path."""

import io
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from deeplab import tiff
from deeplab.errors import InputError
from deeplab.filesystem import read_bytes
from deeplab.rasters import MAX_PIXELS, SIZE_ADVICE, Channels, Raster, Window, create_raster

IGNORE_INDEX = 255
MID_GRAY = 128  # pads RGB images, in training and in prediction alike
HIGH_BIT_DEPTH_MODES = ("I", "F", "I;16", "I;16B", "I;16L", "I;16N")
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".jp2", ".j2k", ".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".pcx", ".mpo", ".qoi", ".dib"),
    *(".heic", ".heif", ".hif"),  # not decoded, but listed so that an error names them
}
HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
# Pillow's plugins report a corrupt file with any of these.
DECODE_ERRORS = (
    *(OSError, SyntaxError, ValueError, EOFError, struct.error),
    *(TypeError, LookupError, OverflowError, RuntimeError),
)

type PixelRange = tuple[float, float]
type Color = tuple[int, int, int]

pixel_limit_lock = threading.Lock()
saved_pixel_limits: list[int | None] = []


@contextmanager
def override_pixel_limit() -> Iterator[None]:
    """Pillow's limit is process-wide, so the last decoding thread restores the caller's value."""
    with pixel_limit_lock:
        saved_pixel_limits.append(Image.MAX_IMAGE_PIXELS)
        Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    try:
        yield
    finally:
        with pixel_limit_lock:
            Image.MAX_IMAGE_PIXELS = saved_pixel_limits.pop()


@contextmanager
def translate_decode_errors(name: object) -> Iterator[None]:
    """Decode under MAX_PIXELS, and raise Pillow's errors as an InputError that names the file."""
    try:
        with override_pixel_limit():
            yield
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise InputError(f"{name}: is too large; {SIZE_ADVICE}") from None
    except UnidentifiedImageError:
        raise InputError(f"{name}: is not a readable image. Replace or remove it.") from None
    except DECODE_ERRORS as error:
        raise InputError(f"{name}: cannot be read ({error}). Replace or remove it.") from None


def open_image(data: bytes, name: object) -> Image.Image:
    """Check the limits from the header alone. The pixels are decoded on first use."""
    with translate_decode_errors(name):
        try:
            image = Image.open(io.BytesIO(data))
        except UnidentifiedImageError:
            if data[4:12] in HEIC_BRANDS:
                raise InputError(
                    f"{name}: is HEIC, which is not read. Convert it to JPEG."
                ) from None
            raise
    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"{name}: is {image.width}x{image.height}; {SIZE_ADVICE}")
    return image


def get_exif_orientation(image: Image.Image) -> int:
    """1 is upright, and 5 to 8 swap width and height."""
    value = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(value) if value in range(1, 9) else 1


def apply_exif_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Transpose `image` in place."""
    if orientation != 1:
        image.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(image, in_place=True)
    return image


def open_low_bytes(image: Image.Image) -> Image.Image | None:
    """Pillow keeps the high bytes of 16-bit color. The other byte order yields the low bytes."""
    tiles = []
    for tile in getattr(image, "tile", []):
        raw_mode, *arguments = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if not (isinstance(raw_mode, str) and raw_mode[:3] == "RGB" and raw_mode[-4:-1] == ";16"):
            return None
        swapped = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
        tiles.append(tile._replace(args=(swapped, *arguments) if arguments else swapped))
    if not tiles:
        return None
    low_image = Image.open(image.fp)  # type: ignore[attr-defined]
    low_image.tile = tiles
    return low_image


def decode_channels(image: Image.Image) -> Channels:
    """Return gray or RGB, at the image's bit depth, and then any alpha channel."""
    low_image = open_low_bytes(image)  # first, because reading the orientation can load the image
    if (orientation := get_exif_orientation(image)) != 1:
        image = ImageOps.exif_transpose(image)
    if not low_image and image.mode not in HIGH_BIT_DEPTH_MODES:
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        mode += "A" * image.has_transparency_data
        image = image if image.mode == mode else image.convert(mode)
    array = np.atleast_3d(np.asarray(image))
    if low_image:
        array = array.astype(np.uint16) << 8 | np.asarray(ImageOps.exif_transpose(low_image))
    alpha_index = array.shape[2] - 1 if image.mode in ("LA", "RGBA") else None
    return Channels(array, alpha_index, orientation=orientation)


def read_channels(
    file: tiff.ImageFile, name: object, page: tiff.Page | None = None, window: Window | None = None
) -> Channels:
    """Decode an image file. `page` is required for a TIFF that has several.

    `window` is only for a page that tiff.find_windowed_size accepts.
    """
    with translate_decode_errors(name):
        if tiff.is_tiff(file) and (channels := tiff.read_channels(file, name, page, window=window)):
            array = channels.array
            if channels.palette is not None:
                return channels._replace(array=channels.palette[array[..., 0]], nodata=None)
            is_inverted = channels.is_inverted and array.dtype == np.uint8
            return channels._replace(array=~array) if is_inverted else channels
        image = open_image(data := read_bytes(file) if isinstance(file, Path) else file, name)
        return decode_channels(image)._replace(original=(data, image))


def select_bands(channels: Channels, name: object, band_numbers: Sequence[int] | None) -> Raster:
    if max(band_numbers or [0]) > (count := channels.array.shape[2]):
        raise InputError(f"{name}: has {count} bands, but the selected bands are {band_numbers}.")
    return create_raster(channels, band_numbers)


def convert_to_rgb(array: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    """Return uint8 RGB. Other dtypes are scaled from `pixel_range`, or else from their own."""
    if array.dtype != np.uint8:
        low, high = pixel_range or (float(array.min()), float(array.max()))
        scaled = array.astype(np.float32)
        scaled -= low
        scaled *= 255 / (high - low or 1)
        array = scaled.clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)
    array = np.atleast_3d(array)
    return array[..., :3] if array.shape[2] >= 3 else np.dstack([array[..., 0]] * 3)


def convert_raster_to_rgb(raster: Raster, pixel_range: PixelRange | None) -> np.ndarray:
    """Invalid pixels are black, and do not affect the image's own range."""
    if raster.is_valid is None:
        return convert_to_rgb(raster.pixels, pixel_range)
    image = np.zeros((*raster.is_valid.shape, 3), np.uint8)
    if raster.is_valid.any():
        image[raster.is_valid] = convert_to_rgb(raster.pixels[raster.is_valid][None], pixel_range)
    return image


def decode_rgb(data: bytes, name: object, pixel_range: PixelRange | None = None) -> np.ndarray:
    return convert_raster_to_rgb(create_raster(read_channels(data, name)), pixel_range)


def encode_png(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(array).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def get_voc_color(index: int) -> Color:
    """PASCAL VOC's palette interleaves the bits of `index` over red, green and blue."""
    red, green, blue = (
        sum((index >> (3 * bit + band) & 1) << (7 - bit) for bit in range(3)) for band in range(3)
    )
    return red, green, blue


def create_palette_image(mask: np.ndarray, colors: list[Color]) -> Image.Image:
    """The pixel values are the class indices. Indices beyond `colors` are white."""
    image = Image.fromarray(mask.astype(np.uint8, copy=False))
    image.putpalette(np.array(colors + [(255, 255, 255)] * (256 - len(colors)), np.uint8).tobytes())
    return image


def overlay_mask(image: np.ndarray, mask: np.ndarray, colors: list[Color]) -> Image.Image:
    color_mask = create_palette_image(mask, colors).convert("RGB")
    return Image.blend(Image.fromarray(image), color_mask, 0.5)
