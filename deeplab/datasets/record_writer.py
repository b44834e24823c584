"""The second pass: writes validated samples to sharded TFRecords."""

import hashlib
import zlib
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from deeplab.datasets import tfrecord
from deeplab.datasets.bands import encode_bands
from deeplab.datasets.encoding import apply_encoding
from deeplab.datasets.scan import ValidatedSample
from deeplab.images import IGNORE_INDEX, convert_raster_to_rgb, encode_png, select_bands
from deeplab.progress import track_progress
from deeplab.schemas import INDEX_DTYPE, LabelEncoding, SplitMetadata
from deeplab.system import map_in_threads

RECORDS_PER_SHARD = 256


def create_record(
    encoding: LabelEncoding, band_numbers: list[int] | None, sample: ValidatedSample
) -> tuple[bytes, list[int], int]:
    """Return the framed record, and the histogram and checksum of its labels."""
    labels, bands = apply_encoding(encoding, sample.read_mask()), encoding.bands
    if sample.copy_format and not bands:
        image, image_format = sample.source.read_image(), sample.copy_format.lower()
    else:
        raster = select_bands(sample.source.read_channels(), sample.source.name, band_numbers)
        if raster.is_valid is not None:
            labels[~raster.is_valid] = IGNORE_INDEX
        if bands:
            image, image_format = encode_bands(raster, bands), "zlib"
        else:
            image = encode_png(convert_raster_to_rgb(raster, encoding.pixel_range))
            image_format = "png"
    features: tfrecord.Features = {
        tfrecord.IMAGE_KEY: image,
        tfrecord.NAME_KEY: sample.source.name.encode(errors="replace"),
        "image/format": image_format.encode(),
        "image/height": sample.size[1],
        "image/width": sample.size[0],
        "image/channels": bands.count if bands else 3,
        tfrecord.MASK_KEY: encode_png(labels),
        "image/segmentation/class/format": b"png",
    }
    checksum = zlib.crc32(np.ascontiguousarray(labels).data)
    return tfrecord.encode_record(features), Image.fromarray(labels).histogram(), checksum


def write_split(
    directory: Path,
    split: str,
    samples: list[ValidatedSample],
    encoding: LabelEncoding,
    band_numbers: list[int] | None,
) -> SplitMetadata:
    results = map_in_threads(partial(create_record, encoding, band_numbers), samples)
    records = zip(samples, track_progress(results, len(samples), f"writing {split}"), strict=True)
    shard_count = -(-len(samples) // RECORDS_PER_SHARD)
    rows, shards, pixel_counts, label_digest = [], {}, np.zeros(256, int), hashlib.sha1()
    for shard in range(shard_count):
        name, shard_digest = f"{split}-{shard:05}-of-{shard_count:05}.tfrecord", hashlib.sha1()
        with (directory / name).open("wb") as file:
            for sample, (record, histogram, checksum) in islice(records, RECORDS_PER_SHARD):
                rows.append((shard, file.tell(), *sample.size[::-1], sample.digest))
                file.write(record)
                shard_digest.update(record)
                label_digest.update(checksum.to_bytes(4))
                pixel_counts += histogram
        shards[name] = shard_digest.hexdigest()
    np.save(directory / f"{split}-index.npy", np.array(rows, INDEX_DTYPE))
    return SplitMetadata(
        image_count=len(samples),
        class_pixel_counts=pixel_counts[: len(encoding.class_names)].tolist(),
        ignored_pixel_count=int(pixel_counts[IGNORE_INDEX]),
        shards=shards,
        label_digest=label_digest.hexdigest(),
    )
