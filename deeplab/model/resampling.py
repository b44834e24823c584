"""Resizes images, and interpolates and pools feature maps, with ops that every format exports."""

from deeplab.config import parse_longest_side
from deeplab.tf_compat import tf

type Size = int | tf.Tensor
type Positions = tuple[tf.Tensor, Size]  # numerators and their denominator


def get_spatial_shape(features: tf.Tensor) -> list[Size]:
    """Return height and width, as Python integers where they are static."""
    return [features.shape[axis] or tf.shape(features)[axis] for axis in (1, 2)]


def divide_integers(numerators: tf.Tensor, denominator: Size) -> tf.Tensor:
    """Matrices are built in integers, as int8 converters clip floats to their calibration range."""
    return tf.cast(numerators * 2**16 // denominator, tf.float32) * 2**-16


def multiply_axes(features: tf.Tensor, rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    """Apply one matrix to each spatial axis. This is faster than the resize and pooling ops."""
    height, channel_count = get_spatial_shape(features)[0], features.shape[-1]
    row_count, column_count = (m.shape[0] or tf.shape(m)[0] for m in (rows, columns))
    widened = tf.matmul(tf.cast(columns, features.dtype), features)
    widened = tf.reshape(widened, [-1, height, column_count * channel_count])
    outputs = tf.matmul(tf.cast(rows, features.dtype), widened)
    return tf.reshape(outputs, [-1, row_count, column_count, channel_count])


def interpolate(features: tf.Tensor, rows: Positions, columns: Positions) -> tf.Tensor:
    """Sample bilinearly at fractional rows and columns, clamped to the last of each."""

    def create_matrix(positions: tf.Tensor, unit: Size, size: Size) -> tf.Tensor:
        offset = tf.minimum(positions, (size - 1) * unit)[:, None] - tf.range(size) * unit
        return divide_integers(tf.maximum(unit - tf.maximum(offset, 0 - offset), 0), unit)

    height, width = get_spatial_shape(features)
    return multiply_axes(features, create_matrix(*rows, height), create_matrix(*columns, width))


def upsample(
    features: tf.Tensor, reference: tf.Tensor, factor: int, is_patch_grid: bool, stride: int = 1
) -> tf.Tensor:
    """Enlarge to every `stride`-th row and column of `reference`.

    Input i lies on output i x factor, or on a patch grid midway to output (i + 1) x factor - 1.
    """
    offset = factor - 1 if is_patch_grid else 0
    indices = (tf.range(0, size, stride) for size in get_spatial_shape(reference))
    return interpolate(features, *((tf.maximum(2 * i - offset, 0), 2 * factor) for i in indices))


def pool_globally(features: tf.Tensor) -> tf.Tensor:
    # A sum over thousands of positions needs more precision than 16 bits.
    mean = tf.reduce_mean(tf.cast(features, tf.float32), (1, 2), keepdims=True)
    return tf.cast(mean, features.dtype)


def pool_windows(features: tf.Tensor, window_size: int) -> tf.Tensor:
    """Average the window around each position, shifted to lie inside the map. 0 is the map."""
    if not window_size or all(size and size <= window_size for size in features.shape[1:3]):
        return pool_globally(features)

    def create_matrix(size: Size) -> tf.Tensor:
        indices, length = tf.range(size), tf.minimum(size, window_size)
        starts = tf.minimum(tf.maximum(indices - window_size // 2, 0), size - length)
        offset = indices - starts[:, None]
        is_inside = tf.minimum(tf.maximum(tf.minimum(offset + 1, length - offset), 0), 1)
        return divide_integers(is_inside, length)

    return multiply_axes(features, *map(create_matrix, get_spatial_shape(features)))


def get_resize_ratio(resize: float | str, height: Size, width: Size) -> tuple[int, Size]:
    """Return the working size over the image's size, as a numerator and a denominator."""
    if isinstance(resize, str):
        return parse_longest_side(resize), tf.maximum(height, width)
    return round(1000 * resize), 1000


def resize_smoothly(images: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Average four bilinear samples for each pixel. No export format has an antialiased resize."""
    return tf.nn.avg_pool2d(tf.image.resize(images, 2 * size), 2, 2, "VALID")


def resize_to_working_size(images: tf.Tensor, resize: float | str) -> tf.Tensor:
    sizes = get_spatial_shape(images)
    numerator, denominator = get_resize_ratio(resize, *sizes)
    size = (tf.stack(sizes) * numerator + denominator // 2) // denominator
    return resize_smoothly(tf.cast(images, tf.float32), tf.maximum(size, 1))
