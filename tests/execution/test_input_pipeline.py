import io
from functools import partial

import numpy as np
import pytest
from PIL import Image

from deeplab.datasets.record_dataset import RecordDataset
from deeplab.execution import input_pipeline
from deeplab.execution.augmentation import InputConfig, sample_crops, slice_window
from deeplab.execution.decoding import DecodeCache, decode_window
from deeplab.execution.input_pipeline import (
    bucket_by_size,
    create_decode_cache,
    create_eval_dataset,
    create_train_dataset,
)
from deeplab.tf_compat import tf
from tests.support import create_block_mask, create_random_image, save_image

DEFAULTS = {"batch_size": 8, "crop_size": 33, "scale": (0.5, 2), "crops_per_image": 1, "seed": 0}
DEFAULTS |= {"flip": True, "colour_jitter": 0.2, "rare_crops": 0.5, "resize": 1}
UNIFORM_RARITY = np.ones(256, np.float32)


def create_config(**overrides):
    return InputConfig(**DEFAULTS | overrides)


def take_images(batches, count):
    return np.stack([images for images, _ in batches.take(count).as_numpy_iterator()])


def crop_labels(labels, config, count, rarity=UNIFORM_RARITY):
    """The image's gray level is 60 times the label."""
    read_window = partial(slice_window, np.dstack([labels * 60] * 3))
    seeds = tf.constant([[0, seed] for seed in range(count)])
    images, crops = sample_crops(read_window, tf.constant(labels[..., None]), seeds, config, rarity)
    return zip(images.numpy()[..., 0].astype(int), crops.numpy(), strict=True)


@pytest.mark.parametrize("crop_size", [33, 65, 100])
def test_image_and_labels_stay_aligned_and_padding_is_ignored(crop_size):
    config, errors = create_config(crop_size=crop_size, colour_jitter=0), []
    for image, labels in crop_labels(create_block_mask(crop_size, 4), config, 25):
        expected = np.where(labels == 255, 128, labels.astype(int) * 60)
        # Away from edges, where the image is interpolated, the two must be equal.
        windows = np.lib.stride_tricks.sliding_window_view(labels, (5, 5))
        is_interior = windows.min((2, 3)) == windows.max((2, 3))
        assert (image == expected)[2:-2, 2:-2][is_interior].all()
        errors.append(np.abs(image - expected).mean())
    assert np.mean(errors) < 3.5


@pytest.mark.parametrize("resize", [0.25, "128px"])
def test_crops_are_taken_at_the_working_size(resize):
    """Stripes of 32 pixels in an image of 512 are 8 pixels wide."""
    stripes = np.tile(np.arange(512) // 32 % 2, (256, 1)).astype(np.uint8)
    config = create_config(resize=resize, scale=(1, 1), colour_jitter=0)
    for image, labels in crop_labels(stripes, config, 5):
        assert {*np.diff(np.flatnonzero(np.diff(labels[0])))} == {8}
        assert np.abs(image - 60 * labels.astype(int)).max() <= 30


def test_crops_reach_every_position():
    config = create_config(crop_size=17, scale=(1, 1), flip=False, rare_crops=0)
    positions = np.add.outer(4 * np.arange(20), np.arange(20)).astype(np.uint8)
    assert {labels[0, 0] for _, labels in crop_labels(positions, config, 150)} == {*range(16)}


def test_rare_crops_contain_the_rare_class():
    labels = np.pad(np.ones((4, 4), np.uint8), ((150, 46), (20, 176)))
    config, rarity = create_config(crop_size=17, scale=(1, 1), rare_crops=1), np.float32([0, 1])
    assert all(crop.any() for _, crop in crop_labels(labels, config, 20, rarity))


def test_crop_depends_only_on_its_seed():
    read_window, config = partial(slice_window, create_random_image(0)), create_config()
    labels = tf.constant(create_block_mask(0, 4)[..., None])
    seeds = tf.constant([[0, n] for n in range(8)])
    expected = sample_crops(read_window, labels, seeds, config, UNIFORM_RARITY)
    for n in range(8):
        actual = sample_crops(read_window, labels, seeds[n : n + 1], config, UNIFORM_RARITY)
        assert all(np.array_equal(a[0], b[n]) for a, b in zip(actual, expected, strict=True))


@pytest.mark.parametrize("subsampling", ["4:2:0", "4:2:2", "4:4:4"])
def test_jpeg_window_equals_a_slice_of_the_image(subsampling):
    buffer, random = io.BytesIO(), np.random.default_rng(0)
    Image.fromarray(create_random_image(0, 70, 91)).save(buffer, "JPEG", subsampling=subsampling)
    image = np.asarray(Image.open(buffer))
    for _ in range(200):
        top, left = corner = random.integers(0, (70, 91), dtype=np.int32)
        height, width = size = random.integers(1, (71, 92) - corner, dtype=np.int32)
        actual = decode_window(buffer.getvalue(), tf.constant(corner), tf.constant(size))
        assert np.array_equal(actual, image[top : top + height, left : left + width])


@pytest.mark.parametrize("crops_per_image", [1, 3])
def test_resumed_stream_continues_across_epochs(records, crops_per_image):
    config = create_config(crops_per_image=crops_per_image)
    expected = take_images(create_train_dataset(records, config), 34)
    assert (take_images(create_train_dataset(records, config, 17), 17) == expected[17:]).all()
    assert len(np.unique(expected.reshape(34 * 8, -1), axis=0)) == 34 * 8
    other_seed = create_config(crops_per_image=crops_per_image, seed=1)
    assert (take_images(create_train_dataset(records, other_seed), 1) != expected[0]).any()
    assert take_images(create_train_dataset(records, config, 10**9), 1).shape == (1, 8, 33, 33, 3)


@pytest.mark.parametrize("crops_per_image", [1, 3])
def test_replicas_shard_the_global_batch(records, crops_per_image):
    config = create_config(crops_per_image=crops_per_image)
    expected = take_images(create_train_dataset(records, config, 11), 3)
    for replica_id in (0, 1):
        shard = take_images(create_train_dataset(records, config, 11, replica_id, 2), 3)
        assert (shard == expected[:, replica_id::2]).all()


def test_cache_changes_no_crop(records):
    cache, expected = DecodeCache(), take_images(create_train_dataset(records, create_config()), 20)
    actual = take_images(create_train_dataset(records, create_config(), cache=cache), 20)
    assert (actual == expected).all() and cache.table.size() == 2 * 60


def test_cache_is_used_only_if_it_fits_in_a_quarter_of_memory(records, monkeypatch):
    for spare_bytes, expected in ((0, True), (-1, False)):
        memory_size = 4 * (60 * 112 * 97 * 4) + spare_bytes
        monkeypatch.setattr(input_pipeline, "get_memory_size", lambda size=memory_size: size)
        assert bool(create_decode_cache(records)) == expected


def test_crops_of_one_image_are_in_different_batches(cli, tmp_path):
    for n in range(20):
        image = np.full((40, 40, 3), n, np.uint8)
        save_image(tmp_path / f"in/images/{'train' if n < 16 else 'val'}/{n}.png", image)
        mask = create_block_mask(n, 2)[:40, :40]
        save_image(tmp_path / f"in/masks/{'train' if n < 16 else 'val'}/{n}.png", mask)
    cli("prepare", tmp_path / "in", "--out", tmp_path / "out")
    config = create_config(
        batch_size=4, crop_size=17, scale=(1, 1), colour_jitter=0, crops_per_image=3
    )
    batches = create_train_dataset(RecordDataset(tmp_path / "out"), config)
    image_ids = take_images(batches, 12)[:, :, 0, 0, 0]
    assert all(len({*batch}) == 4 for batch in image_ids)
    assert np.unique(image_ids, return_counts=True)[1].tolist() == [3] * 16


def test_tensorflow_and_pillow_decode_records_equally(records):
    assert bucket_by_size(records, "val", [*range(7)]) == [[*range(7)]]
    buckets = [[5, 0], [3], [1, 2, 6], [4]]
    batches = create_eval_dataset(records, "val", buckets).as_numpy_iterator()
    for bucket, batch in zip(buckets, batches, strict=True):
        for index, image, labels in zip(bucket, *batch, strict=True):
            expected = records.read_sample("val", index)
            assert (image == expected.image).all() and (labels == expected.labels).all()
