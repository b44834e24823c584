"""The first pass: decodes every file once, and collects statistics of the whole dataset."""

import hashlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from PIL import Image

from deeplab import images
from deeplab.config import DatasetConfig
from deeplab.datasets.bands import BandStatistics, compute_statistics
from deeplab.datasets.image_validation import is_copyable
from deeplab.datasets.mask_files import NODATA_KEY, NOTES_KEY
from deeplab.datasets.masks import Mask, MaskValue, decode_mask
from deeplab.datasets.near_duplicates import compute_descriptor
from deeplab.datasets.source import Sample, Size
from deeplab.errors import InputError, format_truncated_list
from deeplab.progress import track_progress
from deeplab.rasters import Channels, Raster
from deeplab.system import map_in_threads

MAX_EXAMPLES = 50  # mask names kept for each value
MAX_EDGE_VALUES = 4096  # enough to distinguish soft edges from unknown values; a JPEG has millions
MAX_SIDE = 1_000_000  # libpng's limit in TensorFlow


@dataclass(slots=True)
class ValidatedSample:
    """A sample whose image and mask both decode and have equal sizes."""

    source: Sample
    size: Size
    digest: int  # of the pixels, so that it matches a copy in another file format
    descriptor: np.ndarray
    copy_format: str | None  # the image's format, if a record can hold its original bytes
    orientation: int  # the image's EXIF orientation, if the mask has none of its own
    is_mask_unrotated: bool | None  # in the image's stored orientation; None if sizes cannot tell
    values: list[MaskValue]  # without the blends of a mask that has many
    value_count: int
    is_consecutive: bool
    statistics: BandStatistics

    def read_mask(self) -> Mask:
        with images.translate_decode_errors(self.source.mask_name):
            mask, _ = read_oriented_mask(self.source, self.size)
            orientation = self.orientation if self.is_mask_unrotated else 1
            return decode_mask(images.apply_exif_orientation(mask, orientation))


@dataclass
class DatasetScan:
    samples: list[ValidatedSample] = field(default_factory=list)
    pixel_counts: Counter[MaskValue] = field(default_factory=Counter)
    region_values: set[MaskValue] = field(default_factory=set)
    examples: dict[MaskValue, list[str]] = field(default_factory=lambda: defaultdict(list))
    lossy_mask_name: str | None = None  # any mask that is a JPEG
    nodata_values: set[MaskValue] = field(default_factory=set)
    notes: list[tuple[str, str]] = field(default_factory=list)  # (description, file name)
    errors: list[str] = field(default_factory=list)


def read_oriented_mask(sample: Sample, size: Size) -> tuple[Image.Image, bool]:
    """Return the mask, and whether it has an EXIF orientation of its own."""
    mask = sample.read_mask(size)
    has_orientation = images.get_exif_orientation(mask) != 1
    mask.load()  # this applies a TIFF's orientation
    return images.apply_exif_orientation(mask, images.get_exif_orientation(mask)), has_orientation


def list_image_notes(channels: Channels, raster: Raster) -> list[str]:
    image = channels.original[1] if channels.original else None
    is_animated = (
        image and image.format in ("GIF", "PNG", "WEBP") and getattr(image, "is_animated", False)
    )
    notes = {
        "Animated images, of which only the first frame is read": is_animated,
        "Images with transparency; if the alpha channel is data, list it in --bands": (
            raster.has_transparency
        ),
        "Images with nodata pixels, which are ignored": raster.is_valid is not None,
    }
    return [description for description, applies in notes.items() if applies]


def scan_sample(band_numbers: list[int] | None, sample: Sample) -> DatasetScan:
    try:
        raster = images.select_bands(channels := sample.read_channels(), sample.name, band_numbers)
        array, orientation = raster.pixels, channels.orientation
        if max(size := (array.shape[1], array.shape[0])) > MAX_SIDE or not array.size:
            raise InputError(f"{sample.name}: each side must be 1 to {MAX_SIDE:,} pixels.")
        with images.translate_decode_errors(sample.mask_name):
            mask_image, has_mask_orientation = read_oriented_mask(sample, size)
            mask = decode_mask(mask_image)
    except InputError as error:
        return DatasetScan(errors=[str(error)])

    scan, copy_format = DatasetScan(), None
    scan.notes += [(note, sample.name) for note in list_image_notes(channels, raster)]
    for note in mask_image.info.get(NOTES_KEY, ()):
        scan.notes.append((note, sample.name if sample.is_drawn else sample.mask_name))
    if array.dtype == np.uint8:
        # Gray is hashed as RGB, so that it matches an RGB copy.
        array = images.convert_to_rgb(array, None) if array.shape[2] == 1 else array
        if orientation == 1 and not band_numbers and channels.original:
            copy_format = channels.original[1].format if is_copyable(*channels.original) else None
    orientation = 1 if has_mask_orientation else orientation
    is_unrotated: bool | None = orientation >= 5 and mask_image.size != size
    if mask_image.size != (size[::-1] if is_unrotated else size):
        scan.errors.append(
            f"{sample.mask_name}: the mask's size is {mask_image.width}x{mask_image.height}, but "
            f"{sample.name} is {size[0]}x{size[1]}. Export the mask at the image's size."
        )
    if orientation > 1 and (orientation < 5 or size[0] == size[1]) and not sample.is_drawn:
        is_unrotated = None

    if (nodata := mask_image.info.get(NODATA_KEY)) is not None:
        scan.nodata_values = {value for value in mask.values.values() if value.number == nodata}
    scan.lossy_mask_name = sample.mask_name if mask_image.format in ("JPEG", "MPO") else None
    scan.region_values = mask.find_region_values(bool(scan.lossy_mask_name))
    for index, value in mask.values.items():
        scan.pixel_counts[value] += int(mask.counts[index])
    keys = sorted(value.get_key("index") for value in scan.pixel_counts)
    has_blends = scan.lossy_mask_name or len(keys) > 64
    has_page_bands = sample.page and not sample.stack_name
    validated = ValidatedSample(
        source=sample,
        size=size,
        digest=int.from_bytes(hashlib.sha1(np.ascontiguousarray(array).data).digest()[:7]),
        descriptor=compute_descriptor(array),
        copy_format=copy_format,
        orientation=orientation,
        is_mask_unrotated=is_unrotated,
        values=[*(scan.region_values if has_blends else scan.pixel_counts)],
        value_count=len(keys),
        is_consecutive=keys == list(range(len(keys))),
        statistics=compute_statistics(raster, sample.name, bool(band_numbers or has_page_bands)),
    )
    scan.samples.append(validated)
    return scan


def resolve_mask_orientation(scan: DatasetScan, config: DatasetConfig) -> None:
    """Where sizes do not determine a mask's orientation, use the setting or the other masks."""
    known = {s.is_mask_unrotated for s in scan.samples if s.orientation > 1} - {None}
    if config.mask_orientation:
        known = {config.mask_orientation == "stored"}
    ambiguous = [sample for sample in scan.samples if sample.is_mask_unrotated is None]
    if ambiguous and len(known) != 1:
        scan.errors.append(
            f"{format_truncated_list([sample.source.name for sample in ambiguous])}: an EXIF tag "
            "rotates the image, and its mask fits both orientations. Pass --mask-orientation "
            "upright if the mask was drawn on the image as viewers show it, or else "
            "--mask-orientation stored."
        )
    for sample in ambiguous:
        sample.is_mask_unrotated = known == {True}


def scan_dataset(samples: list[Sample], config: DatasetConfig) -> DatasetScan:
    scan = DatasetScan()
    interned: dict[MaskValue, MaskValue] = {}  # keeps the memory of large datasets small
    results = map_in_threads(partial(scan_sample, config.bands), samples)
    for result in track_progress(results, len(samples), "checking"):
        for sample in result.samples:
            sample.values = [interned.setdefault(value, value) for value in sample.values]
            scan.samples.append(sample)
        scan.errors += result.errors
        scan.notes += result.notes
        scan.nodata_values |= result.nodata_values
        scan.region_values |= result.region_values
        scan.lossy_mask_name = scan.lossy_mask_name or result.lossy_mask_name
        for value, count in result.pixel_counts.items():
            is_tracked = value in scan.region_values or value in scan.pixel_counts
            if is_tracked or len(scan.pixel_counts) < MAX_EDGE_VALUES:
                scan.pixel_counts[value] += count
                if len(scan.examples[value]) < MAX_EXAMPLES:
                    scan.examples[value].append(result.samples[0].source.mask_name)
    resolve_mask_orientation(scan, config)
    return scan
