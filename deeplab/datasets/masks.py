"""The distinct pixel values of a mask, before any is assigned to a class."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from deeplab.images import HIGH_BIT_DEPTH_MODES, Color
from deeplab.schemas import MaskMode

GRAY_STEP = 0x010101
JPEG_NOISE = 8  # the variation within a uniform region of a JPEG
TRANSPARENT = -(1 << 24)  # sorts before black, and unpacks to black
COLOR_OFFSET = 1 << 40  # keeps a color distinct from every index and gray level


def pack_color(color: Color) -> int:
    return color[0] << 16 | color[1] << 8 | color[2]


def unpack_color(key: int) -> Color:
    return key >> 16 & 255, key >> 8 & 255, key & 255


def is_scalar_key(key: int) -> bool:
    """Return whether an "index" or "grey" key is a number, as opposed to an offset color."""
    return key < COLOR_OFFSET // 2


def format_key(key: int, mode: MaskMode) -> str:
    if mode != "colour" and is_scalar_key(key):
        return str(key)
    is_transparent = key in (TRANSPARENT, TRANSPARENT + COLOR_OFFSET)
    return "transparent" if is_transparent else f"#{key & 0xFFFFFF:06x}"


class MaskValue(NamedTuple):
    """A grayscale file has only `number`, an RGB file only `color`, and a palette file both."""

    number: int | None
    color: int | None

    def get_key(self, mode: MaskMode) -> int:
        """Return the integer that identifies this value under `mode`."""
        if self.color is None:
            number = self.number or 0
            return number * GRAY_STEP if mode == "colour" else number
        if mode == "colour":
            return self.color
        if mode == "index" and self.number is not None:
            return self.number
        is_gray = self.color >= 0 and self.color % GRAY_STEP == 0
        return self.color // GRAY_STEP if is_gray else self.color + COLOR_OFFSET


@dataclass
class Mask:
    value_indices: np.ndarray  # for each pixel, its index in `values` and `counts`
    values: dict[int, MaskValue]
    counts: np.ndarray

    def find_region_values(self, is_lossy: bool) -> set[MaskValue]:
        """Return the values that fill regions, without the blends along anti-aliased edges."""
        items = self.values.items()
        if not is_lossy and (len(items) < 3 or all(0 <= v.get_key("index") < 32 for _, v in items)):
            return {*self.values.values()}
        step, noise, array = 1, 0, self.value_indices[..., None].astype(np.int32)
        if is_lossy:
            colors = np.zeros((len(self.counts), 3), np.int16)
            colors[list(self.values)] = [unpack_color(v.get_key("colour")) for _, v in items]
            step, noise, array = 3, JPEG_NOISE, colors[self.value_indices]
        start, end = slice(-step), slice(step, None)
        neighbors = array[end, start], array[start, end], array[end, end]
        is_uniform = np.all([abs(array[start, start] - n) <= noise for n in neighbors], (0, 3))
        counts = count_values(self.value_indices[start, start][is_uniform], len(self.counts))
        return {v for index, v in items if counts[index] >= max(2 * step, self.counts[index] / 4)}


def count_values(values: np.ndarray, length: int) -> np.ndarray:
    """np.bincount in chunks, since it widens its input to 64 bits."""
    chunks = np.array_split(values.reshape(-1), 1 + values.size // 2**22)
    return np.sum([np.bincount(chunk, minlength=length) for chunk in chunks], 0)


def factorize_values(array: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Like np.unique with return_inverse, but it sorts only the first value of each run."""
    flat = array.reshape(-1)
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    unique, indices = np.unique(flat[starts], return_inverse=True)
    indices = indices.astype(np.min_scalar_type(len(unique)))
    return indices.repeat(np.diff(starts, append=flat.size)).reshape(array.shape), unique.tolist()


def decode_mask(image: Image.Image) -> Mask:
    if image.mode in ("1", "L", "P"):
        image = image.convert("L") if image.mode == "1" else image
        counts, palette = np.array(image.histogram()), bytes(image.getpalette() or []) + bytes(768)
        values = {
            n: MaskValue(n, int.from_bytes(palette[3 * n :][:3]) if image.mode == "P" else None)
            for n in np.flatnonzero(counts).tolist()
        }
        return Mask(np.asarray(image), values, counts)
    if image.mode in HIGH_BIT_DEPTH_MODES:
        indices, numbers = factorize_values(np.asarray(image))
        if not all(float(number).is_integer() for number in numbers):
            raise ValueError("a mask must contain integers")
        unique = [MaskValue(int(number), None) for number in numbers]
    else:
        indices, colors = factorize_values(np.asarray(image.convert("RGBA")).view(">u4")[..., 0])
        unique = [MaskValue(None, c >> 8 if c & 255 >= 128 else TRANSPARENT) for c in colors]
    return Mask(indices, dict(enumerate(unique)), count_values(indices, len(unique)))
