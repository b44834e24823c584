"""TFRecords written by Google's DeepLab, by rishizek's, or by the original program."""

import re
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from deeplab.datasets import tfrecord
from deeplab.datasets.source import DatasetFiles, Sample, Size, SourceDataset, detect_split
from deeplab.errors import InputError
from deeplab.images import encode_png, open_image

RECORD_NAME = re.compile(r"\.(tf)?records?(-\d+-of-\d+)?$", re.IGNORECASE)
IMAGE_KEYS = (tfrecord.IMAGE_KEY, "image_raw")
MASK_KEYS = (tfrecord.MASK_KEY, "label/encoded", "annotation_raw")
MAX_MISSING_SHARDS = 50  # reported for each file name pattern


def read_encoded_image(path: Path, offset: int, keys: tuple[str, ...]) -> bytes:
    """Return the first of `keys` that the record has, as the bytes of an image file."""
    features = tfrecord.read_record(path, offset)
    key = next((key for key in keys if key in features), "")
    if not isinstance(data := features.get(key), bytes):
        raise InputError(f"{path}: a record has none of the keys {', '.join(keys)}.")
    if not key.endswith("_raw"):
        return data
    height, width = int(features.get("height", 0)), int(features.get("width", 0))
    if len(data) not in [height * width * band_count for band_count in range(1, 5)]:
        raise InputError(f"{path}: a record's {key} is not {width}x{height} with 1 to 4 bands.")
    image = np.frombuffer(data, np.uint8).reshape(height, width, -1)
    return encode_png(image[..., 0] if image.shape[2] == 1 else image)


def read_mask(path: Path, offset: int, _: Size) -> Image.Image:
    return open_image(read_encoded_image(path, offset, MASK_KEYS), path)


def find_missing_shards(paths: list[Path]) -> list[Path]:
    matches = [(p, re.fullmatch(r"(.*-)(\d+)(-of-(\d+).*)", p.name)) for p in paths]
    patterns = {(p.parent, m[1], len(m[2]), m[3], int(m[4])) for p, m in matches if m}
    missing: list[Path] = []
    for directory, prefix, digit_count, suffix, shard_count in sorted(patterns):
        first, last = (directory / f"{prefix}{i:0{digit_count}}{suffix}" for i in (0, shard_count))
        start = int(last.exists() and not first.exists())  # some writers count from 1
        indices = range(start, start + shard_count)
        shards = (directory / f"{prefix}{index:0{digit_count}}{suffix}" for index in indices)
        missing += islice((path for path in shards if not path.exists()), MAX_MISSING_SHARDS)
    return missing


def read_dataset(files: DatasetFiles) -> SourceDataset | None:
    if not (paths := [path for path in files.annotations if RECORD_NAME.search(path.name)]):
        return None
    source = SourceDataset("TFRecords", class_table=files.find_class_table(paths))
    source.errors += [
        f"{p}: this shard is missing. Restore it." for p in find_missing_shards(paths)
    ]
    for path in paths:
        split = detect_split(files.get_parts(path))
        try:
            for record_number, offset in enumerate(tfrecord.list_offsets(path), 1):
                name = f"{files.get_name(path)}#{record_number}"
                file_name = tfrecord.read_record(path, offset).get(tfrecord.NAME_KEY)
                if isinstance(file_name, bytes):
                    name += f" {file_name.decode(errors='replace')}"
                read_image = partial(read_encoded_image, path, offset, IMAGE_KEYS)
                sample = Sample(name, read_image, name, partial(read_mask, path, offset), split)
                source.samples.append(sample)
        except InputError as error:
            source.errors.append(str(error))
    return source
