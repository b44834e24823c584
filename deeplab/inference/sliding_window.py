"""Blends overlapping tiles while holding little more than one of them in memory."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from deeplab.rasters import Window

ALIGNMENT = 16  # tiles that start on the network's grid sample an object at the same positions
MAX_UINT16 = np.float32(65535)  # overlaps are kept in 16 bits until the next row of tiles


def split_axis(length: int, tile_size: int, overlap: int) -> list[slice]:
    """Return spans of about equal size, up to `tile_size`, that share `overlap` with the next."""
    if length <= tile_size:
        return [slice(0, length)]
    count = math.ceil((length - overlap) / (tile_size - overlap - ALIGNMENT))
    starts = [(length - overlap) * n // count // ALIGNMENT * ALIGNMENT for n in range(count)]
    ends = [start + overlap for start in starts[1:]] + [length]
    return [slice(start, end) for start, end in zip(starts, ends, strict=True)]


def blend_overlap(block: np.ndarray, previous: np.ndarray, axis: int) -> None:
    """Cross-fade, in place, from the end of the previous tile to the start of `block`."""
    previous, block = np.moveaxis(previous, axis, 0), np.moveaxis(block, axis, 0)
    ramp = ((np.arange(len(previous), dtype=np.float32) + 0.5) / len(previous))[:, None, None]
    ramp = ramp * ramp * (3 - 2 * ramp)  # lowest weight at a tile's edge, which lacks context
    block[: len(previous)] = ramp * block[: len(previous)] + (1 - ramp) * previous


def predict_sliding_window(
    size: tuple[int, ...], predict: Callable[[Window], np.ndarray], tile_size: int
) -> Iterator[tuple[Window, np.ndarray]]:
    """Yield (window, probabilities) for disjoint windows that cover an image of `size`."""
    overlap = min(192, tile_size // 4)
    rows, columns = (split_axis(length, tile_size, overlap) for length in size)
    top_overlaps: dict[int, np.ndarray] = {}
    for row in rows:
        left_overlap = None
        for column in columns:
            block = predict((row, column))
            if left_overlap is not None:
                blend_overlap(block, left_overlap, 1)
            if column != columns[-1]:
                block, left_overlap = block[:, :-overlap], block[:, -overlap:].copy()
            if column.start in top_overlaps:
                blend_overlap(block, top_overlaps[column.start] / MAX_UINT16, 0)
            if row != rows[-1]:
                top_overlaps[column.start] = (block[-overlap:] * MAX_UINT16 + 0.5).astype(np.uint16)
                block = block[:-overlap]
            height, width, _ = block.shape
            yield np.s_[row.start : row.start + height, column.start : column.start + width], block
