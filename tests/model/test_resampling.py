import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from deeplab.model.resampling import pool_windows, resize_to_working_size, upsample
from deeplab.tf_compat import tf
from tests.support import compute_relative_error, create_random_image

FEATURES = np.random.default_rng(0).normal(size=(1, 7, 9, 1)).astype(np.float32)


@pytest.mark.parametrize("size", [(33, 49), (110, 140)])
def test_upsampling_aligns_corners(size):
    positions = np.indices(size) / 16
    expected = ndimage.map_coordinates(FEATURES[0, ..., 0], positions, order=1, mode="nearest")
    actual = upsample(tf.constant(FEATURES), tf.zeros((1, *size, 1)), 16, is_patch_grid=False)
    assert compute_relative_error(actual[0, ..., 0], expected) < 1e-5


def test_upsampling_a_patch_grid_matches_pillow():
    expected = Image.fromarray(FEATURES[0, ..., 0]).resize((36, 28), Image.Resampling.BILINEAR)
    actual = upsample(tf.constant(FEATURES), tf.zeros((1, 28, 36, 1)), 4, is_patch_grid=True)
    assert compute_relative_error(actual[0, ..., 0], np.asarray(expected)) < 1e-5


@pytest.mark.parametrize("window_size", [3, 4, 8])
def test_pooling_windows_stay_inside_the_map(window_size):
    actual = pool_windows(tf.constant(FEATURES), window_size).numpy()
    for row, column in np.ndindex(7, 9):
        top = max(min(row - window_size // 2, 7 - window_size), 0)
        left = max(min(column - window_size // 2, 9 - window_size), 0)
        window = FEATURES[0, top : top + window_size, left : left + window_size]
        assert actual[0, row, column, 0] == pytest.approx(window.mean(), abs=1e-4)


@pytest.mark.parametrize(("resize", "factor"), [(0.5, 2), (0.25, 4), ("128px", 2)])
def test_working_size_averages_the_pixels(resize, factor):
    image = create_random_image(0, 64, 256)
    expected = np.asarray(Image.fromarray(image).reduce(factor))
    actual = resize_to_working_size(tf.constant(image[None]), resize)[0].numpy()
    assert actual.shape == expected.shape and np.abs(actual - expected).max() <= 0.5
