"""A prepared dataset: TFRecord shards, an index for each split, and dataset.json."""

import fcntl
import hashlib
import re
import weakref
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deeplab.datasets import tfrecord
from deeplab.datasets.bands import decode_bands
from deeplab.errors import InputError
from deeplab.filesystem import read_bytes
from deeplab.images import decode_rgb, open_image
from deeplab.parsing import read_text
from deeplab.schemas import INDEX_DTYPE, DatasetMetadata
from deeplab.system import map_in_threads

SPLITS = ("train", "val", "test")
METADATA_NAME = "dataset.json"
SHARD_SUFFIX = r"-\d{5}-of-\d{5}\.tfrecord"


class DecodedSample(NamedTuple):
    name: str
    image: np.ndarray  # uint8 RGB, or as `encoding.bands` describes
    labels: np.ndarray


def is_record_directory(directory: Path) -> bool:
    return any((directory / f"{split}-index.npy").exists() for split in SPLITS)


def read_dataset_metadata(directory: Path) -> DatasetMetadata:
    metadata = DatasetMetadata.parse(read_text(path := directory / METADATA_NAME), path)
    is_consistent = metadata.class_names == metadata.encoding.class_names and all(
        name in SPLITS
        and len(split.class_pixel_counts) == len(metadata.class_names)
        and 0 < sum(split.class_pixel_counts) + split.ignored_pixel_count < 2**63
        and all(re.fullmatch(name + SHARD_SUFFIX, shard) for shard in split.shards)
        for name, split in metadata.splits.items()
    )
    if not (metadata.splits and is_consistent):
        raise InputError(f"{path}: is corrupt (inconsistent 'splits'). Restore it from a backup.")
    return metadata


class RecordDataset:
    def __init__(self, directory: Path, is_cached: bool = False) -> None:
        """`is_cached` means that the record cache can prepare `directory` again from its source."""
        self.directory, self.is_cached = directory, is_cached
        if not (directory / METADATA_NAME).is_file():
            raise self.create_corrupt_file_error(directory / METADATA_NAME)
        try:
            self.metadata = read_dataset_metadata(directory)
        except InputError as error:
            raise (
                self.create_corrupt_file_error(directory / METADATA_NAME) if is_cached else error
            ) from None
        self.encoding = self.metadata.encoding
        self.shards = {
            name: [directory / shard for shard in split.shards]
            for name, split in self.metadata.splits.items()
        }
        self.indexes = {split: self.read_index(split) for split in self.shards}
        # The record cache does not evict a directory while any process holds this lock.
        with suppress(OSError):
            lock_file = (directory / METADATA_NAME).open("rb")
            weakref.finalize(self, lock_file.close)
            fcntl.flock(lock_file, fcntl.LOCK_SH)

    def create_corrupt_file_error(self, path: Path) -> InputError:
        advice = "Restore it, or run deeplab prepare again."
        if self.is_cached:
            advice = f"Delete {self.directory}, and the same command prepares it again."
        return InputError(f"{path}: is missing or corrupt. {advice}")

    def read_index(self, split: str) -> np.ndarray:
        """Skip the .npy header. np.load would allocate whatever shape a corrupt header declares."""
        path = self.directory / f"{split}-index.npy"
        data = read_bytes(path) if path.exists() else b""
        data = data[10 + int.from_bytes(data[8:10], "little") :]
        if len(data) == self.metadata.splits[split].image_count * INDEX_DTYPE.itemsize:
            index = np.frombuffer(data, INDEX_DTYPE)
            if index.view("<i8").min() >= 0 and index["shard"].max() < len(self.shards[split]):
                return index
        raise self.create_corrupt_file_error(path)

    @cached_property
    def digest(self) -> str:
        """Equal for equal pixels, labels and class names, however the files are compressed."""
        splits = [
            (name, self.indexes[name]["digest"].tolist(), split.label_digest)
            for name, split in self.metadata.splits.items()
        ]
        return hashlib.sha1(ascii((splits, self.metadata.class_names)).encode()).hexdigest()

    def verify_split(self, split: str, advice: str) -> None:
        """Check that `split` exists, and that its shards and its index are unchanged."""
        if split not in self.indexes:
            counts = ", ".join(f"{len(index)} in {name}" for name, index in self.indexes.items())
            raise InputError(f"The data has no {split} images ({counts}), {advice}")
        list(map_in_threads(partial(self.verify_shard, split), range(len(self.shards[split]))))

    def verify_shard(self, split: str, shard_index: int) -> None:
        path, index = self.shards[split][shard_index], self.indexes[split]
        digest = None
        with suppress(InputError), tfrecord.open_record_file(path) as file:
            digest = hashlib.file_digest(file, "sha1").hexdigest()
        if digest != self.metadata.splits[split].shards[path.name]:
            raise self.create_corrupt_file_error(path)
        records = ((n, tfrecord.read_record(path, n)) for n in tfrecord.list_offsets(path))
        rows = [(offset, r.get("image/height"), r.get("image/width")) for offset, r in records]
        if rows != index[index["shard"] == shard_index][["offset", "height", "width"]].tolist():
            raise self.create_corrupt_file_error(self.directory / f"{split}-index.npy")

    def read_features(self, split: str, index: int, *keys: str) -> list[bytes]:
        row = self.indexes[split][index]
        features = tfrecord.read_record(self.shards[split][row["shard"]], int(row["offset"]))
        return [bytes(features[key]) for key in keys]

    def read_name(self, split: str, index: int) -> str:
        return self.read_features(split, index, tfrecord.NAME_KEY)[0].decode()

    def read_sample(self, split: str, index: int) -> DecodedSample:
        keys = tfrecord.NAME_KEY, tfrecord.IMAGE_KEY, tfrecord.MASK_KEY
        encoded_name, image, mask = self.read_features(split, index, *keys)
        name = encoded_name.decode()
        labels, bands = np.asarray(open_image(mask, name)), self.encoding.bands
        pixels = decode_bands(image, labels.shape, bands) if bands else decode_rgb(image, name)
        return DecodedSample(name, pixels, labels)
