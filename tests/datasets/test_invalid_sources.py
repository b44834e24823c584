import os
import random
import re
from contextlib import suppress
from math import inf, nan

import numpy as np
import pytest

from deeplab.config import DatasetConfig
from deeplab.datasets.prepare import prepare_dataset
from deeplab.datasets.tfrecord import compute_checksum, encode_record
from deeplab.errors import InputError
from tests.datasets.layouts import (
    LAYOUTS,
    PAIR,
    RAW_FEATURES,
    create_coco,
    create_labelme,
    create_yolo,
    encode_base64,
    write_files,
)
from tests.datasets.test_class_table import COLORED, PLAIN
from tests.mutation import mutate_file
from tests.test_parsing import ALIAS_BOMB

SEED_COUNT = int(os.environ.get("MUTATION_SEEDS", 15))
LAYOUT_FILES = [(layout, name) for layout, contents in LAYOUTS.items() for name in contents]


def create_rle(counts, size=(48, 64)):
    return create_coco({"size": size, "counts": counts})


def create_shape(shape_type, *points, **fields):
    return create_labelme({"shape_type": shape_type, "points": points, **fields})


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (create_labelme(imageWidth=100_000), "stated size is 100000x48"),
        (create_labelme(imagePath=5), "imagePath: Input should be a valid string"),
        (create_shape("circle", [0, 0], [1e8, 0]), "shape 1 .* between -640 and 640"),
        (create_shape("polygon", [0, 0], [9, nan], [9, 0]), "shape 1 .* not a number"),
        (create_shape("mask", [0, 0], mask=encode_base64(np.ones((999, 9), bool))), "9x999 mask"),
        (create_labelme({"label": None}), "shapes.0.label: a class name .* not None"),
        (create_labelme({"label": " "}), "a class name"),
        (create_labelme({"label": "\ud83d"}), "a class name"),
        (create_coco(name=None), "categories.0.name: a class name .* not None"),
        (create_coco(name=""), "a class name"),
        (create_coco(name="\ud83d"), "a class name"),
        (create_coco(height=inf), "images.0.height: Input should be a finite number"),
        (create_coco([[0, 0, 9, 9, 0, nan]]), "a.jpg .* not a number"),
        (create_coco([[0, 0, 9, 9, 0, 1e9]]), "between -640 and 640"),
        (create_coco([[0, 0, 9, 9, 0, 9, 5]]), "odd number of coordinates"),
        (create_coco([[-600, 1, 600, 2] * 3000]), "outline is longer"),
        (create_rle([0, 60_000**2], [60_000, 60_000]), r"RLE size is \[60000, 60000\]"),
        (create_rle([5, 100]), "sum to 3072 pixels"),
        (create_rle([-1, 3073]), "sum to 3072 pixels"),
        (create_rle("5T3"), "sum to 3072 pixels"),
        (create_rle("5T"), "not a compressed RLE string"),
        (create_yolo("names: [null]"), "a class name .* not None"),
        (create_yolo("names: ['']"), "a class name"),
        (create_yolo(ALIAS_BOMB + "names: *a40"), "over 100,000 values"),
        (PAIR | {"classes.yaml": ALIAS_BOMB}, "over 100,000 values"),
        ({"a.json": '{"shapes":' + "[" * 200_000}, "nested too deeply"),
        ({"a.tfrecord": encode_record(RAW_FEATURES | {"height": 48, "width": 8})}, "not 8x48"),
    ],
)
def test_error_names_the_file_and_the_cause(prepare, source, contents, cause):
    write_files(source, contents)
    assert re.search(f"{[*contents][-1]}: .*{cause}", prepare(status=2))


def test_coco_duplicate_id_is_rejected(prepare, source):
    contents = create_coco()
    contents["coco.json"]["categories"].append({"id": 1, "name": "cat"})
    write_files(source, contents)
    assert "coco.json: the id 1 is duplicated in 'categories'" in prepare(status=2)


def test_missing_shards_are_listed_without_enumerating_all(prepare, source):
    write_files(source, {"a-00000-of-99999999999.tfrecord": b""})
    assert "a-00001-of-99999999999.tfrecord: this shard is missing" in prepare(status=2)


@pytest.mark.parametrize(("layout", "name"), LAYOUT_FILES)
def test_fifo_is_rejected(prepare, source, layout, name):
    write_files(source, LAYOUTS[layout])
    (source / name).unlink()
    os.mkfifo(source / name)
    assert re.search(f"{name}: .*not a regular file", prepare(status=2))


def check_mutations(path, read):
    read()
    original = path.read_bytes()
    for seed in range(SEED_COUNT * (3 if path.suffix == ".json" else 1)):
        path.write_bytes(original)
        mutate_file(path, random.Random(f"{path.name} {seed}"))
        with suppress(InputError):
            read()


@pytest.mark.parametrize(("layout", "name"), LAYOUT_FILES)
def test_mutated_source_file_succeeds_or_raises_input_error(source, tmp_path, layout, name):
    write_files(source, LAYOUTS[layout])
    check_mutations(
        source / name, lambda: prepare_dataset(source, tmp_path / "out", DatasetConfig())
    )


@pytest.mark.parametrize("name", PLAIN | COLORED)
def test_mutated_class_list_succeeds_or_raises_input_error(source, tmp_path, name):
    write_files(source, PAIR | {name: (PLAIN | COLORED)[name]})
    config = DatasetConfig(classes=source / name)
    check_mutations(source / name, lambda: prepare_dataset(source, tmp_path / "out", config))


@pytest.mark.parametrize("name", LAYOUTS["tfrecords"])
def test_mutated_record_with_valid_checksums_succeeds_or_raises_input_error(source, tmp_path, name):
    (payload_path := tmp_path / "payload").write_bytes(LAYOUTS["tfrecords"][name][12:-4])

    def prepare_record():
        payload = payload_path.read_bytes()
        fields = len(payload).to_bytes(8, "little"), payload
        (source / name).write_bytes(b"".join(field + compute_checksum(field) for field in fields))
        prepare_dataset(source, tmp_path / "out", DatasetConfig())

    check_mutations(payload_path, prepare_record)


def test_corrupt_mat_file_does_not_reach_scipy(prepare, source, monkeypatch):
    data = LAYOUTS["sbd"]["cls/a.mat"]
    write_files(source, LAYOUTS["sbd"] | {"cls/a.mat": data[:-4] + bytes(4)})
    monkeypatch.setattr("scipy.io.loadmat", lambda _: pytest.fail("loadmat was called"))
    assert "a.mat: is not a valid MAT file" in prepare(status=2)
