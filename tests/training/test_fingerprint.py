from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

from deeplab.schemas import INDEX_DTYPE
from deeplab.training.fingerprint import Fingerprint, find_mirrored_names, measure_mask
from tests.support import create_block_mask


def create_fingerprint(masks, class_names="abc"):
    index = np.array([(0, 0, *mask.shape, 0) for mask in masks], INDEX_DTYPE)
    dataset = SimpleNamespace(
        indexes={"train": index, "val": index},
        encoding=SimpleNamespace(class_names=[*class_names], bands=None),
        read_sample=lambda _, n: SimpleNamespace(labels=masks[n]),
    )
    return Fingerprint(dataset)


def draw_squares(side, *squares):
    """Each square is (class index, left column, size), in the image's middle row."""
    mask = np.zeros((side, side), np.uint8)
    for class_index, left, size in squares:
        mask[(side - size) // 2 : (side + size) // 2, left : left + size] = class_index
    return mask


def test_mask_statistics_match_scipy():
    mask = create_block_mask(0, 3)
    mask[5:9, 3:20] = 255
    statistics = measure_mask(mask, 4)
    assert statistics.areas.tolist() == [(mask == n).sum() for n in range(4)]
    centers = [(ndimage.center_of_mass(mask == n)[1] + 0.5) / 64 for n in range(3)]
    assert statistics.centers[:3] == pytest.approx(centers) and np.isnan(statistics.centers[3])


def test_thickness_is_that_of_the_thinnest_class():
    mask = draw_squares(100, (1, 30, 40))
    assert create_fingerprint([mask]).thickness == 20
    mask[:, 90:93] = 2
    assert create_fingerprint([mask]).thickness == 3


def test_mixed_sizes_are_resolutions_only_if_objects_grow_with_the_image():
    sides = (60, 80, 100, 200, 400)
    photos = create_fingerprint([draw_squares(side, (1, 9, side // 5)) for side in sides])
    tiles = create_fingerprint([draw_squares(side, (1, 9, 20)) for side in sides])
    assert photos.has_mixed_resolutions and not tiles.has_mixed_resolutions
    assert photos.thickness == pytest.approx(10) and tiles.thickness == 10


@pytest.mark.parametrize(
    "names",
    [("left_lung", "right_lung"), ("Kidney L", "Kidney R"), ("LeftEye", "RightEye"),
     ("leftarm", "rightarm"), ("l_brow", "r_brow")],
)  # fmt: skip
def test_mirrored_names(names):
    assert find_mirrored_names(["background", *names]) == [*names]


@pytest.mark.parametrize("names", [("lane", "rane"), ("cleft", "bright"), ("道路", "车")])
def test_other_names_are_not_mirrored(names):
    assert find_mirrored_names([*names]) == []


def test_sides_are_detected_from_positions():
    random = np.random.default_rng(0)
    lefts = random.integers(0, 70, 30)
    pairs = [draw_squares(100, (1, left, 10), (2, left + 20, 10)) for left in lefts]
    assert create_fingerprint(pairs).one_sided_classes == ["b", "c"]
    assert (
        "b"
        in create_fingerprint([draw_squares(100, (1, n // 3, 10)) for n in lefts]).one_sided_classes
    )
    mixed = [mask[:, :: random.choice([1, -1])] for mask in pairs]
    assert create_fingerprint(mixed).one_sided_classes == []
