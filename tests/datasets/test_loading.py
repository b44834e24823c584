"""The data of a resumed run, and other data read with a model's classes."""

import json
import shutil

import numpy as np
import pytest

from deeplab.config import DatasetConfig
from deeplab.datasets import loading, record_cache, record_writer
from deeplab.datasets.dataset_report import format_dataset_summary
from deeplab.datasets.prepare import prepare_dataset
from deeplab.datasets.record_dataset import RecordDataset
from deeplab.errors import InputError
from deeplab.schemas import pack_digests
from tests.datasets.builders import create_model_metadata, list_names, read_rgb, write_pair
from tests.datasets.test_masks import COLORS, TABLE, WRITERS, write_dataset
from tests.support import create_block_mask, create_random_image, save_image

CONFIG = DatasetConfig()
MASK_WRITERS = {
    **{name: WRITERS[name] for name in ("index", "rgb", "a palette for each file")},
    "palette": lambda path, labels, _: save_image(path, labels, COLORS),
    "reversed palette": lambda path, labels, _: save_image(path, 3 - labels, COLORS[::-1]),
}


def train_model(source, **settings):
    dataset = loading.load_training_dataset(str(source), DatasetConfig(**settings))
    return create_model_metadata(dataset), dataset


def evaluate_on(source, metadata, **settings):
    """Return the labels of every image by name, and the summary."""
    dataset = loading.load_eval_dataset(str(source), DatasetConfig(**settings), metadata)
    samples = [
        dataset.read_sample(split, index)
        for split, rows in dataset.indexes.items()
        for index in range(len(rows))
    ]
    return {s.name: s.labels.tolist() for s in samples}, format_dataset_summary(dataset)


def map_labels(labels, class_indices=(0, 1, 2, 3)):
    return {name: np.uint8(class_indices)[mask].tolist() for name, mask in labels.items()}


def write_values(directory, mask_values):
    lookup = np.uint8(mask_values)
    return write_dataset(directory, lambda path, x, _: save_image(path, lookup[x]), len(lookup))


@pytest.mark.parametrize("has_table", [False, True])
@pytest.mark.parametrize("eval_format", MASK_WRITERS)
@pytest.mark.parametrize("train_format", MASK_WRITERS)
def test_eval_masks_may_have_any_encoding(source, tmp_path, train_format, eval_format, has_table):
    write_dataset(source, MASK_WRITERS[train_format])
    (source / "class_dict.csv").write_text(TABLE)
    expected = write_dataset(other := tmp_path / "other", MASK_WRITERS[eval_format], seed=7)
    if has_table:
        (other / "class_dict.csv").write_text(TABLE)
    assert evaluate_on(other, train_model(source)[0])[0] == map_labels(expected)


@pytest.mark.parametrize(
    ("train_values", "eval_values"),
    [([0, 1], [0, 255]), ([0, 255], [0, 1]), ([0, 85, 170], [0, 1, 2])],
)
def test_other_gray_levels_are_converted_and_reported(source, tmp_path, train_values, eval_values):
    write_values(source, train_values)
    expected = write_values(tmp_path / "other", eval_values)
    actual, summary = evaluate_on(tmp_path / "other", train_model(source)[0])
    assert actual == map_labels(expected) and "encoded differently" in summary


def test_encoding_setting_overrides_detection(source, tmp_path):
    write_dataset(source, MASK_WRITERS["palette"])
    expected = write_dataset(other := tmp_path / "other", MASK_WRITERS["reversed palette"])
    metadata, _ = train_model(source)
    assert evaluate_on(other, metadata, encoding="colour")[0] == map_labels(expected)
    assert evaluate_on(other, metadata, encoding="index")[0] == map_labels(expected, [3, 2, 1, 0])


def test_unknown_colors_are_rejected(source, tmp_path):
    write_dataset(source, WRITERS["index"])
    write_dataset(tmp_path / "other", WRITERS["a palette for each file"])
    with pytest.raises(InputError, match="#00c81e"):
        evaluate_on(tmp_path / "other", train_model(source)[0])


def test_subset_of_values_keeps_the_models_mapping(source, tmp_path):
    write_values(source, [0, 85, 170, 255])
    expected = write_values(tmp_path / "other", [0, 255])
    actual, summary = evaluate_on(tmp_path / "other", train_model(source)[0])
    assert actual == map_labels(expected, [0, 3]) and "encoded differently" not in summary


def test_advice_for_unknown_value_gives_the_right_labels(source, tmp_path):
    write_values(source, [1, 2, 3])
    (source / "classes.txt").write_text("a\nb\nc")
    metadata, _ = train_model(source)
    expected = write_values(other := tmp_path / "other", [0, 1, 2])
    with pytest.raises(
        InputError, match=r"masks/0\.png.*--classes FILE.*--ignore 0.*--map 0=CLASS"
    ):
        evaluate_on(other, metadata)
    assert evaluate_on(other, metadata, ignore="0")[0] == map_labels(expected, [255, 0, 1])
    assert evaluate_on(other, metadata, map="0=c")[0] == map_labels(expected, [2, 0, 1])
    (classes := tmp_path / "names.txt").write_text("0 b\n1 a\n2 c")
    assert evaluate_on(other, metadata, classes=classes)[0] == map_labels(expected, [1, 0, 2])


def test_other_class_table_is_matched_by_name(source):
    expected = write_values(source, [0, 1, 2])
    (source / "classes.txt").write_text("a\nb\nc")
    metadata, _ = train_model(source)
    (source / "classes.txt").write_text("new\na\nb")
    with pytest.raises(InputError, match="no class new"):
        evaluate_on(source, metadata)
    assert evaluate_on(source, metadata, ignore="new")[0] == map_labels(expected, [255, 0, 1])
    assert evaluate_on(source, metadata, map="new=b")[0] == map_labels(expected, [1, 0, 1])
    assert evaluate_on(source, metadata, map="new=c")[0] == map_labels(expected, [2, 0, 1])


@pytest.mark.parametrize("mask_format", ["rgb", "index"])
def test_models_ignore_and_map_apply_to_changed_data(source, mask_format):
    settings = {"ignore": "c0", "map": "c3=c1"}
    write_dataset(source, WRITERS["rgb"])
    (source / "class_dict.csv").write_text(TABLE)
    metadata, records = train_model(source, **settings)
    expected = map_labels(write_dataset(source, WRITERS[mask_format], seed=5), [255, 0, 1, 0])
    assert evaluate_on(source, metadata)[0] == expected
    assert evaluate_on(source, metadata, **settings)[0] == expected
    config = DatasetConfig(**settings)
    dataset = loading.load_run_dataset(str(source), config, metadata, records.directory)
    name, _, labels = dataset.read_sample("val", 0)
    assert labels.tolist() == expected[name]


@pytest.mark.parametrize("train_dtype", [np.uint8, np.uint16])
def test_eval_scales_16_bit_images_like_predict(source, tmp_path, train_dtype):
    other = tmp_path / "other"
    for seed in range(2):
        image = create_random_image(seed)[..., 0]
        save_image(source / f"images/{seed}.png", image.astype(train_dtype))
        save_image(other / f"images/{seed}.png", image * np.uint16(2 + 9 * seed))
        for directory in (source, other):
            save_image(directory / f"masks/{seed}.png", create_block_mask(seed, 3))
    write_pair(source, "8_bit", 5)  # so that the model takes RGB
    metadata, _ = train_model(source)
    dataset = loading.load_eval_dataset(str(other), CONFIG, metadata)
    for index in range(2):
        name, actual, _ = dataset.read_sample("val", index)
        assert (actual == read_rgb(other / name, metadata.encoding.pixel_range)).all()
    records = prepare_dataset(other, tmp_path / "records", CONFIG)
    with pytest.raises(InputError, match="but the model takes 8-bit RGB"):
        loading.load_eval_dataset(str(records.directory), CONFIG, metadata)


@pytest.fixture
def trained(source):
    """The metadata and the records of a run on 10 images without a val split."""
    for seed in range(10):
        write_pair(source, seed, seed)
    return train_model(source)


def resume_run(source, metadata, records_directory):
    return loading.load_resumed_dataset(
        str(source), CONFIG, metadata, source / "r", records_directory
    )


def test_eval_val_split_excludes_inherited_images(source, trained):
    metadata, records = trained
    metadata.packed_inherited_digests = pack_digests(records.indexes["val"]["digest"][:1])
    dataset = loading.load_eval_dataset(str(source), CONFIG, metadata)
    assert list_names(dataset, "val") == list_names(records, "val")[1:]


def test_resumed_run_keeps_its_stored_split(source, trained):
    metadata, records = trained
    metadata.data_digest = None
    digests = np.concatenate([records.indexes[split]["digest"] for split in ("train", "val")])
    metadata.packed_train_digests = pack_digests(digests[3:])
    assert list_names(resume_run(source, metadata, None), "val") == list_names(records, "train")[:3]


def test_moved_source_resumes_from_its_new_path(source, trained):
    metadata, records = trained
    moved = source.rename(source.with_name("moved"))
    with pytest.raises(InputError, match="--data"):
        resume_run(source, metadata, records.directory)
    assert resume_run(moved, metadata, records.directory).digest == records.digest


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("subdirectory", ["images", "masks"])
def test_resume_rejects_changed_data(source, trained, tmp_path, subdirectory, split, version):
    metadata, records = trained
    directory = records.directory
    if version == 1:
        metadata.data_digest = None
        directory = shutil.copytree(directory, tmp_path / "v1", ignore=shutil.ignore_patterns(".*"))
        content = json.loads((directory / "dataset.json").read_text()) | {"format_version": 1}
        (directory / "dataset.json").write_text(json.dumps(content))
    assert resume_run(source, metadata, directory).digest == records.digest
    stem = records.read_name(split, 0).removeprefix("images/").removesuffix(".jpg")
    (path,) = source.glob(f"{subdirectory}/{stem}.*")
    save_image(path, create_block_mask(0, 2))
    with pytest.raises(InputError, match="other data"):
        resume_run(source, metadata, directory)


def test_run_with_classes_named_0_and_255_resumes_and_evaluates(source):
    expected = write_values(source, [0, 255])
    _, records = train_model(source)
    assert records.encoding.class_names == ["background", "foreground"]
    stored = RecordDataset(records.directory)
    stored.encoding.class_names = stored.metadata.class_names = ["0", "255"]
    metadata = create_model_metadata(stored)
    resumed = resume_run(source, metadata, None)
    assert (resumed.digest, resumed.encoding.class_names) == (stored.digest, ["0", "255"])
    assert loading.load_run_dataset(str(source), CONFIG, metadata, None).digest == stored.digest
    assert evaluate_on(source, metadata)[0] == map_labels(expected)


def test_run_keeps_its_records_if_only_the_reading_has_changed(source, trained, monkeypatch):
    metadata, records = trained
    monkeypatch.setattr(record_cache, "compute_reader_version", lambda: "next release")
    monkeypatch.setattr(record_writer, "apply_encoding", lambda *_: create_block_mask(0, 3))
    assert resume_run(source, metadata, records.directory).directory == records.directory
    assert train_model(source)[1].digest != records.digest
    (source / "masks/0.png").unlink()
    with pytest.raises(InputError, match="other data"):
        resume_run(source, metadata, records.directory)


def test_run_data_needs_the_source_or_the_records(source, trained):
    metadata, records = trained
    arguments = str(source), CONFIG, metadata, records.directory
    shutil.rmtree(records.directory)
    assert loading.load_run_dataset(*arguments).digest == records.digest
    shutil.rmtree(source)
    assert loading.load_run_dataset(*arguments).digest == records.digest
    shutil.rmtree(records.directory)
    with pytest.raises(InputError, match="--data"):
        loading.load_run_dataset(*arguments)
