"""Labels that are written in each mask encoding must be decoded unchanged."""

import re
import shlex

import numpy as np
import pytest
from PIL import Image, ImageFilter

from deeplab.datasets.class_table import ClassInfo, ClassTable
from deeplab.datasets.encoding_rules import MASK_MODE_RULES, MaskEvidence, detect_mask_mode
from deeplab.datasets.masks import MaskValue
from tests.support import create_block_mask, create_random_image, save_image

COLORS = np.array([(0, 0, 0), (0, 200, 30), (120, 10, 250), (250, 250, 0)], np.uint8)
TABLE = "name,r,g,b\n" + "".join(f"c{n},{r},{g},{b}\n" for n, (r, g, b) in enumerate(COLORS))


def write_shuffled_palette(path, labels, seed):
    order = np.random.default_rng(seed).permutation(4)
    save_image(path, np.argsort(order).astype(np.uint8)[labels], COLORS[order])


WRITERS = {
    "index": lambda path, labels, _: save_image(path, labels),
    "palette": lambda path, labels, _: save_image(path, labels, COLORS[::-1]),
    "a palette for each file": write_shuffled_palette,
    "rgb": lambda path, labels, _: save_image(path, COLORS[labels]),
    "rgba": lambda path, labels, _: save_image(
        path, np.insert(COLORS, 3, [0, 255, 255, 255], 1)[labels]
    ),
    "indices in rgb": lambda path, labels, _: save_image(path, np.dstack([labels] * 3)),
    "16-bit": lambda path, labels, _: save_image(path, labels.astype(np.uint16) * 1000),
    "gray levels": lambda path, labels, _: save_image(path, labels * 85),
}


def write_dataset(source, write, num_classes=4, count=4, suffix="png", seed=0):
    expected = {}
    for n in range(count):
        save_image(source / f"images/{n}.png", create_random_image(n))
        # The first mask lacks a class, which per-file detection would misread.
        expected[f"images/{n}.png"] = create_block_mask(
            seed + n, num_classes if n else num_classes - 1
        )
        write(source / f"masks/{n}.{suffix}", expected[f"images/{n}.png"], seed + n)
    return expected


def compute_accuracy(actual, expected):
    return np.mean([actual.labels[name] == labels for name, labels in expected.items()])


@pytest.mark.parametrize("seed", [0, 10, 20])
@pytest.mark.parametrize("mask_format", WRITERS)
def test_encodings_round_trip(prepare, source, mask_format, seed):
    expected = write_dataset(source, WRITERS[mask_format], seed=seed)
    actual = prepare()
    assert compute_accuracy(actual, expected) == 1 and len(actual.classes) == 4


@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_binary_masks_have_two_classes_and_no_ignored_pixels(prepare, source, dtype):
    expected = write_dataset(
        source, lambda path, labels, _: save_image(path, (labels * 255).astype(dtype)), 2
    )
    assert compute_accuracy(prepare(), expected) == 1


def test_255_among_indices_is_ignored(prepare, source):
    expected = write_dataset(
        source, lambda p, labels, _: save_image(p, np.uint8([0, 1, 255])[labels]), 3
    )
    actual = prepare()
    assert actual.classes == ["0", "1"]
    assert (actual.labels["images/1.png"] == 255).sum() == (expected["images/1.png"] == 2).sum()


def test_class_table_colors_override_palette_order(prepare, source):
    expected = write_dataset(
        source, lambda path, labels, _: save_image(path, 3 - labels, COLORS[::-1])
    )
    (source / "class_dict.csv").write_text(TABLE)
    assert compute_accuracy(prepare(), expected) == 1


def test_inexact_colors_are_snapped_and_reported(prepare, source):
    expected = write_dataset(
        source, lambda path, labels, n: save_image(path, COLORS[labels] + np.uint8(n))
    )
    (source / "class_dict.csv").write_text(TABLE)
    actual = prepare()
    assert compute_accuracy(actual, expected) == 1 and "snapped" in actual.out


@pytest.mark.parametrize("has_table", [False, True])
@pytest.mark.parametrize("degradation", ["jpeg", "blur"])
def test_soft_edges_are_snapped(prepare, source, degradation, has_table):
    def write(path, labels, _):
        image = Image.fromarray(np.roll(COLORS[labels], 3, (0, 1)))
        save_image(
            path, np.asarray(image.filter(ImageFilter.BoxBlur(degradation == "blur"))), quality=90
        )

    expected = write_dataset(source, write, suffix="jpg" if degradation == "jpeg" else "png")
    if has_table:
        (source / "class_dict.csv").write_text(TABLE)
    actual = prepare()
    assert len(actual.classes) == 4 and "snapped" in actual.out
    assert compute_accuracy(actual, {k: np.roll(v, 3, (0, 1)) for k, v in expected.items()}) > 0.985


def test_blend_of_two_levels_is_not_assigned_to_intermediate_level(prepare, source):
    labels = np.uint8([0, 2, 1]).repeat(24)[None].repeat(48, 0)
    blurred = Image.fromarray(np.uint8([0, 128, 255])[labels]).filter(ImageFilter.BoxBlur(2))
    save_image(source / "images/a.png", create_random_image(0, 48, 72))
    save_image(source / "masks/a.png", np.asarray(blurred))
    assert (prepare().labels["images/a.png"] == labels).all()


def test_jpeg_index_masks_are_rejected(prepare, source):
    write_dataset(source, lambda path, labels, _: save_image(path, labels), suffix="jpg")
    assert "as PNG" in prepare(status=2)


def test_unknown_mask_value_error_suggests_ignore_and_map_flags(prepare, source):
    expected = write_dataset(source, WRITERS["index"])
    (source / "classes.txt").write_text("a\nb\nc\n")
    message = prepare(status=2)
    assert "masks/1.png" in message and "masks/0.png" not in message and "--ignore 3" in message
    assert (
        compute_accuracy(
            prepare("--ignore", 3), {k: np.where(v == 3, 255, v) for k, v in expected.items()}
        )
        == 1
    )


@pytest.mark.parametrize(("count", "ending"), [(9, "4 more: "), (60, "45 more at least: ")])
def test_unknown_value_error_marks_truncated_file_count(prepare, source, count, ending):
    for n in range(count):
        save_image(source / f"images/{n}.png", create_random_image(n))
        save_image(source / f"masks/{n}.png", create_block_mask(n, 4))
    (source / "classes.txt").write_text("a\nb\nc\n")
    assert ending in prepare(status=2)


def test_unknown_color_is_not_snapped(prepare, source):
    write_dataset(source, WRITERS["rgb"])
    (source / "class_dict.csv").write_text(TABLE.rsplit("c3", 1)[0])
    assert "#fafa00" in prepare(status=2)
    assert prepare("--ignore", "#fafa00").classes == ["c0", "c1", "c2"]


def test_classes_are_ignored_and_merged_by_name(prepare, source):
    expected = write_dataset(source, WRITERS["rgb"])
    (source / "class_dict.csv").write_text(TABLE)
    actual = prepare("--ignore", "c0", "--map", "c3=c1")
    assert actual.classes == ["c1", "c2"]
    assert (
        compute_accuracy(actual, {k: np.uint8([255, 0, 1, 0])[v] for k, v in expected.items()}) == 1
    )


def test_instance_ids_are_rejected_unless_mapped_or_listed(prepare, source):
    for n in range(4):
        save_image(source / f"images/{n}.png", create_random_image(n))
        ids = np.uint8(np.arange(12) * (np.arange(12) < n + 3)).reshape(3, 4)
        save_image(source / f"masks/{n}.png", ids.repeat(16, 0).repeat(16, 1))
    message = prepare(status=2)
    assert "--map 1-255=1" in message and "--classes" in message
    assert prepare("--map", "1-255=1").classes == ["0", "1"]
    (source / "names").write_text("a\nb\nc\nd\ne\nf")
    assert len(prepare("--classes", source / "names").classes) == 6


def test_thin_lines_in_jpeg_mask_are_preserved(prepare, source):
    labels = np.uint8(np.indices((48, 64)).sum(0) % 23 < 2)
    save_image(source / "images/a.png", create_random_image(0))
    save_image(source / "masks/a.jpg", labels * 255, quality=75)
    assert (prepare().labels["images/a.png"] == labels).all()


@pytest.mark.parametrize(("name", "index"), [("bone", 2), ("Void", 255)])
def test_listed_255_is_a_class_unless_named_void(prepare, source, name, index):
    expected = write_dataset(
        source, lambda p, labels, _: save_image(p, np.uint8([0, 1, 255])[labels]), 3
    )
    (source / "classes.txt").write_text(f"0 air\n1 skin\n255 {name}")
    assert (
        compute_accuracy(prepare(), {k: np.uint8([0, 1, index])[v] for k, v in expected.items()})
        == 1
    )


def test_each_mask_mode_rule_decides_its_own_case():
    red, white = 0xFF0000, 0xFFFFFF
    entries = [ClassInfo(0, "a", (255, 0, 0)), ClassInfo(1, "b", (255, 255, 255))]
    table = ClassTable("classes.csv", entries, False)
    cases = [
        ([(None, red)], None),
        ([(1, red)], table._replace(is_exact=True)),
        ([(255, None)], table),
        ([(1, red)], table),
        ([(0, red)], table),
        ([(0, 0), (1, white)], None),
        ([(0, red), (0, white)], None),
        ([(0, None), (1, None)], None),
    ]
    evidence = [MaskEvidence([MaskValue(*v) for v in values], table) for values, table in cases]
    assert [*map(detect_mask_mode, evidence)] == [*MASK_MODE_RULES]


def write_mapped_dataset(source, mask_values, class_list=None):
    """Write masks in which label i has the value mask_values[i]."""
    if class_list:
        (source / "classes.txt").write_text(class_list)
    lookup = np.uint8(mask_values)
    return write_dataset(source, lambda path, x, _: save_image(path, lookup[x]), len(lookup))


def has_labels(actual, expected, class_indices):
    return (
        compute_accuracy(actual, {k: np.uint8(class_indices)[v] for k, v in expected.items()}) == 1
    )


def test_advice_for_one_based_masks_keeps_class_names_aligned(prepare, source):
    expected = write_mapped_dataset(source, [0, 1, 2, 3], "a\nb\nc")
    message = prepare(status=2)
    assert "value 'a' has. If it is 1, and 0 marks unlabelled pixels, pass --ignore 0." in message
    actual = prepare("--ignore", 0)
    assert actual.classes == ["a", "b", "c"] and has_labels(actual, expected, [255, 0, 1, 2])


def test_advice_for_one_based_masks_with_an_absent_class(prepare, source):
    expected = write_mapped_dataset(source, [0, 1, 3], "a\nb\nc")
    assert "as in '1 a', and pass --ignore 0" in prepare(status=2)
    (source / "classes.txt").write_text("1 a\n2 b\n3 c")
    assert has_labels(prepare("--ignore", 0), expected, [255, 0, 2])


def test_advice_does_not_choose_among_several_unknown_values(prepare, source):
    expected = write_mapped_dataset(source, [0, 100, 200, 230], "a\nb\nc")
    assert "--ignore VALUE" in prepare(status=2)
    assert has_labels(prepare("--ignore", 230), expected, [0, 1, 2, 255])


@pytest.mark.parametrize("flag", [("--map", "9=b"), ("--ignore", 9, "--ignore", "b")])
def test_class_name_in_flag_never_resolves_to_another_class(prepare, source, flag):
    expected = write_mapped_dataset(source, [100, 150, 200, 9], "a\nb\nc")
    if flag[0] == "--ignore":
        assert "'value name'" in prepare(*flag, status=2)
    else:
        prepare(*flag, status=2)
    (source / "classes.txt").write_text("100 a\n150 b\n200 c")
    class_indices = [0, 1, 2, 1] if flag[0] == "--map" else [0, 255, 1, 255]
    assert has_labels(prepare(*flag), expected, class_indices)


def test_map_by_name_is_rejected_for_one_based_masks(prepare, source):
    write_mapped_dataset(source, [0, 1, 2, 3, 7], "a\nb\nc")
    assert "'value name'" in prepare("--ignore", 0, "--map", "7=b", status=2)


def test_advice_for_binary_masks_with_a_longer_class_list(prepare, source):
    expected = write_mapped_dataset(source, [0, 255], "a\nb\nc")
    assert "--map 255=CLASS" in prepare(status=2)
    assert has_labels(prepare("--map", "255=c"), expected, [0, 2])


@pytest.mark.parametrize("has_colors", [False, True])
def test_advice_for_instance_ids_merges_only_the_objects(prepare, source, has_colors):
    ids = np.uint8([0, 255, *range(1, 23)]).reshape(4, 6).repeat(8, 0).repeat(8, 1)
    save_image(source / "images/a.png", create_random_image(0, 32, 48))
    save_image(source / "masks/a.png", np.dstack([ids, ids * 7, ids * 0]) if has_colors else ids)
    flags = shlex.split(re.search(r"--map \S+", prepare(status=2))[0])
    expected = np.where((ids == 255) & (not has_colors), 255, ids > 0)
    assert (prepare(*flags).labels["images/a.png"] == expected).all()


def test_index_encoding_is_rejected_for_rgb_masks(prepare, source):
    expected = write_dataset(source, WRITERS["rgb"])
    assert "--encoding colour" in prepare("--encoding", "index", status=2)
    assert compute_accuracy(prepare("--encoding", "colour"), expected) == 1
