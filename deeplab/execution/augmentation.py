"""Random scale, crop, flip and color. The crop is taken first, so the cost follows its size."""

from collections.abc import Callable

import numpy as np

from deeplab.config import Resize, Settings
from deeplab.images import IGNORE_INDEX, MID_GRAY
from deeplab.model.resampling import get_resize_ratio, resize_smoothly
from deeplab.schemas import BandEncoding
from deeplab.tf_compat import disable_autograph, tf

type ReadWindow = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]  # (corner, size) -> pixels

LUMA = np.array([[0.299] * 3, [0.587] * 3, [0.114] * 3], np.float32)
SEARCH_STRIDE = 4


class InputConfig(Settings):
    batch_size: int
    crop_size: int
    crops_per_image: int
    seed: int
    resize: Resize
    scale: tuple[float, float]
    flip: bool
    colour_jitter: float
    rare_crops: float


def slice_window(image: tf.Tensor, corner: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    return tf.slice(image, tf.concat([corner, [0]], 0), tf.concat([size, [-1]], 0))


def jitter_colors(image: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    """Apply brightness, contrast and saturation as one affine map."""
    brightness, contrast, saturation = tf.unstack(factors)
    matrix = (
        brightness * contrast * (saturation * np.eye(3, dtype=np.float32) + (1 - saturation) * LUMA)
    )
    colors = tf.matmul(tf.reshape(image, [-1, 3]), matrix) + MID_GRAY * (1 - contrast)
    return tf.clip_by_value(tf.reshape(colors, tf.shape(image)), 0, 255)


def accumulate_rarity(labels: tf.Tensor, class_rarity: np.ndarray) -> tf.Tensor:
    """Return the cumulative sum of `class_rarity` over a grid of the pixels."""
    grid = tf.cast(labels[::SEARCH_STRIDE, ::SEARCH_STRIDE, 0], tf.int32)
    return tf.reshape(tf.cumsum(tf.gather(class_rarity, tf.reshape(grid, [-1]))), tf.shape(grid))


def sample_rare_class_pixel(cumulative_rarity: tf.Tensor, uniform: tf.Tensor) -> tf.Tensor:
    """Return the row and column of a pixel, drawn in proportion to its class's rarity."""
    threshold, width = uniform * cumulative_rarity[-1, -1], tf.shape(cumulative_rarity)[1]
    index = tf.searchsorted(tf.reshape(cumulative_rarity, [-1]), [threshold])[0]
    return SEARCH_STRIDE * tf.stack([index // width, index % width])


def resize_labels(square: tf.Tensor, size: int) -> tf.Tensor:
    """Nearest neighbor. Gathering whole rows is ten times as fast as the resize op."""
    indices = (2 * tf.range(size) + 1) * tf.shape(square)[0] // (2 * size)
    return tf.gather(tf.transpose(tf.gather(tf.transpose(square), indices)), indices)


def sample_crop(
    read_window: ReadWindow,
    labels: tf.Tensor,
    cumulative_rarity: tf.Tensor,
    seed: tf.Tensor,
    config: InputConfig,
    bands: BandEncoding | None,
) -> tuple[tf.Tensor, tf.Tensor]:
    uniforms = tf.random.stateless_uniform([9], seed)
    scale_draw, flip_draw, rare_draw, pixel_draw = tf.unstack(uniforms[:4])
    offset_draws, color_draws = uniforms[4:6], uniforms[6:]
    (low, high), crop_size = config.scale, config.crop_size
    ratio = tf.divide(*get_resize_ratio(config.resize, *tf.unstack(tf.shape(labels)[:2])))
    scale = tf.cast(ratio, tf.float32) * (low + (high - low) * scale_draw)
    span = tf.cast(tf.math.ceil(crop_size / scale), tf.int32)
    size = tf.minimum(tf.shape(labels)[:2], span)
    max_corner, padding = tf.shape(labels)[:2] - size, span - size

    def sample_offset(limit: tf.Tensor) -> tf.Tensor:
        return tf.minimum(tf.cast(offset_draws * tf.cast(limit + 1, tf.float32), tf.int32), limit)

    def sample_rare_corner() -> tf.Tensor:
        pixel = sample_rare_class_pixel(cumulative_rarity, pixel_draw)
        return tf.clip_by_value(pixel - sample_offset(size - 1), 0, max_corner)

    is_rare = rare_draw < config.rare_crops
    corner = tf.cond(is_rare, sample_rare_corner, lambda: sample_offset(max_corner))
    image, labels = read_window(corner, size), slice_window(labels, corner, size)
    margins = tf.stack([sample_offset(padding), padding - sample_offset(padding)], 1)
    depth, fill_value = (bands.count, 0) if bands else (3, MID_GRAY)
    if bands:  # so that each band is padded with its own mean
        image = tf.cast(image, tf.float32) - bands.mean
    # Padding whole rows is several times as fast as padding one pixel's values at a time.
    rows = tf.reshape(image, size * [1, depth])
    rows = tf.pad(rows, margins * [[1], [depth]], constant_values=fill_value)
    resize = tf.image.resize if config.resize == 1 else resize_smoothly
    image = resize(tf.reshape(rows, [1, span, span, depth]), tf.constant([crop_size] * 2))[0]
    labels = tf.pad(tf.squeeze(labels, 2), margins, constant_values=IGNORE_INDEX)
    # Bands are measurements, and classes may differ by far less than the jitter.
    if config.colour_jitter and not bands:
        image = jitter_colors(image, 1 + config.colour_jitter * (2 * color_draws - 1))
    image = image + bands.mean if bands else tf.cast(image + 0.5, tf.uint8)
    crop = image, resize_labels(labels, crop_size)
    if not config.flip:
        return crop
    return tf.cond(flip_draw < 0.5, lambda: tuple(tf.reverse(x, [1]) for x in crop), lambda: crop)


def sample_crops(
    read_window: ReadWindow,
    labels: tf.Tensor,
    seeds: tf.Tensor,
    config: InputConfig,
    class_rarity: np.ndarray,
    bands: BandEncoding | None = None,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return one crop and its labels for each seed. A crop depends on its seed alone."""
    cumulative_rarity = accumulate_rarity(labels, class_rarity)

    @disable_autograph
    def sample_from_seed(seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return sample_crop(read_window, labels, cumulative_rarity, seed, config, bands)

    if seeds.shape[0] == 1:
        image, crop_labels = sample_from_seed(seeds[0])
        return image[None], crop_labels[None]
    dtypes = tf.float32 if bands else tf.uint8, tf.uint8
    return tf.map_fn(sample_from_seed, seeds, fn_output_signature=dtypes, parallel_iterations=1)
