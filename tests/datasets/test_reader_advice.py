"""Following the advice in a reader's error message gives the correct labels."""

from types import SimpleNamespace

import numpy as np
import pytest

from deeplab.config import DatasetConfig
from deeplab.datasets.loading import load_eval_dataset
from deeplab.datasets.prepare import prepare_dataset
from tests.datasets.layouts import IMAGE, MASK, PAIR, create_coco, create_yolo, write_files

SWAPPED_MASK = np.uint8([0, 2, 1])[MASK]


def write_swapped_exports(source, first="a", second="b"):
    """Both masks show the same animals, with the values of cat and dog swapped."""
    write_files(source / first, PAIR | {"classes.txt": "background\ncat\ndog"})
    swapped = {"images/b.jpg": 255 - IMAGE, "masks/b.png": SWAPPED_MASK}
    write_files(source / second, swapped | {"classes.txt": "background\ndog\ncat"})


@pytest.mark.parametrize("second", ["b", "deeper/b"])
def test_class_lists_in_different_orders_are_rejected(prepare, source, second):
    write_swapped_exports(source, second=second)
    message = prepare(status=2)
    assert "a/classes.txt" in message and "b/classes.txt" in message and "--" not in message
    assert prepare("--classes", source / "a/classes.txt", status=2) == message
    write_files(source, {"classes.txt": "background\ncat\ndog"})
    assert prepare(status=2) == message


def test_evaluating_on_the_other_directory_matches_classes_by_name(prepare, source, tmp_path):
    write_swapped_exports(source)
    assert "train on one directory and evaluate on the other" in prepare(status=2)
    encoding = prepare_dataset(source / "a", tmp_path / "a", DatasetConfig()).encoding
    metadata = SimpleNamespace(encoding=encoding, seen_digests=frozenset())
    dataset = load_eval_dataset(str(source / "b"), DatasetConfig(), metadata)
    assert (dataset.read_sample("val", 0).labels == MASK).all()


def test_masks_flag_selects_one_export_and_its_class_list(prepare, source):
    write_swapped_exports(source)
    actual = prepare("--masks", source / "b/masks")
    assert actual.classes == ["background", "dog", "cat"]
    assert (actual.labels["b/images/b.jpg"] == SWAPPED_MASK).all()


def test_yolo_exports_in_different_orders_are_rejected(prepare, source):
    write_files(source / "a", create_yolo("names: [cat, dog]"))
    write_files(source / "b", create_yolo("names: [dog, cat]"))
    assert "b/data.yaml: assign different mask values" in prepare(status=2)


def test_classes_flag_selects_the_list_that_extends_the_other(prepare, source):
    write_files(source / "a", PAIR | {"classes.txt": "background\ncat\ndog"})
    shorter = {"images/b.jpg": 255 - IMAGE, "masks/b.png": MASK % 2}
    write_files(source / "b", shorter | {"classes.txt": "background\ncat"})
    assert "--classes the file that describes all" in prepare(status=2)
    actual = prepare("--classes", source / "a/classes.txt")
    assert (actual.labels["a/images/a.jpg"] == MASK).all()
    assert (actual.labels["b/images/b.jpg"] == MASK % 2).all()


@pytest.mark.parametrize("other_list", ["x\nx", "x\ny\nz"])
def test_classes_flag_overrides_a_list_in_the_same_directory(prepare, source, other_list):
    write_files(source, PAIR | {"classes.txt": "background\ncat\ndog", "labels.txt": other_list})
    assert "--classes" in prepare(status=2)
    actual = prepare("--classes", source / "classes.txt")
    assert actual.classes == ["background", "cat", "dog"]
    assert (actual.labels["images/a.jpg"] == MASK).all()


def test_masks_flag_selects_one_of_two_nested_mask_directories(prepare, source):
    masks = {"masks_v1/train/a.png": SWAPPED_MASK, "masks_v2/train/a.png": MASK}
    write_files(source, masks | {"images/train/a.jpg": IMAGE})
    assert "--masks" in prepare(status=2)
    actual = prepare("--masks", source / "masks_v2")
    assert actual.splits == {"train": ["images/train/a.jpg"]}
    assert (actual.labels["images/train/a.jpg"] == MASK).all()


def test_masks_flag_selects_one_of_two_coco_files(prepare, source):
    cat = create_coco({"size": [48, 64], "counts": [48, 48, 62 * 48]}, name="cat")
    write_files(source, create_coco() | {"cat.json": cat["coco.json"]})
    assert "--masks" in prepare(status=2)
    actual = prepare("--masks", source / "cat.json")
    assert actual.classes == ["background", "cat"]
    assert (actual.labels["a.jpg"] == (np.arange(64) == 1)).all()
