import os
import shutil

import pytest

from deeplab.config import DatasetConfig
from deeplab.datasets import record_cache
from deeplab.datasets.loading import load_resumed_dataset, load_training_dataset
from tests.datasets.builders import create_model_metadata, write_pair
from tests.support import create_block_mask, save_image


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def load_source(source, seed=None):
    """With `seed`, write the source first."""
    for index in range(3) if seed is not None else ():
        write_pair(source, index, 10 * seed + index)
    return load_training_dataset(str(source), DatasetConfig())


def list_entries():
    return {path for path in record_cache.get_cache_root().iterdir() if path.is_dir()}


def test_unchanged_source_is_not_prepared_again(source, monkeypatch):
    expected = load_source(source, 0)
    (source / "train.log").write_text("step 1")
    monkeypatch.delattr(record_cache, "write_dataset")
    assert load_source(source).directory == expected.directory
    arguments = DatasetConfig(), create_model_metadata(expected), source, expected.directory
    assert load_resumed_dataset(str(source), *arguments).directory == expected.directory


def test_edit_that_keeps_size_and_mtime_is_detected(source):
    write_pair(source, "a", 0, "val")
    path = save_image(source / "masks/val/a.png", create_block_mask(0, 3), format="BMP")
    load_source(source)
    status = path.stat()
    save_image(path, create_block_mask(1, 3), format="BMP")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert (load_source(source).read_sample("val", 0).labels == create_block_mask(1, 3)).all()


def test_chmod_makes_no_second_copy(source):
    expected = load_source(source, 0)
    (source / "masks/0.png").chmod(0o600)
    arguments = DatasetConfig(), create_model_metadata(expected), source, expected.directory
    load_resumed_dataset(str(source), *arguments)
    load_source(source)
    assert list_entries() == {expected.directory}


def test_changed_reader_code_invalidates_the_cache(source, tmp_path, monkeypatch):
    package = shutil.copytree(record_cache.PACKAGE_DIRECTORY, tmp_path / "package")
    monkeypatch.setattr(record_cache, "PACKAGE_DIRECTORY", package)
    uncached = record_cache.compute_reader_version.__wrapped__
    monkeypatch.setattr(record_cache, "compute_reader_version", uncached)
    load_source(source, 0)
    monkeypatch.delattr(record_cache, "write_dataset")
    load_source(source)
    with (package / "datasets/readers/coco.py").open("a") as file:
        file.write("# a fix\n")
    with pytest.raises(NameError, match="write_dataset"):
        load_source(source)


def test_least_recently_used_entry_is_evicted(tmp_path, monkeypatch):
    first, second = (load_source(tmp_path / name, 0).directory for name in "ab")
    os.utime(first, (1, 1)), os.utime(second, (2, 2))
    size = sum(path.stat().st_size for path in first.iterdir())
    monkeypatch.setattr(record_cache, "MAX_CACHE_BYTES", 2.5 * size)
    load_source(tmp_path / "a")
    third = load_source(tmp_path / "c", 0).directory
    assert list_entries() == {first, third}


@pytest.mark.parametrize(
    ("state", "is_kept"),
    [
        ("in use", True),
        ("source deleted", True),
        ("source changed", True),
        ("records given as data", True),
        ("version 1", True),
        ("source unchanged", False),
        ("source and run deleted", False),
    ],
)
def test_eviction_keeps_records_that_are_needed(source, tmp_path, monkeypatch, state, is_kept):
    dataset = load_source(source, 0)
    directory = dataset.directory
    (run_directory := tmp_path / "run").mkdir()
    if state == "records given as data":
        dataset = load_source(directory)
    record_cache.register_run(dataset, run_directory)
    if state != "in use":
        del dataset
    if state.endswith("deleted"):
        shutil.rmtree(source)
    if state == "source and run deleted":
        run_directory.rmdir()
    if state == "source changed":
        write_pair(source, 0, 99)
    for marker in directory.glob(".*") if state == "version 1" else ():
        marker.unlink()
    monkeypatch.setattr(record_cache, "MAX_CACHE_BYTES", 0)
    load_source(tmp_path / "other", 1).verify_split("train", "")
    assert directory.exists() == is_kept
