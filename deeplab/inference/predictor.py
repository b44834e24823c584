"""Segments an image of any size, with any function from an image to logits."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from deeplab.config import parse_longest_side
from deeplab.errors import InputError
from deeplab.images import IGNORE_INDEX, MID_GRAY
from deeplab.inference.inputs import ImageSource, open_input
from deeplab.inference.sliding_window import predict_sliding_window
from deeplab.rasters import Window
from deeplab.schemas import LabelEncoding, ModelMetadata

logger = logging.getLogger(__name__)
# uint8 RGB or float32 bands -> mask [height, width], logits [height, width, classes]
type ForwardFunction = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
type ReadWindow = Callable[[Window], tuple[np.ndarray, np.ndarray | None]]  # pixels and validity

MAX_PASS_PIXELS, MAX_PASS_LOGITS, MAX_PASS_SIDE = 2_200_000, 100_000_000, 8192
MIN_PIXEL_VALUES = 6  # with fewer classes, the image and the mask take most of the memory
BAND_COPIES = 4  # of the float32 input, while it is read, resized and normalized


@dataclass(frozen=True)
class InferenceOptions:
    """Test-time augmentation and tiling."""

    scales: Sequence[float] = (1.0,)
    flip: bool = False
    tile: int | None = None  # a maximum side length, instead of the limits above

    def __post_init__(self) -> None:
        if not self.scales or not all(0.1 <= scale <= 4 for scale in self.scales):
            raise InputError(f"scales: {list(self.scales)} must be between 0.1 and 4.")
        if self.tile is not None and self.tile < 128:
            raise InputError(f"tile: {self.tile} must be at least 128.")

    def restrict_to(self, metadata: ModelMetadata) -> InferenceOptions:
        if self.flip and not metadata.is_flip_invariant:
            logger.warning("--flip is not applied, because the model was trained without flips.")
            return replace(self, flip=False)
        return self


def softmax(mask: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """`mask` is the argmax. NumPy's max and sum are slow over so short an axis."""
    probabilities = logits - np.take_along_axis(logits, mask[..., None], 2)
    np.exp(probabilities, out=probabilities)
    probabilities /= np.einsum("hwc->hw", probabilities)[..., None]
    return np.asarray(probabilities)


def resize_channels(
    array: np.ndarray, size: tuple[int, int], box: tuple[float, float, float, float] | None = None
) -> np.ndarray:
    if array.shape[1::-1] == size and not box:
        return array
    channels = (Image.fromarray(channel) for channel in np.moveaxis(array, 2, 0))
    return np.dstack([np.asarray(c.resize(size, Image.Resampling.BILINEAR, box)) for c in channels])


class Predictor:
    """A trained model. `deeplab.load` creates one from a run directory or an export."""

    def __init__(
        self,
        encoding: LabelEncoding,
        forward: ForwardFunction,
        options: InferenceOptions,
        resize: float | str = 1,
    ) -> None:
        """`resize` is the working size, which `forward` applies itself."""
        self.encoding, self.forward, self.options = encoding, forward, options
        self.classes, bands = encoding.class_names, encoding.bands
        self.padding_value = np.array(bands.mean, np.float32) if bands else np.uint8(MID_GRAY)
        self.longest_side = parse_longest_side(resize)
        # MAX_PASS_PIXELS counts at the working size, which a longest side limits by itself.
        max_pixels = math.inf if isinstance(resize, str) else MAX_PASS_PIXELS / resize**2
        input_values = max(BAND_COPIES * bands.count if bands else 0, MIN_PIXEL_VALUES)
        max_pixels = min(max_pixels, MAX_PASS_LOGITS // max(len(self.classes), input_values))
        self.max_pixels = max_pixels / max(*options.scales, 1) ** 2

    @classmethod
    def from_metadata(
        cls, metadata: ModelMetadata, forward: ForwardFunction, options: InferenceOptions
    ) -> Predictor:
        return cls(
            metadata.encoding, forward, options.restrict_to(metadata), metadata.architecture.resize
        )

    def read_image(self, image: ImageSource) -> np.ndarray:
        """Return the upright array that the network takes."""
        source = open_input(image, self.encoding)
        return source.read_window(np.s_[0 : source.size[0], 0 : source.size[1]])[0]

    def get_tile_size(self, height: int, width: int) -> int:
        fits = height * width <= self.max_pixels and max(height, width) <= MAX_PASS_SIDE
        return self.options.tile or (
            max(height, width) if fits else math.isqrt(int(self.max_pixels))
        )

    def is_single_pass(self, height: int, width: int) -> bool:
        has_tta = tuple(self.options.scales) != (1,) or self.options.flip
        return not has_tta and max(height, width) <= self.get_tile_size(height, width)

    def predict_view(self, view: np.ndarray) -> np.ndarray:
        return softmax(*self.forward(np.ascontiguousarray(view)))

    def predict_unresized(self, view: np.ndarray) -> np.ndarray:
        """Tile and pad `view` to the model's longest side, so that the model does not resize it."""

        def predict_padded(window: Window) -> np.ndarray:
            height, width, _ = shape = [*view[window].shape]
            shape[int(width > height)] = self.longest_side
            padded = np.full(shape, self.padding_value)
            padded[:height, :width] = view[window]
            return self.predict_view(padded)[:height, :width]

        size = view.shape[:2]
        probabilities = np.empty((*size, len(self.classes)), np.float32)
        for window, block in predict_sliding_window(size, predict_padded, self.longest_side):
            probabilities[window] = block
        return probabilities

    def predict_with_tta(self, image: np.ndarray, whole_side: int) -> np.ndarray:
        """Return mean probabilities. `image` may be a tile of an image with that longest side."""
        height, width, _ = image.shape
        total, directions = None, (1, -1) if self.options.flip else (1,)
        for scale in self.options.scales:
            predict = self.predict_view
            if self.longest_side and (scale != 1 or whole_side != max(height, width)):
                scale, predict = scale * self.longest_side / whole_side, self.predict_unresized
            size = max(round(width * scale), 1), max(round(height * scale), 1)
            scaled = resize_channels(image, size)
            for direction in directions:
                view = predict(scaled[:, ::direction])
                view = resize_channels(view[:, ::direction], (width, height))
                total = view if total is None else np.add(total, view, out=total)
        assert total is not None
        total /= len(self.options.scales) * len(directions)
        return total

    def predict_blocks(
        self, size: tuple[int, ...], read_tile: Callable[[Window], np.ndarray]
    ) -> Iterator[tuple[Window, np.ndarray]]:
        """Yield (window, probabilities) for disjoint windows that cover the image."""
        (height, width), tile_size = size, self.get_tile_size(*size)
        if self.options.tile or not 0 < self.longest_side <= tile_size < max(size):
            yield from predict_sliding_window(
                size, lambda window: self.predict_with_tta(read_tile(window), max(size)), tile_size
            )
            return
        # Tiles would hide most of the working image, so only its enlargement is done in blocks.
        rows, columns = (max(round(n * self.longest_side / max(size)), 1) for n in size)
        working = resize_channels(read_tile(np.s_[0:height, 0:width]), (columns, rows))
        reduced = self.predict_with_tta(working, self.longest_side)
        for top in range(0, height, row_count := max(tile_size**2 // width, 1)):
            bottom = min(top + row_count, height)
            box = 0, top * rows / height, columns, bottom * rows / height
            yield np.s_[top:bottom, 0:width], resize_channels(reduced, (width, bottom - top), box)

    def segment_windows(
        self, size: tuple[int, ...], read: ReadWindow, probabilities: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the mask of an image of that height and width. Also fill any `probabilities`."""
        mask = np.zeros(size, np.uint8)

        def read_tile(window: Window) -> np.ndarray:
            pixels, is_valid = read(window)
            if is_valid is not None:
                mask[window][~is_valid] = IGNORE_INDEX  # all bits set, so `|=` keeps it
            return np.ascontiguousarray(pixels, self.padding_value.dtype)

        if probabilities is None and self.is_single_pass(*size):
            mask |= self.forward(read_tile(np.s_[0 : size[0], 0 : size[1]]))[0].astype(np.uint8)
            return mask
        for window, block in self.predict_blocks(size, read_tile):
            mask[window] |= block.argmax(2).astype(np.uint8)
            if probabilities is not None:
                probabilities[window] = block
        return mask

    def segment_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Segment a record's image, whose bands are selected already."""
        return self.segment_windows(pixels.shape[:2], lambda window: (pixels[window], None))

    def segment(self, image: ImageSource) -> np.ndarray:
        """Return class indices, uint8 [height, width]. Nodata pixels get 255."""
        source = open_input(image, self.encoding)
        return self.segment_windows(source.size, source.read_window)

    def probabilities(self, image: ImageSource) -> np.ndarray:
        """Return each class's probability, float32 [height, width, classes]."""
        source = open_input(image, self.encoding)
        probabilities = np.empty((*source.size, len(self.classes)), np.float32)
        self.segment_windows(source.size, source.read_window, probabilities)
        return probabilities
