"""What the planner measures in a dataset: image sizes, object thickness and mirror symmetry."""

import re
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from deeplab.datasets.record_dataset import RecordDataset

MAX_SAMPLE_IMAGES, MIN_SAMPLE_IMAGES, MAX_SAMPLE_PIXELS = 64, 4, 60_000_000
MIN_CLASS_FRACTION = 1e-5  # a smaller class is a few stray pixels
MIN_SIZE_SPREAD = 0.05  # of the longest side's logarithm, for sizes to count as mixed
FRAME_FILLING_THICKNESS = 0.06  # of the longest side
MIN_SIDE_OFFSET, MAX_SIDE_EXCEPTIONS, SIGNIFICANCE = 0.02, 0.05, 0.01
SIDE_WORDS = {"left": "right", "l": "r", "lh": "rh", "lt": "rt"}


class MaskStatistics(NamedTuple):
    """Each array has one value for each class."""

    longest_side: int
    areas: np.ndarray
    perimeters: np.ndarray
    centers: np.ndarray  # horizontal, from 0 to 1, or NaN for an absent class


def measure_mask(labels: np.ndarray, class_count: int) -> MaskStatistics:
    """Works on the ends of horizontal and vertical runs, which are far fewer than the pixels."""

    def count_classes(values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(values, weights, 256)[:class_count].astype(np.float64)

    width, perimeters = labels.shape[1], np.zeros(class_count)
    for first, second in ((labels[1:], labels[:-1]), (labels[:, 1:], labels[:, :-1])):
        is_edge = first != second
        perimeters += count_classes(first[is_edge]) + count_classes(second[is_edge])
    starts = np.flatnonzero(np.pad(is_edge, ((0, 0), (1, 0)), constant_values=True))
    values, lengths = labels.ravel()[starts], np.diff(starts, append=labels.size)
    areas = count_classes(values, lengths)
    moments = count_classes(values, lengths * (starts % width + lengths / 2) / width)
    return MaskStatistics(
        max(labels.shape), areas, perimeters, moments / np.where(areas, areas, np.nan)
    )


def find_mirrored_names(class_names: list[str]) -> list[str]:
    """Return two names that differ only in a word for the side, or none."""
    names = {
        tuple(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)): name
        for name in class_names
    }
    for words, name in names.items():
        mirrored = tuple(SIDE_WORDS.get(word, word.replace("left", "right")) for word in words)
        if mirrored != words and mirrored in names:
            return [name, names[mirrored]]
    return []


class Fingerprint:
    """Masks are read on first use, so a run whose settings are all given reads none."""

    def __init__(self, dataset: RecordDataset) -> None:
        self.dataset, self.class_names = dataset, dataset.encoding.class_names
        self.train_sizes, self.val_sizes = (
            np.array(dataset.indexes[split][["height", "width"]].tolist(), np.float64)
            for split in ("train", "val")
        )

    @cached_property
    def masks(self) -> list[MaskStatistics]:
        affordable_count = int(MAX_SAMPLE_PIXELS / self.train_sizes.prod(1).mean())
        count = min(max(affordable_count, MIN_SAMPLE_IMAGES), MAX_SAMPLE_IMAGES)
        indices = np.random.default_rng(0).permutation(len(self.train_sizes))[:count]
        return [
            measure_mask(self.dataset.read_sample("train", index).labels, len(self.class_names))
            for index in indices
        ]

    @cached_property
    def has_mixed_resolutions(self) -> bool:
        """Whether objects grow with the image, as in photos, and not at one scale, as in tiles."""
        if self.dataset.encoding.bands:  # an instrument's images have a known scale
            return False
        masks = [mask for mask in self.masks if mask.perimeters.any() and mask.areas.any()]
        sides = np.log([mask.longest_side for mask in masks])
        if len(masks) < MIN_SAMPLE_IMAGES or sides.std() < MIN_SIZE_SPREAD:
            return False
        # The largest class is left out, because a background grows with any image.
        thickness = np.log(
            [4 * (m.areas.sum() - m.areas.max() + 1) / m.perimeters.sum() for m in masks]
        )
        (slope, _), covariance = np.polyfit(sides, thickness, 1, cov=True)
        is_frame_filling = np.exp(np.median(thickness - sides)) > FRAME_FILLING_THICKNESS
        # In doubt, objects that fill the frame are in photos, and smaller ones are in tiles.
        margin = 2 * np.sqrt(covariance[0, 0])
        return bool((slope + margin if is_frame_filling else slope - margin) > 0.5)

    @cached_property
    def longest_side(self) -> float:
        return float(np.median(self.train_sizes.max(1)))

    @cached_property
    def thickness(self) -> float:
        """Twice the area over the perimeter, for the thinnest class, in an image of median size."""
        sides, areas, perimeters, _ = map(np.array, zip(*self.masks, strict=True))
        scales = self.longest_side / sides if self.has_mixed_resolutions else np.ones(len(sides))
        areas, perimeters = scales**2 @ areas, scales @ perimeters
        is_measured = (areas > MIN_CLASS_FRACTION * areas.sum()) & (perimeters > 0)
        thicknesses = 2 * areas[is_measured] / perimeters[is_measured]
        return float(thicknesses.min(initial=self.longest_side))

    @cached_property
    def one_sided_classes(self) -> list[str]:
        """Classes that a flip would confuse: named for a side, or always on the same side."""
        if names := find_mirrored_names(self.class_names):
            return names
        # The last row is the image's center, to which a single class is compared.
        centers = [*np.transpose([mask.centers for mask in self.masks]), np.float64(0.5)]
        pairs = [*combinations(range(len(centers)), 2)]
        for first, second in pairs:
            offsets = centers[first] - centers[second]
            count = np.isfinite(offsets).sum()
            sided_count = max((sign * offsets > MIN_SIDE_OFFSET).sum() for sign in (1, -1))
            exception_count = count - sided_count
            is_significant = bdtr(exception_count, count, 0.5) * len(pairs) < SIGNIFICANCE
            if is_significant and exception_count <= MAX_SIDE_EXCEPTIONS * count:
                return [self.class_names[n] for n in (first, second) if n < len(self.class_names)]
        return []
