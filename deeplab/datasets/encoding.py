"""Applies a LabelEncoding: from mask values to class indices."""

import numpy as np

from deeplab.datasets.masks import Mask, unpack_color
from deeplab.images import IGNORE_INDEX, Color
from deeplab.schemas import LabelEncoding, MaskMode

COLOR_TOLERANCE = 24  # the largest difference in any band between a value and its class's value
MIN_KEPT_AREA = 0.8  # the fraction of a blended foreground that a threshold of 0.5 must keep


def create_index_encoding(class_names: list[str], colors: list[Color]) -> LabelEncoding:
    """Return the encoding of masks whose values are the class indices."""
    values = {index: index for index in (*range(len(class_names)), IGNORE_INDEX)}
    return LabelEncoding(class_names=class_names, colors=colors, values=values)


def get_class_index(encoding: LabelEncoding, key: int) -> int | None:
    matches = (index for first, last, index in encoding.ranges if first <= key <= last)
    return encoding.values.get(key, next(matches, None))


def apply_encoding(encoding: LabelEncoding, mask: Mask) -> np.ndarray:
    lookup = np.full(len(mask.counts), -1, np.int16)
    for value_index, value in mask.values.items():
        class_index = get_class_index(encoding, value.get_key(encoding.mask_mode))
        lookup[value_index] = -1 if class_index is None else class_index
    if lookup[list(mask.values)].min() >= 0:
        return lookup.astype(np.uint8).take(mask.value_indices)
    return snap_edges(encoding, mask, lookup)


def threshold_blends(fractions: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return which values are foreground, given the fraction of it that each value contains."""
    fractions = np.where(fractions > COLOR_TOLERANCE / 255, fractions, 0)  # JPEG noise
    area, threshold = fractions @ counts, 0.5
    if counts[fractions > threshold].sum() < MIN_KEPT_AREA * area:
        # Lines that are thinner than a pixel would vanish, so keep the strongest `area` pixels.
        order = np.argsort(-fractions)
        threshold = fractions[order[np.searchsorted(counts[order].cumsum(), round(area))]]
    return fractions >= threshold


def snap_edges(encoding: LabelEncoding, mask: Mask, lookup: np.ndarray) -> np.ndarray:
    """Assign each blended pixel to the nearest in value of the classes adjacent to it.

    The nearest of all classes would be wrong: a blend of 0 and 255 can equal a class at 128.
    """
    from scipy import ndimage

    distances = np.zeros((len(lookup), len(encoding.values)), np.float32)
    keys = [value.get_key(encoding.mask_mode) for value in mask.values.values()]
    distances[list(mask.values)] = compute_distances(keys, [*encoding.values], encoding.mask_mode)
    class_indices = np.array([*encoding.values.values()], np.uint8)
    nearest = class_indices[distances.argmin(1)]
    if len(classes := np.unique(class_indices)) == 2:
        classes = classes[np.argsort([-mask.counts[nearest == index].sum() for index in classes])]
        background, foreground = (distances[:, class_indices == index].min(1) for index in classes)
        is_foreground = threshold_blends(
            background / (background + foreground).clip(1), mask.counts
        )
        return classes[is_foreground.astype(int)][mask.value_indices]
    labels = np.where(lookup >= 0, lookup, nearest).astype(np.uint8)[mask.value_indices]
    is_uniform = ndimage.minimum_filter(labels, 3) == ndimage.maximum_filter(labels, 3)
    is_near_class = distances.min(1) <= COLOR_TOLERANCE
    is_edge = ~(is_uniform & is_near_class[mask.value_indices])
    edge_values, edge_labels = mask.value_indices[is_edge], labels[is_edge]
    min_distance = np.full(len(edge_values), np.inf, np.float32)
    adjacent_count = np.zeros(len(edge_values), int)
    for index in np.unique(labels[~is_edge]):
        is_adjacent = ndimage.maximum_filter((labels == index) & ~is_edge, 9)[is_edge]
        class_distances = distances[:, class_indices == index].min(1, initial=999)
        distance = np.where(is_adjacent, class_distances[edge_values], np.inf)
        edge_labels[distance < min_distance] = index
        min_distance = np.minimum(min_distance, distance)
        adjacent_count += is_adjacent
    # A line without interior pixels keeps its class, unless it separates two other classes.
    is_thin_line = (adjacent_count < 2) & is_near_class[edge_values]
    labels[is_edge] = np.where(is_thin_line, labels[is_edge], edge_labels)
    return labels


def compute_distances(keys: list[int], class_keys: list[int], mode: MaskMode) -> np.ndarray:
    """Return the largest difference in any band, with shape (len(keys), len(class_keys))."""
    rows, columns = (
        np.array([unpack_color(key) if mode == "colour" else (key,) for key in group], np.float32)
        for group in (keys, class_keys)
    )
    return np.asarray(np.abs(rows[:, None] - columns).max(2))


def find_nearest_key(key: int, class_keys: list[int], mode: MaskMode) -> int:
    """Return the nearest of `class_keys`, if it is within COLOR_TOLERANCE and the second nearest
    is over 3 times as far. Otherwise return `key`.
    """
    if not class_keys or key in class_keys:
        return key
    distances = compute_distances([key], class_keys, mode)[0]
    first, second = np.sort(np.append(distances, np.inf))[:2]
    is_match = first <= COLOR_TOLERANCE and 3 * first < second
    return class_keys[distances.argmin()] if is_match else key
