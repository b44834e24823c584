"""Size checks and rasterization for the readers that draw masks from shapes."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from deeplab.datasets.mask_files import NOTES_KEY
from deeplab.datasets.masks import count_values
from deeplab.datasets.source import Size

# Rasterization takes time and memory in proportion to a shape's extent, even outside the image.
MAX_COORDINATE_RATIO = 10  # times the image's longer side
MAX_OUTLINE_LENGTH = 5_000_000  # pixels
HIDDEN_NOTE = "Shapes without a visible pixel (covered, empty or outside the image), by image"
warnings.filterwarnings("ignore", category=DeprecationWarning, module="pycocotools")


def resolve_mask_size(width: int | None, height: int | None, image_size: Size) -> Size:
    """Check an annotation's stated size. An EXIF rotation can swap width and height."""
    size = width or image_size[0], height or image_size[1]
    if sorted(size) != sorted(image_size):
        raise ValueError(
            f"the stated size is {size[0]}x{size[1]}, but the image is "
            f"{image_size[0]}x{image_size[1]}"
        )
    return size


def check_points(coordinates: Any, size: Size) -> None:
    points = np.asarray(coordinates, float).reshape(-1, 2)
    if not (abs(points) < (limit := MAX_COORDINATE_RATIO * max(size))).all():
        raise ValueError(f"a coordinate is not a number between -{limit} and {limit}")
    # The first test skips the sum for nearly all shapes.
    is_complex = 4 * limit * len(points) > MAX_OUTLINE_LENGTH
    if is_complex and abs(np.diff(points, axis=0)).sum() > MAX_OUTLINE_LENGTH:
        raise ValueError(f"an outline is longer than {MAX_OUTLINE_LENGTH:,} pixels")


def check_patch_size(patch_size: Size, size: Size) -> None:
    if patch_size[0] > 2 * size[0] or patch_size[1] > 2 * size[1]:
        raise ValueError(f"its {patch_size[0]}x{patch_size[1]} mask exceeds the image")


def create_canvas(size: Size, shape_count: int) -> Image.Image:
    """Shapes are drawn as their numbers, from 1, which reveals those that end up hidden."""
    return Image.new("L" if shape_count < 256 else "I", size)


def assign_classes(canvas: Image.Image, class_indices: list[int]) -> Image.Image:
    """Replace the number of each shape with its class index."""
    lookup = [0, *class_indices]
    if canvas.mode == "L":
        counts, mask = canvas.histogram(), canvas.point(lookup + [0] * (256 - len(lookup)))
    else:
        counts = count_values(numbers := np.asarray(canvas), len(lookup)).tolist()
        mask = Image.fromarray(np.array(lookup, np.uint8)[numbers])
    mask.info[NOTES_KEY] = [HIDDEN_NOTE] * counts[1 : len(lookup)].count(0)
    return mask


def find_bounds(points: np.ndarray, size: Size) -> tuple[tuple[int, int], Size]:
    """Return the origin and the size of a box in the image that contains the points there."""
    left, top = points.min(0).clip(0, np.subtract(size, 1)).astype(int).tolist()
    right, bottom = (points.max(0) + 1).clip(1, size).astype(int).tolist()
    return (left, top), (right - left, bottom - top)


def fill_polygon(canvas: Image.Image, value: int, points: np.ndarray) -> None:
    """Fill the pixels whose centers are inside `points`, which has shape (vertices, 2)."""
    check_points(points, canvas.size)
    if len(points) >= 3:
        origin, (width, height) = find_bounds(points, canvas.size)
        (rle,) = coco_mask.frPyObjects([(points - origin).ravel().tolist()], height, width)
        canvas.paste(value, origin, Image.fromarray(coco_mask.decode(rle).view(bool)))


def fill_ellipse(canvas: Image.Image, value: int, center: Any, radii: Any, degrees: float) -> None:
    """`degrees` is the clockwise rotation about `center`."""
    angles = np.linspace(0, 2 * np.pi, 256, endpoint=False)
    points = radii[0] * np.cos(angles) + 1j * radii[1] * np.sin(angles)
    points *= np.exp(1j * np.radians(degrees))
    fill_polygon(canvas, value, np.column_stack([points.real, points.imag]) + center)


def decode_counts(text: str) -> list[int]:
    """Decode compressed RLE counts. pycocotools does not expose them, or check the string."""
    if not re.fullmatch(r"(?:[P-o]{0,5}[0-O])++", text):
        raise ValueError("the RLE counts are not a compressed RLE string")
    # Each character holds 5 bits, lowest first, and a continuation bit. Values are signed.
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    starts = np.flatnonzero(np.append(True, codes[:-1] < 32))
    shifts = 5 * (np.arange(len(codes)) - starts.repeat(np.diff(starts, append=len(codes))))
    digits = np.where(codes < 16, codes, codes - 32)
    counts = np.add.reduceat(digits << shifts, starts)
    # From the fourth on, a count is stored as its difference from the count two before.
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts.tolist()


def check_counts(counts: list[int], pixel_count: int) -> None:
    if sum(counts) != pixel_count or min(counts) < 0 or sum(map(int, counts)) != sum(counts):
        raise ValueError(f"the RLE counts must be run lengths that sum to {pixel_count} pixels")


def check_rle(rle: dict[str, Any], size: Size) -> None:
    (width, height), counts = size, rle["counts"]
    if rle["size"] != [height, width]:
        raise ValueError(f"the RLE size is {rle['size']}, but the image's is {[height, width]}")
    check_counts(decode_counts(counts) if isinstance(counts, str) else counts, width * height)


def draw_segmentations(segmentations: Sequence[tuple[int, Any]], size: Size) -> Image.Image:
    """Draw (class index, RLE or list of polygons) pairs, as in COCO's `segmentation` field."""
    (width, height), regions = size, []
    for number, (_, shape) in enumerate(segmentations, 1):
        if isinstance(shape, list) and isinstance(shape[0], int | float):
            shape = [shape]  # some tools omit the list around a single polygon
        if isinstance(shape, dict):
            check_rle(shape, size)
            is_compressed = isinstance(shape["counts"], str)
            rle = shape if is_compressed else coco_mask.frPyObjects(shape, height, width)
            regions.append((number, rle))
        elif polygons := [polygon for polygon in shape if len(polygon) >= 6]:
            if any(len(polygon) % 2 for polygon in polygons):
                raise ValueError("a polygon has an odd number of coordinates")
            check_points(np.concatenate(polygons), size)
            regions.append(
                (number, coco_mask.merge(coco_mask.frPyObjects(polygons, height, width)))
            )
    numbers = np.zeros((height, width), np.uint8 if len(segmentations) < 256 else np.int32, "F")
    # COCO has no depth order. Drawing the largest region first keeps small objects visible.
    for number, region in sorted(regions, key=lambda pair: -int(coco_mask.area(pair[1]))):
        np.copyto(numbers, number, where=coco_mask.decode(region).view(bool))
    return assign_classes(Image.fromarray(numbers), [index for index, _ in segmentations])
