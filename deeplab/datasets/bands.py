"""Chooses how records store a dataset's images, and encodes those that are not 8-bit RGB."""

import zlib
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from deeplab.errors import InputError, format_truncated_list
from deeplab.images import PixelRange, convert_to_rgb
from deeplab.rasters import Raster
from deeplab.schemas import BandEncoding, LabelEncoding

BLOCK_SIZE = 2**18  # pixels; bounds the memory of float64 arithmetic


class BandStatistics(NamedTuple):
    """Of the valid pixels of one image."""

    name: str
    source_band_count: int
    band_count: int
    dtype: str
    moments: list[np.ndarray]  # (pixel count, mean, variance) by band, for each block of pixels
    value_range: tuple[float, float, float] | None  # minimum, 99.9th percentile and maximum


def compute_statistics(raster: Raster, name: str, is_selected: bool) -> BandStatistics:
    """`is_selected` means that the bands come from --bands or from pages, and are not colors."""
    pixels, moments, value_range = raster.pixels, [], None
    band_count, is_deep = pixels.shape[2], pixels.dtype != np.uint8
    if is_deep or is_selected or band_count not in (1, 3):
        is_valid = raster.is_valid
        values = pixels.reshape(-1, band_count) if is_valid is None else pixels[is_valid]
        for start in range(0, len(values), BLOCK_SIZE):
            block = values[start : start + BLOCK_SIZE].T.astype(np.float64, order="C")
            moments.append(np.array([[block.shape[1]] * band_count, block.mean(1), block.var(1)]))
        if is_deep and band_count in (1, 3) and len(values):
            percentile = np.percentile(pixels[::2, ::2] if is_valid is None else values[::4], 99.9)
            value_range = float(values.min()), float(percentile), float(values.max())
    return BandStatistics(
        name, raster.source_band_count, band_count, pixels.dtype.name, moments, value_range
    )


def compute_pixel_range(images: list[BandStatistics]) -> PixelRange | None:
    """Return one range for all high-bit-depth images, without outliers such as hot pixels."""
    if not (ranges := [image.value_range for image in images if image.value_range]):
        return None
    minima, percentiles, maxima = zip(*ranges, strict=True)
    low, percentile, high = min(minima), max(percentiles), max(maxima)
    return low, percentile if high - low > 8 * (percentile - low) > 0 else high


def format_kinds(images: list[BandStatistics]) -> str:
    names = defaultdict(list)
    for image in images:
        names[f"{image.source_band_count} {image.dtype} bands"].append(image.name)
    return "; ".join(f"{format_truncated_list(names[kind], 2)}: has {kind}" for kind in names)


def select_dtype(images: list[BandStatistics]) -> str:
    dtype = np.result_type(*{image.dtype for image in images}).name
    return dtype if dtype in ("uint8", "uint16", "int16") else "float32"


def detect_bands(
    images: list[BandStatistics], train_images: list[BandStatistics], numbers: list[int] | None
) -> BandEncoding | None:
    """Return None for images that are stored as 8-bit RGB."""
    kinds = {(image.band_count, image.dtype == "uint8") for image in images}
    is_mixed = len(kinds) > 1
    is_color = not any(image.moments for image in train_images or images)
    if not numbers and all(
        n in (1, 3) and (is_mixed or (is_8_bit and is_color)) for n, is_8_bit in kinds
    ):
        return None
    if is_mixed:
        raise InputError(
            f"{format_kinds(images)}. Convert the images to one bit depth and band count, or pass "
            "--bands the bands that all of them have, as in 1,2,3."
        )
    if not (moments := [block for image in train_images or images for block in image.moments]):
        raise InputError(f"{images[0].name}: every training pixel is nodata. Check the images.")
    counts, means, variances = np.stack(moments, 1)
    mean = np.average(means, 0, counts)
    std = np.sqrt(np.average(variances + (means - mean) ** 2, 0, counts))
    return BandEncoding.model_validate(
        {
            "numbers": numbers,
            "source_counts": sorted({image.source_band_count for image in images}),
            "dtype": select_dtype(images),
            "mean": mean.tolist(),
            "std": np.where(std > 1e-9 * abs(mean), std, 1).tolist(),  # 1 for a constant band
        }
    )


def format_accepted_bands(bands: BandEncoding | None) -> str:
    if not bands:
        return "grey or RGB images"
    return f"{' or '.join(map(str, bands.source_counts))} {bands.dtype} bands"


def match_model_bands(images: list[BandStatistics], model: LabelEncoding) -> BandEncoding | None:
    """Return the model's bands, with a dtype that holds the values of `images`."""
    expected = format_accepted_bands(bands := model.bands)
    if bands:
        mismatches = [i for i in images if not bands.accepts(i.source_band_count, i.dtype)]
    else:
        expected += ". --bands selects 1 or 3 bands, as in 1,2,3"
        mismatches = [image for image in images if image.band_count not in (1, 3)]
    if mismatches:
        raise InputError(f"{format_kinds(mismatches)}, but the model takes {expected}.")
    return bands and bands.model_copy(update={"dtype": select_dtype(images)})


def fill_nodata(raster: Raster, bands: BandEncoding) -> np.ndarray:
    """Return the network's input. Invalid pixels hold the mean, which normalizes to about 0."""
    pixels = raster.pixels.astype(np.dtype(bands.dtype).newbyteorder("<"), order="C")
    if raster.is_valid is not None:
        pixels[~raster.is_valid] = bands.mean if bands.dtype == "float32" else np.round(bands.mean)
    return pixels


def encode_bands(raster: Raster, bands: BandEncoding) -> bytes:
    return zlib.compress(fill_nodata(raster, bands).data, 1)


def decode_bands(data: bytes, shape: tuple[int, ...], bands: BandEncoding) -> np.ndarray:
    dtype = np.dtype(bands.dtype).newbyteorder("<")
    return np.frombuffer(zlib.decompress(data), dtype).reshape(*shape, bands.count)


def create_preview(image: np.ndarray, bands: BandEncoding | None) -> np.ndarray:
    """Return uint8 RGB for display: the first 3 bands or the first one, within 2.5 deviations."""
    if not bands:
        return image
    return convert_to_rgb((image[..., :3] - np.array(bands.mean[:3])) / bands.std[:3], (-2.5, 2.5))
