"""Every annotation is read as its author meant it, or else reported."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests.datasets.builders import write_pair
from tests.datasets.layouts import IMAGE, MASK, PAIR, create_coco, create_labelme, write_files
from tests.support import create_random_image

LEFT_HALF = np.indices((48, 64))[1] < 32
YOLO_ROW = "0 0 0 .5 0 .5 1 0 1"
FLAT_POLYGON = [0, 0, 32, 0, 32, 48, 0, 48]


def write_images(source, *names):
    write_files(source, {name: create_random_image(seed) for seed, name in enumerate(names)})


def test_coco_reports_unused_shapes_and_images(prepare, source):
    contents = create_coco(FLAT_POLYGON, [[1, 1, 2, 2]], [FLAT_POLYGON])
    contents["coco.json"]["annotations"][2]["image_id"] = 77
    write_files(source, contents | {"b.jpg": IMAGE})
    actual = prepare()
    assert (actual.labels["a.jpg"] == LEFT_HALF).all()
    for expected in ("(1): image_id 77", "by image (1): a.jpg", "left out (1): b.jpg"):
        assert expected in actual.out


@pytest.mark.parametrize("reference", ["val/a.jpg", "a.jpg"])
def test_missing_image_is_not_taken_from_another_split(prepare, source, reference):
    content = create_coco(file_name=reference)["coco.json"]
    content["images"].append({"id": 2, "file_name": "b.jpg"})
    write_images(source, "train/a.jpg", "val/b.jpg")
    write_files(source, {"val.json": content})
    actual = prepare()
    assert actual.splits == {"val": ["val/b.jpg"]} and f"missing (1): {reference}" in actual.out


def test_coco_image_with_two_ids_is_rejected(prepare, source):
    contents = create_coco()
    contents["coco.json"]["images"].append({"id": 8, "file_name": "a.jpg"})
    write_files(source, contents)
    assert "ids 1 and 8 both name a.jpg" in prepare(status=2)


@pytest.mark.parametrize("shape_count", [2, 300])
def test_covered_shapes_are_counted(prepare, source, shape_count):
    cover = {"label": "wall", "shape_type": "rectangle", "points": [[0, 0], [31, 47]]}
    write_files(source, create_labelme(*[{}] * shape_count, cover))
    actual = prepare()
    assert (actual.labels["a.jpg"] == 2 * LEFT_HALF).all()
    assert f"by image ({shape_count}): a.jpg" in actual.out


def test_second_format_is_an_error_only_if_it_labels_other_images(prepare, source):
    write_files(source, create_labelme() | {"b.jpg": 255 - IMAGE, "b_mask.png": MASK})
    assert "labelme.json: LabelMe JSON labels images" in prepare(status=2)
    write_files(source, {"a_mask.png": MASK})
    assert "not read (1): labelme.json" in prepare().out


def test_unreadable_annotations_are_named_with_an_export(prepare, source):
    write_files(source, {"a.jpg": IMAGE, "a.xml": "<annotation/>", "a.geojson": "{}"})
    message = prepare(status=2)
    assert "a.xml. Export polygons or masks as 'CVAT" in message and "a.geojson. Raster" in message


def test_one_cause_is_printed_once(prepare, source):
    for index in range(60):
        write_files(
            source, {f"images/{index}.png": IMAGE, f"masks/{index}.png": MASK[: index % 9 + 9]}
        )
    message = prepare(status=2)
    assert message.count("the mask's size") == 1 and "59 more with this cause" in message


@pytest.mark.parametrize("line", ["{}", "{}.jpg", "./images/{0}.jpg masks/{0}.png"])
def test_split_lists_are_obeyed(prepare, source, line):
    for seed, name in enumerate(["a", "b.1", "c", "d"]):
        write_pair(source, name, seed)
    lists = {"train": ["a", "c", "gone"], "valid": ["b.1", "c"]}
    write_files(source, {f"splits/{s}.txt": "\n".join(map(line.format, lists[s])) for s in lists})
    actual = prepare()
    assert actual.splits == {"train": ["images/a.jpg"], "val": ["images/b.1.jpg", "images/c.jpg"]}
    assert "In no list, left out (1): images/d.jpg" in actual.out and "gone" in actual.out


def test_yolo_yaml_as_source_with_lists_and_background(cli, prepare, source, tmp_path):
    write_images(source, "images/é a.jpg", "images/b.jpg", "images/c.jpg", "previews/d.jpg")
    yaml = "train: one.txt\nval: [two.txt]\nnames: [on]"
    lists = {"one.txt": "images/é a.jpg\nimages/b.jpg", "two.txt": "/old/images/c.jpg"}
    labels = {"labels/%C3%A9%20a.txt": YOLO_ROW, "labels/c.txt": YOLO_ROW}
    write_files(source, lists | labels | {"data.yaml": yaml})
    actual = prepare()
    assert actual.splits == {"train": ["images/b.jpg", "images/é a.jpg"], "val": ["images/c.jpg"]}
    assert (actual.labels["images/é a.jpg"] == LEFT_HALF).all()
    assert not actual.labels["images/b.jpg"].any()
    write_files(tmp_path, {"configs/set.yaml": f"path: ../source\n{yaml}"})
    output = cli("prepare", tmp_path / "configs/set.yaml", "--out", tmp_path / "other").out
    assert "2 train, 1 val" in output
    write_files(source, {"labels/b_typo.txt": YOLO_ROW})
    actual = prepare()
    assert "images/b.jpg" not in actual.labels and "(1): labels/b_typo.txt" in actual.out


@pytest.mark.parametrize("keypoints", [".4 .4 .6 .5 0 0", ".4 .4 2 .6 .5 1"])
def test_pose_labels_are_rejected_without_a_yaml_file(prepare, source, keypoints):
    write_files(source, {"a.jpg": IMAGE, "a.txt": f"0 .5 .5 .4 .4 {keypoints}\n" * 8})
    assert "a.txt: has pose labels" in prepare(status=2)


def test_copies_are_reported_between_every_pair_of_splits(prepare, source):
    for seed, split in enumerate(["train", "val", "test"]):
        write_pair(source, f"x_jpg.rf.{seed}", seed, split)
    output = prepare().out
    for pair in ("train and val", "train and test", "val and test"):
        assert f"{pair}, inflating scores (1): x_jpg" in output


def test_binary_masks_of_1_and_of_255_are_one_class(prepare, source):
    write_images(source, "images/a.png", "images/b.png")
    write_files(source, {"masks/a.png": np.uint8(LEFT_HALF), "masks/b.png": ~LEFT_HALF})
    actual = prepare()
    assert actual.classes == ["background", "foreground"]
    assert (actual.labels["images/a.png"] == LEFT_HALF).all()
    assert (actual.labels["images/b.png"] == ~LEFT_HALF).all()
    assert (prepare("--ignore", 255).labels["images/b.png"] == 255 * ~LEFT_HALF).all()


@pytest.mark.parametrize("has_blob", [False, True])
@pytest.mark.parametrize("line_width", [2, 5])
@pytest.mark.parametrize("method", ["BILINEAR", "LANCZOS"])
def test_resized_lines_keep_their_area(prepare, source, method, line_width, has_blob):
    canvas = Image.new("L", (256, 192))
    ImageDraw.Draw(canvas).line([5, 9, 250, 60, 20, 120, 240, 180], 255, line_width)
    ImageDraw.Draw(canvas).rectangle([0, 160, 24, 184], 255 * has_blob)
    mask = np.asarray(canvas.resize((64, 48), Image.Resampling[method]))
    write_files(source, PAIR | {"masks/a.png": mask})
    labels = prepare().labels["images/a.jpg"]
    assert labels.sum() == pytest.approx(np.count_nonzero(canvas) / 16, rel=0.2)
    assert mask[labels == 1].min() > mask[labels == 0].max()


@pytest.mark.parametrize("pixel_count", [3, 30])
def test_only_a_few_pixels_of_an_unlisted_color_are_ignored(prepare, source, pixel_count):
    labels = MASK.repeat(12, 0).repeat(12, 1) % 2
    mask = np.uint8([[0, 0, 0], [200, 0, 0]])[labels]
    mask[7, :pixel_count], labels[7, :pixel_count] = (0, 0, 250), 255
    contents = {"images/a.png": labels, "masks/a.png": mask, "classes.txt": "a 0 0 0\nb 200 0 0"}
    write_files(source, contents)
    if pixel_count == 3:
        actual = prepare()
        assert (actual.labels["images/a.png"] == labels).all() and "3 pixels" in actual.out
    else:
        assert "#0000fa is not in" in prepare(status=2)
