"""The automatic val split."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from deeplab.config import DatasetConfig
from deeplab.datasets.loading import load_training_dataset
from deeplab.datasets.near_duplicates import find_similar_pairs
from tests.datasets.builders import list_names, write_pair
from tests.support import create_block_mask, create_random_image, save_image


def write_frame(source, name, scene, seed):
    """Frames of one scene differ by a small shift and noise."""
    image = np.asarray(Image.fromarray(create_random_image(scene, 4, 5)).resize((66, 48)))
    frame = image[:, seed % 3 :][:, :64] * 0.95 + create_random_image(seed) * 0.05
    save_image(source / f"images/{name}.png", frame.astype(np.uint8))
    save_image(source / f"masks/{name}.png", create_block_mask(seed, 3))


def test_roboflow_copies_stay_in_one_split(prepare, source):
    for seed in range(30):
        write_pair(source, f"p{seed // 3}_jpg.rf.{seed}", seed)
    actual = prepare()
    train, val = ({name.split(".rf.")[0] for name in names} for names in actual.splits.values())
    assert len(val) == 2 and not train & val and "seeded" in actual.out
    assert prepare().splits == actual.splits


@pytest.mark.parametrize("name", ["{scene}_{frame}", "{frame}_{scene}"])
@pytest.mark.parametrize("scene_count", [3, 10])
def test_near_identical_images_stay_in_one_split(prepare, source, name, scene_count):
    scenes = {}
    for scene, frame in np.ndindex(scene_count, 5):
        stem = name.format(scene=scene, frame=frame)
        write_frame(source, stem, scene, 100 + 5 * scene + frame)
        scenes[f"images/{stem}.png"] = scene
    train, val = ({scenes[name] for name in names} for names in prepare().splits.values())
    assert len(val) == round(scene_count / 5) and not train & val


@pytest.mark.parametrize("fraction", [0.2, 0.75])
def test_single_sequence_holds_out_consecutive_frames(source, fraction):
    for frame in range(16):
        write_frame(source, frame, 0, frame)
    dataset = load_training_dataset(str(source), DatasetConfig(val_fraction=fraction))
    frames = sorted(int(Path(name).stem) for name in list_names(dataset, "val"))
    boundary_count = np.count_nonzero(np.diff(np.isin(range(16), frames)))
    assert abs(len(frames) - 16 * fraction) < 1 and boundary_count <= 2


@pytest.mark.parametrize("frame", range(4))
def test_class_in_one_frame_of_a_sequence_is_in_train(prepare, source, frame):
    for index in range(4):
        write_frame(source, index, 0, index)
    save_image(source / f"masks/{frame}.png", create_block_mask(0, 4))
    assert f"images/{frame}.png" in prepare().splits["train"]


def test_similar_pairs_are_found_among_many_unrelated_images():
    random = np.random.default_rng(0)
    descriptors = random.normal(size=(5000, 256))
    descriptors[-100:] = descriptors[:100] + random.normal(0, 0.1, (100, 256))
    descriptors /= np.linalg.norm(descriptors, axis=1, keepdims=True)
    actual = {tuple(sorted(pair)) for pair in find_similar_pairs(descriptors)}
    assert actual == {(index, 4900 + index) for index in range(100)}


@pytest.mark.parametrize("seed", range(5))
def test_every_class_is_in_train_and_in_val_if_two_images_have_it(prepare, source, seed):
    masks = np.stack([create_block_mask(index, 2) for index in range(15)])
    rows = np.random.default_rng(seed).permutation(15)
    # Class 4 links classes 2 and 3, and only one image has class 5.
    for class_index, images in {2: [0, 1], 3: [2, 3], 4: [0, 2], 5: [4]}.items():
        masks[rows[images], 4 * class_index : 4 * class_index + 4] = class_index
    for index, mask in enumerate(masks):
        write_pair(source, index, index)
        save_image(source / f"masks/{index}.png", mask)
    splits = prepare().dataset.metadata.splits
    assert all(splits["train"].class_pixel_counts) and splits["val"].image_count == 3
    assert [*map(bool, splits["val"].class_pixel_counts)] == [True] * 5 + [False]


def test_copy_of_a_test_image_is_in_neither_train_nor_val(prepare, source):
    for seed in range(3):
        write_pair(source, seed, seed, "train")
    write_pair(source, "copy", 1, "test")
    splits = prepare().splits
    assert sorted(splits["train"] + splits["val"]) == ["images/train/0.jpg", "images/train/2.jpg"]


def test_val_avoids_images_that_the_parent_model_trained_on(source):
    for seed in range(20):
        write_pair(source, seed, seed)
    default = load_training_dataset(str(source), DatasetConfig())
    train, val = ({*default.indexes[split]["digest"].tolist()} for split in ("train", "val"))
    inherited = val | {*sorted(train)[:10]}
    actual = load_training_dataset(str(source), DatasetConfig(), inherited).indexes["val"]
    assert len(actual) == 4 and not inherited & {*actual["digest"].tolist()}
    all_inherited = load_training_dataset(str(source), DatasetConfig(), train | val)
    assert list_names(all_inherited, "val") == list_names(default, "val")
