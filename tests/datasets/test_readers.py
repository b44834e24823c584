import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from scipy.io import savemat

from deeplab.datasets.readers.geometry import decode_counts
from deeplab.images import encode_png
from tests.support import create_block_mask, create_random_image, save_image

BOX = np.pad(np.ones((16, 32), np.uint8), ((8, 24), (16, 16)))
CORNERS = [16, 8, 48, 8, 48, 24, 16, 24]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{s}/{n}.jpg", "masks/{s}/{n}.png"),
        ("{s}/Images/{n}.JPG", "{s}/Annotations/{n}.PNG"),
        ("{s}/{n}.png", "{s}_labels/{n}_L.png"),
        ("{s}/{n}.png", "{s}annot/{n}.png"),
        ("{s}/{n}.jpg", "{s}/{n}.png"),
        ("{s}/{n}.jpg", "{s}/{n}_mask.png"),
        ("{s}/{n}_image.png", "{s}/{n}_annotation.png"),
        ("img_dir/{s}/image_{n}.png", "ann_dir/{s}/mask_{n}.png"),
        ("images/{s}/caf\u00e9 {n}.png", "labels/{s}/cafe\u0301 {n}.png"),
    ],
)
def test_directory_layouts(prepare, source, image, mask):
    names = {}
    for seed, (split, n) in enumerate([("training", 1), ("training", 2), ("val", 1)]):
        split = "train" if "annot" in mask and split == "training" else split
        names[seed] = image.format(s=split, n=n)
        directory = save_image(source / names[seed], create_random_image(seed)).parent
        save_image(source / mask.format(s=split, n=n), create_block_mask(seed, 3))
        (directory / ".DS_Store").write_bytes(b"\0")
        (directory / "._1.jpg").write_bytes(b"\0")
    actual = prepare()
    assert actual.splits == {"train": [names[0], names[1]], "val": [names[2]]}
    assert all(
        (actual.labels[name] == create_block_mask(seed, 3)).all() for seed, name in names.items()
    )


def test_masks_flag_and_unpaired_files(prepare, source):
    for n in range(3):
        save_image(source / f"{n}.png", create_random_image(n))
        save_image(source.parent / f"drawn/{n + 1}.png", create_block_mask(n, 3))
    assert "--masks" in prepare(status=2)
    actual = prepare("--masks", source.parent / "drawn")
    assert sorted(actual.labels) == ["1.png", "2.png"]
    assert "0.png" in actual.out and "drawn/3.png" in actual.out


def test_voc_val_is_excluded_from_sbd_train(prepare, source):
    for n in range(4):
        save_image(source / f"VOC2012/JPEGImages/2007_{n}.jpg", create_random_image(n))
    for n in (0, 1):
        save_image(source / f"VOC2012/SegmentationClass/2007_{n}.png", BOX * 15)
    (source / "sbd/cls").mkdir(parents=True)
    for n in (1, 2, 3):
        savemat(source / f"sbd/cls/2007_{n}.mat", {"GTcls": {"Segmentation": BOX * 7}})
    (source / "sbd/train.txt").write_text("2007_1\n2007_2")
    (source / "sbd/val.txt").write_text("2007_3")
    (lists := source / "VOC2012/ImageSets/Segmentation").mkdir(parents=True)
    (lists / "train.txt").write_text("2007_0\n")
    (lists / "val.txt").write_bytes(b"\xef\xbb\xbf2007_1\r\n\r\n")
    actual = prepare()
    assert {split: [name[-5] for name in names] for split, names in actual.splits.items()} == {
        "train": ["0", "2", "3"],
        "val": ["1"],
    }
    assert [actual.classes[actual.labels[name].max()] for name in sorted(actual.labels)] == [
        *("person", "person", "car", "car")
    ]


def test_cityscapes(prepare, source):
    save_image(source / "leftImg8bit/val/ulm/ulm_0_leftImg8bit.png", create_random_image(0))
    save_image(
        source / "gtFine/val/ulm/ulm_0_gtFine_labelIds.png",
        np.uint8([4, 7, 26, 33])[create_block_mask(0, 4)],
    )
    (labels,) = prepare().labels.values()
    assert (labels == np.uint8([255, 0, 13, 18])[create_block_mask(0, 4)]).all()


def test_ade20k(prepare, source):
    save_image(source / "images/validation/ADE_val_00000001.jpg", create_random_image(0))
    save_image(source / "annotations/validation/ADE_val_00000001.png", create_block_mask(0, 3) * 75)
    actual = prepare()
    assert len(actual.classes) == 150
    assert (
        next(iter(actual.labels.values())) == np.uint8([255, 74, 149])[create_block_mask(0, 3)]
    ).all()


@pytest.mark.parametrize("kind", ["polygon", "rle", "crowd"])
@pytest.mark.parametrize("id_type", [int, str])
def test_coco(prepare, source, kind, id_type):
    flat = BOX.ravel("F")
    counts = np.diff([0, *np.flatnonzero(np.diff(flat)) + 1, flat.size]).tolist()
    compressed = coco_mask.encode(np.asfortranarray(BOX))["counts"].decode()
    shape = {
        "polygon": [CORNERS],
        "rle": {"size": [48, 64], "counts": compressed},
        "crowd": {"size": [48, 64], "counts": counts},
    }[kind]
    content = {
        "images": [{"id": 5, "file_name": "C:\\old\\a.jpg", "width": 64, "height": 48}],
        "categories": [{"id": id_type(10), "name": "dog"}, {"id": id_type(3), "name": "cat"}],
        "annotations": [{"image_id": 5, "category_id": id_type(10), "segmentation": shape}],
    }
    save_image(source / "val2017/a.jpg", create_random_image(0))
    (source / "instances_val2017.json").write_text(json.dumps(content), "utf-8-sig")
    actual = prepare()
    assert actual.classes == ["background", "cat", "dog"] and actual.splits == {
        "val": ["val2017/a.jpg"]
    }
    assert (actual.labels["val2017/a.jpg"] == BOX * 2).all()


def write_labelme(directory, *shapes):
    save_image(directory / "a.jpg", create_random_image(0))
    rectangles = [{"label": n, "points": p, "shape_type": "rectangle"} for n, p in shapes]
    (directory / "a.json").write_text(json.dumps({"shapes": rectangles, "imagePath": "stale.jpg"}))


def test_labelme(prepare, source):
    dog, point = ("dog", [[47, 23], [16, 8]]), [[0, 0], [0, 0]]
    write_labelme(source, dog, ("cat", point), ("Cat ", point), ("__ignore__", point))
    actual, expected = prepare(), BOX * 2
    expected[0, 0] = 255
    assert actual.classes == ["background", "cat", "dog"]
    assert (actual.labels["a.jpg"] == expected).all()


def test_yolo(prepare, source):
    save_image(source / "valid/images/a.jpg", create_random_image(0))
    (source / "valid/labels").mkdir()
    (source / "data.yaml").write_text("path: stale\nnames: {0: cat, 1: dog}")
    label = source / "valid/labels/a.txt"
    label.write_text("1 0.5 0.5 0.1 0.1")
    assert "a.txt: line 1" in prepare(status=2)
    label.write_text("1 " + " ".join(map(str, np.divide(CORNERS, [64, 48] * 4))) + "\r\n\r\n")
    actual = prepare()
    assert actual.classes == ["background", "cat", "dog"]
    assert (actual.labels["valid/images/a.jpg"] == BOX * 2).all()


@pytest.mark.parametrize(
    "features",
    [
        {
            "image/encoded": encode_png(create_random_image(0)),
            "image/segmentation/class/encoded": encode_png(BOX),
        },
        {"image/encoded": encode_png(create_random_image(0)), "label/encoded": encode_png(BOX)},
        {
            "image_raw": create_random_image(0).tobytes(),
            "annotation_raw": BOX.tobytes(),
            "height": 48,
            "width": 64,
        },
    ],
)
def test_records_written_by_tensorflow(prepare, source, features):
    from deeplab.tf_compat import tf

    example, path = tf.train.Example(), source / "validation.tfrecords"
    for key, value in features.items():
        feature = example.features.feature[key]
        (feature.int64_list if isinstance(value, int) else feature.bytes_list).value.append(value)
    with tf.io.TFRecordWriter(str(path)) as writer:
        writer.write(example.SerializeToString())
    data = path.read_bytes()
    path.write_bytes(data[:-9])
    assert "validation.tfrecords: the record at byte 0 is corrupt" in prepare(status=2)
    path.write_bytes(data)
    actual = prepare()
    (name,) = actual.splits["val"]
    assert (actual.labels[name] == BOX).all() and (
        actual.images[name] == create_random_image(0)
    ).all()


def test_masks_flag_selects_one_of_two_mask_directories(prepare, source):
    save_image(source / "images/21_training.png", create_random_image(0))
    save_image(source / "1st_manual/21_manual1.png", BOX)
    save_image(source / "mask/21_training_mask.png", 1 - BOX)
    assert "--masks" in prepare(status=2)
    (labels,) = prepare("--masks", source / "1st_manual").labels.values()
    assert (labels == BOX).all()


@pytest.mark.parametrize("density", [0, 0.0001, 0.5, 1])
def test_decode_counts_inverts_pycocotools(density):
    mask = np.uint8(np.random.default_rng(0).random((300, 400)) < density)
    counts = decode_counts(coco_mask.encode(np.asfortranarray(mask))["counts"].decode())
    assert np.array_equal(np.repeat(np.arange(len(counts)) % 2, counts), mask.ravel("F"))


def test_coco_matches_normalized_names_and_mixed_id_types(prepare, source):
    content = {
        "images": [{"id": "5", "file_name": "a.jpg"}],
        "categories": [{"id": 1, "name": "caf\u00e9"}, {"id": 2, "name": " cafe\u0301 "}],
        "annotations": [{"image_id": 5, "category_id": "2", "segmentation": [CORNERS]}],
    }
    save_image(source / "a.jpg", create_random_image(0))
    (source / "coco.json").write_text(json.dumps(content))
    actual = prepare()
    assert actual.classes == ["background", "caf\u00e9"]
    assert (actual.labels["a.jpg"] == BOX).all()


@pytest.mark.parametrize(
    "links",
    [
        {"x": "x"},
        {"x.json": "y.json", "y.json": "x.json"},
        {"images/x": ".."},
        {"images/x": "../.."},
        {"images/x": "../masks", "masks/x": "../images"},
    ],
)
def test_symlink_loops_are_skipped(prepare, source, links):
    for directory in (source, source.parent / "sibling"):
        save_image(directory / "images/a.jpg", create_random_image(0))
        save_image(directory / "masks/a.png", BOX)
    for link, target in links.items():
        (source / link).symlink_to(target)
    actual = prepare()
    assert [*actual.labels] == ["images/a.jpg"] and (actual.labels["images/a.jpg"] == BOX).all()


def test_masks_flag_accepts_a_symlink_inside_the_source(prepare, source):
    save_image(source / "a.png", create_random_image(0))
    save_image(source.parent / "elsewhere/a.png", BOX)
    (source / "drawn").symlink_to(source.parent / "elsewhere")
    actual = prepare("--masks", source / "drawn")
    assert [*actual.labels] == ["a.png"] and (actual.labels["a.png"] == BOX).all()
