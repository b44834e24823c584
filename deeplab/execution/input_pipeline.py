"""The tf.data pipelines: TFRecords through shuffle, map and batch."""

from functools import partial
from itertools import batched, groupby

import numpy as np

from deeplab.datasets.record_dataset import RecordDataset
from deeplab.execution.augmentation import InputConfig, sample_crops, slice_window
from deeplab.execution.decoding import (
    DecodeCache,
    decode_labels,
    decode_pixels,
    decode_window,
    parse_record,
)
from deeplab.system import get_cpu_count, get_memory_size
from deeplab.tf_compat import disable_autograph, tf

EVAL_BATCH_PIXELS = 1_400_000  # at up to 20 classes
CROP_SPACING = 4  # steps between two crops of one decoded image
PARALLEL_READS = 8
CACHE_MEMORY_FRACTION = 0.25


def read_records(dataset: RecordDataset, split: str, indices: tf.data.Dataset) -> tf.data.Dataset:
    """Yield (index, record) in the order of `indices`, reading each at its offset in its shard."""
    paths = tf.constant([bytes(path) for path in dataset.shards[split]])
    shards, offsets = (tf.constant(dataset.indexes[split][key]) for key in ("shard", "offset"))

    @disable_autograph
    def read_record(index: tf.Tensor) -> tf.data.Dataset:
        reader = tf.raw_ops.TFRecordDatasetV2(
            filenames=[paths[shards[index]]],
            compression_type="",
            buffer_size=65536,
            byte_offsets=[offsets[index]],
        )
        records = tf.data.experimental.from_variant(reader, tf.TensorSpec([], tf.string))
        return tf.data.Dataset.zip(tf.data.Dataset.from_tensors(index), records)

    return indices.interleave(read_record, PARALLEL_READS, num_parallel_calls=PARALLEL_READS)


def create_decode_cache(dataset: RecordDataset) -> DecodeCache | None:
    """Return a cache if the decoded training images and labels fit in their share of memory."""
    bands, index = dataset.encoding.bands, dataset.indexes["train"]
    pixel_bytes = bands.count * np.dtype(bands.dtype).itemsize if bands else 3
    byte_count = (pixel_bytes + 1) * (index["height"] * index["width"]).sum()
    return DecodeCache() if byte_count <= CACHE_MEMORY_FRACTION * get_memory_size() else None


def create_train_dataset(
    dataset: RecordDataset,
    config: InputConfig,
    step: int = 0,
    replica_id: int = 0,
    replica_count: int = 1,
    cache: DecodeCache | None = None,
) -> tf.data.Dataset:
    """Return one replica's shard of an infinite stream of batches, starting after `step` of them.

    Order and augmentation depend only on the seed and the position, so resuming replays few
    batches. Shuffling indices instead of records mixes the whole split in little memory.
    """
    image_count, crops_per_image = len(dataset.indexes["train"]), config.crops_per_image
    # The images of one cycle are interleaved until each has yielded all its crops.
    cycle_count, steps_into_cycle = divmod(step, CROP_SPACING * crops_per_image)
    position = cycle_count * CROP_SPACING * config.batch_size
    batch_size = config.batch_size // replica_count
    pixel_counts = np.array(dataset.metadata.splits["train"].class_pixel_counts, np.float32)
    class_rarity = np.pad(1 / pixel_counts.clip(1), (0, 256 - len(pixel_counts)))
    bands = dataset.encoding.bands
    pixel_format = (bands.count, bands.dtype) if bands else (3, "uint8")

    @disable_autograph
    def shuffle_epoch(epoch: tf.Tensor) -> tf.data.Dataset:
        seed, indices = config.seed * 2**31 + epoch + 1, tf.data.Dataset.range(image_count)
        return indices.shuffle(image_count, seed, reshuffle_each_iteration=False)

    @disable_autograph
    def augment_record(
        offset: tf.Tensor, item: tuple[tf.Tensor, ...]
    ) -> tuple[tf.Tensor, tf.Tensor]:
        index, (image, mask) = item[0], parse_record(item[1])
        if cache:
            labels = cache.get(2 * index + 1, lambda: decode_labels(mask), 1)
            pixels = cache.get(
                2 * index, lambda: decode_pixels(image, labels, bands), *pixel_format
            )
            read_window = partial(slice_window, pixels)
        elif crops_per_image > 1 or bands:
            labels = decode_labels(mask)
            read_window = partial(slice_window, decode_pixels(image, labels, bands))
        else:
            read_window, labels = partial(decode_window, image), decode_labels(mask)
        first_crop = (position + offset * replica_count + replica_id) * crops_per_image
        crop_numbers = first_crop + np.arange(crops_per_image)
        seeds = tf.stack([np.full(crops_per_image, config.seed), crop_numbers], 1)
        return sample_crops(read_window, labels, seeds, config, class_rarity, bands)

    @disable_autograph
    def unbatch_crops(images: tf.Tensor, labels: tf.Tensor) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices((images, labels))

    epochs = tf.data.Dataset.counter(position // image_count).flat_map(shuffle_epoch)
    indices = epochs.skip(position % image_count).shard(replica_count, replica_id)
    options = tf.data.Options()
    options.autotune.cpu_budget = get_cpu_count()
    return (
        read_records(dataset, "train", indices)
        .enumerate()
        .map(augment_record, num_parallel_calls=tf.data.AUTOTUNE)
        .prefetch(CROP_SPACING * batch_size)
        .interleave(unbatch_crops, CROP_SPACING * batch_size)
        .batch(batch_size, drop_remainder=True)
        .skip(steps_into_cycle)
        .prefetch(2)
        .with_options(options)
    )


def bucket_by_size(dataset: RecordDataset, split: str, indices: list[int]) -> list[list[int]]:
    """Group images of equal size into batches. Padding would change their logits."""
    get_size = dataset.indexes[split][["height", "width"]].tolist().__getitem__
    max_pixels = EVAL_BATCH_PIXELS * 20 // max(len(dataset.encoding.class_names), 20)
    return [
        list(bucket)
        for (height, width), group in groupby(sorted(indices, key=get_size), get_size)
        for bucket in batched(group, max(1, max_pixels // (height * width)), strict=False)
    ]


def create_eval_dataset(
    dataset: RecordDataset, split: str, buckets: list[list[int]]
) -> tf.data.Dataset:
    """Yield each bucket as one batch of whole images."""
    bands = dataset.encoding.bands

    @disable_autograph
    def decode_record(_: tf.Tensor, record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        image, mask = parse_record(record)
        pixels = decode_pixels(image, labels := decode_labels(mask), bands)
        return tf.cast(pixels, tf.float32) if bands else pixels, labels[..., 0]

    @disable_autograph
    def read_bucket(bucket: tf.Tensor) -> tf.data.Dataset:
        records = read_records(dataset, split, tf.data.Dataset.from_tensor_slices(bucket))
        return records.map(decode_record).batch(tf.size(bucket, tf.int64))

    ragged = tf.data.Dataset.from_tensor_slices(
        tf.ragged.constant(buckets, tf.int64, ragged_rank=1)
    )
    cycle_length = min(get_cpu_count(), PARALLEL_READS)
    return ragged.interleave(read_bucket, cycle_length, num_parallel_calls=cycle_length)
