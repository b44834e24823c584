"""The exports of CVAT, Label Studio, Supervisely, nnU-Net, LabelMe, MATLAB and Cityscapes."""

import base64
import io
import zlib

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from tests.datasets.layouts import (
    IMAGE,
    LAYOUTS,
    MASK,
    create_cvat,
    create_label_studio,
    create_supervisely,
    encode_brush,
    write_files,
)

ROWS, COLUMNS = np.mgrid[:48, :64] + 0.5


def get_only_labels(result):
    (labels,) = result.labels.values()
    return labels


def test_cvat_draws_by_z_order_and_reports_boxes(prepare, source):
    shapes = (
        '<mask label="cat" z_order="2" rle="0, 2, 3, 1" left="20" top="10" width="3" height="2"/>'
        '<polygon label="dog" z_order="-1" points="16,8;70,8;70,24;16,24"/>'
        '<box label="cat" xtl="0" ytl="0" xbr="9" ybr="9"/>'
    )
    write_files(source, create_cvat(shapes))
    actual, expected = prepare(), np.zeros((48, 64))
    expected[8:24, 16:] = 1
    expected[[10, 10, 11], [20, 21, 22]] = 2
    assert actual.classes == ["background", "dog", "cat"]
    assert (get_only_labels(actual) == expected).all() and "(1): box in a.jpg" in actual.out


def test_cvat_ellipse_rotates_clockwise(prepare, source):
    ellipse = '<ellipse label="dog" cx="30" cy="24" rx="20" ry="6" rotation="45"/>'
    write_files(source, create_cvat(ellipse))
    x, y = COLUMNS - 30, ROWS - 24
    distance = ((x + y) / 20) ** 2 / 2 + ((y - x) / 6) ** 2 / 2
    labels = get_only_labels(prepare())
    assert labels[distance < 0.9].all() and not labels[distance > 1.1].any()


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ('<polygon label="dog"/>', "'points' is missing"),
        ('<mask label="dog" rle="9" left="0" top="0" width="2" height="2"/>', "sum to 4 pixels"),
        ('<mask label="dog" rle="9" left="0" top="0" width="99999" height="9"/>', "exceeds"),
        ('<box label="dog"/>', "box in a.jpg"),
        ("<polygon", "not valid XML"),
    ],
)
def test_invalid_cvat_file_is_rejected(prepare, source, shapes, cause):
    write_files(source, create_cvat(shapes))
    assert cause in prepare(status=2)


def test_xml_entities_are_rejected(prepare, source):
    write_files(source, {"a.xml": '<!DOCTYPE a [<!ENTITY x "y">]><annotations>&x;</annotations>'})
    assert "a.xml: is not valid XML: a DOCTYPE" in prepare(status=2)


def test_label_studio(prepare, source):
    contents = create_label_studio(
        ("a", "polygon", {"points": [[0, 0], [50, 0], [50, 25], [0, 25]]}),
        ("a", "labels", {"labels": ["cat"]}),
        ("b", "brushlabels", {"rle": encode_brush(np.uint8(MASK == 1)), "brushlabels": ["dog"]}),
        ("c", "rectanglelabels", {"x": 0, "y": 0, "rectanglelabels": ["bird"]}),
    )
    write_files(source, contents)
    actual, expected = prepare(), np.where(MASK == 1, 2, (ROWS < 12) & (COLUMNS < 32))
    assert actual.classes == ["background", "cat", "dog"]
    assert (get_only_labels(actual) == expected).all()
    assert "(1): task 2" in actual.out and "(1): rectanglelabels" in actual.out


def test_supervisely(prepare, source):
    patch = Image.fromarray(np.uint8([[1, 0, 0], [1, 1, 0]]))
    patch.putpalette([0, 0, 0, 255, 255, 255])
    patch.save(buffer := io.BytesIO(), "PNG", transparency=0)
    data = base64.b64encode(zlib.compress(buffer.getvalue())).decode()
    points = {
        "exterior": [[10, 5], [40, 5], [40, 30], [10, 30]],
        "interior": [[[20, 10], [25, 10], [25, 15], [20, 15]]],
    }
    bitmap = {"data": data, "origin": [50, 2]}
    polygon = {"classTitle": "dog", "geometryType": "polygon", "points": points}
    cat = {"classTitle": "cat", "geometryType": "bitmap", "bitmap": bitmap}
    write_files(source, create_supervisely(polygon, cat))
    expected = np.zeros((48, 64))
    expected[5:31, 10:41], expected[10:16, 20:26], expected[[2, 3, 3], [50, 50, 51]] = 1, 0, 2
    assert (get_only_labels(prepare()) == expected).all()


def test_nnunet_stacks_channel_files_and_ignores_its_ignore_label(prepare, source):
    channels = {f"imagesTr/a_000{index}.png": IMAGE[..., index] for index in range(2)}
    write_files(source, LAYOUTS["nnunet"] | channels)
    actual = prepare()
    assert actual.classes == ["background", "dog"]
    assert (actual.images["imagesTr/a_0000.png"] == IMAGE[..., :2]).all()
    assert (get_only_labels(actual) == np.uint8([0, 1, 255])[MASK]).all()


def test_labelme_export_directories_match_classes_by_name(prepare, source):
    for name, labels, image in (("a", "cat\ndog", IMAGE), ("b", "dog\ncat", 255 - IMAGE)):
        files = {"img.png": image, "label.png": MASK, "label_viz.png": IMAGE}
        write_files(source / name, files | {"label_names.txt": f"_background_\n{labels}\n"})
    actual = prepare()
    assert actual.classes == ["background", "cat", "dog"]
    assert (actual.labels["a/img.png"] == MASK).all()
    assert (actual.labels["b/img.png"] == np.uint8([0, 2, 1])[MASK]).all()


def test_mask_directory_for_each_class(prepare, source):
    disc, cup = ROWS < 30, (ROWS < 10) & (COLUMNS < 20)
    masks = {"disc/a.png": disc, "cup/a_mask.png": np.uint8(cup), "cup/b.png": disc}
    write_files(source / "masks", masks)
    write_files(source / "images", {"a.png": IMAGE, "b.png": 255 - IMAGE})
    actual = prepare()
    assert actual.classes == ["background", "cup", "disc"] and "overlap" in actual.out
    assert (actual.labels["images/a.png"] == np.where(cup, 1, 2 * disc)).all()
    assert (actual.labels["images/b.png"] == disc).all()


@pytest.mark.parametrize(
    ("image", "mask"), [("{n}/{n}.png", "{n}/{n}.png"), ("{n}.png", "batch{i}/{n}.png")]
)
def test_scene_and_batch_directories_are_not_classes(prepare, source, image, mask):
    for i, n in enumerate(["ulm", "bonn"]):
        write_files(source / "images", {image.format(n=n): IMAGE + i})
        write_files(source / "masks", {mask.format(n=n, i=i): MASK == 1})
    assert prepare().classes == ["background", "foreground"]


def test_mat_mask_is_the_only_matrix_or_the_one_named_as_a_mask(prepare, source):
    write_files(source, {"a.jpg": IMAGE})
    savemat(source / "a.mat", {"x": MASK, "y": MASK})
    assert "a.mat: has 2 matrices (x, y)" in prepare(status=2)
    for variables in ({"x": MASK * 1.0, "n": 3}, {"s": {"Boundaries": MASK > 0, "mask": MASK}}):
        savemat(source / "a.mat", variables)
        assert (get_only_labels(prepare()) == MASK).all()


def test_cityscapes_with_train_ids_or_listed_classes(prepare, source):
    write_files(source, {"u_leftImg8bit.png": IMAGE, "u_gtFine_labelIds.png": MASK})
    assert "--classes FILE" in prepare(status=2)
    (source / "u_gtFine_labelIds.png").unlink()
    train_ids = np.uint8([255, 0, 13])[MASK]
    write_files(source, {"u_leftImg8bit.png": IMAGE, "u_gtFine_labelTrainIds.png": train_ids})
    actual = prepare()
    assert actual.classes[13] == "car" and (get_only_labels(actual) == train_ids).all()
    write_files(source, {"u_gtFine_labelIds.png": MASK})
    write_files(source, {"label_colors.txt": "0 0 0 background\n9 9 9 dog\n200 0 0 cat"})
    actual = prepare()
    assert actual.classes[1] == "dog" and (get_only_labels(actual) == MASK).all()


@pytest.mark.parametrize("suffix", ["RGB", "RGBIR", "IRRG", "4band"])
def test_band_suffix_is_not_part_of_the_stem(prepare, source, suffix):
    write_files(source, {f"top_2_{suffix}.tif": IMAGE, "top_2_label.tif": MASK})
    assert (get_only_labels(prepare()) == MASK).all()
