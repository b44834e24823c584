"""Decodes records into images and labels, and caches the results in memory."""

from collections.abc import Callable

from deeplab.datasets import tfrecord
from deeplab.execution.augmentation import slice_window
from deeplab.schemas import BandEncoding
from deeplab.tf_compat import tf

# The default inverse DCT is less accurate than Pillow's, which prediction uses.
JPEG_OPTIONS = {"channels": 3, "dct_method": "INTEGER_ACCURATE"}
JPEG_MARGIN = 4


def parse_record(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the encoded image and the encoded labels."""
    keys = tfrecord.IMAGE_KEY, tfrecord.MASK_KEY
    schema = dict.fromkeys(keys, tf.io.FixedLenFeature([], tf.string))
    features = tf.io.parse_single_example(record, schema)
    return features[tfrecord.IMAGE_KEY], features[tfrecord.MASK_KEY]


def decode_image(encoded: tf.Tensor) -> tf.Tensor:
    return tf.io.decode_jpeg(encoded, **JPEG_OPTIONS)  # it decodes PNG too


def decode_pixels(encoded: tf.Tensor, labels: tf.Tensor, bands: BandEncoding | None) -> tf.Tensor:
    """Return an image in its stored dtype. Bands have no header, so `labels` sets the size."""
    if not bands:
        return decode_image(encoded)
    values = tf.io.decode_raw(tf.io.decode_compressed(encoded, "ZLIB"), bands.dtype)
    return tf.reshape(values, [tf.shape(labels)[0], tf.shape(labels)[1], bands.count])


def decode_labels(encoded: tf.Tensor) -> tf.Tensor:
    return tf.io.decode_png(encoded, 1)


def decode_window(encoded: tf.Tensor, corner: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Equal to a slice of the decoded image, so that caching does not change the crops."""

    def decode_jpeg_window() -> tf.Tensor:
        # Chroma upsampling differs on the window's border, so decode a margin too.
        start = tf.maximum(corner - JPEG_MARGIN, 0)
        end = tf.minimum(corner + size + JPEG_MARGIN, tf.io.extract_jpeg_shape(encoded)[:2])
        window = tf.concat([start, end - start], 0)
        decoded = tf.io.decode_and_crop_jpeg(encoded, window, **JPEG_OPTIONS)
        return slice_window(decoded, corner - start, size)

    return tf.cond(
        tf.io.is_jpeg(encoded),
        decode_jpeg_window,
        lambda: slice_window(decode_image(encoded), corner, size),
    )


class DecodeCache:
    """Filled on first use, so that training does not wait for it."""

    def __init__(self) -> None:
        with tf.device("CPU"):
            self.table = tf.lookup.experimental.MutableHashTable(
                tf.int64, tf.string, "", checkpoint=False, experimental_is_anonymous=True
            )

    def get(
        self,
        key: tf.Tensor,
        decode: Callable[[], tf.Tensor],
        channel_count: int,
        dtype: str = "uint8",
    ) -> tf.Tensor:
        def decode_and_insert() -> tf.Tensor:
            self.table.insert(key, tf.io.serialize_tensor(decoded := decode()))
            return decoded

        cached = self.table.lookup(key)
        decoded = tf.cond(
            cached == "", decode_and_insert, lambda: tf.io.parse_tensor(cached, dtype)
        )
        return tf.ensure_shape(decoded, [None, None, channel_count])
