"""Builders that the dataset tests share."""

import struct
import zlib

from deeplab.datasets.encoding import create_index_encoding
from deeplab.inference.predictor import InferenceOptions, Predictor
from deeplab.schemas import Architecture, ModelMetadata, pack_digests
from tests.support import create_block_mask, create_random_image, save_image


def write_pair(source, name, seed, split=""):
    save_image(source / "masks" / split / f"{name}.png", create_block_mask(seed, 3))
    return save_image(source / "images" / split / f"{name}.jpg", create_random_image(seed))


def encode_chunk(chunk_type, body):
    checksum = zlib.crc32(chunk_type + body)
    return struct.pack(">I", len(body)) + chunk_type + body + struct.pack(">I", checksum)


def build_png(width, height, bit_depth, color_type, stream, extra_chunks=b""):
    header = struct.pack(">IIBBBBB", width, height, bit_depth, color_type, 0, 0, 0)
    chunks = encode_chunk(b"IHDR", header) + extra_chunks + encode_chunk(b"IDAT", stream)
    return b"\x89PNG\r\n\x1a\n" + chunks + encode_chunk(b"IEND", b"")


def create_model_metadata(dataset):
    """Return the metadata of a run that trained on `dataset`."""
    num_classes, bands = len(dataset.encoding.class_names), dataset.encoding.bands
    statistics = {"band_mean": bands.mean, "band_std": bands.std} if bands else {}
    return ModelMetadata(
        architecture=Architecture(num_classes=num_classes, convention="keras", **statistics),
        encoding=dataset.encoding,
        data_digest=dataset.digest,
        packed_train_digests=pack_digests(dataset.indexes["train"]["digest"]),
    )


def read_rgb(path, pixel_range):
    """Return what prediction passes to an RGB model with that `pixel_range`."""
    encoding = create_index_encoding(["a"], [(0, 0, 0)])
    encoding.pixel_range = pixel_range
    return Predictor(encoding, None, InferenceOptions()).read_image(path)


def list_names(dataset, split):
    return [dataset.read_name(split, index) for index in range(len(dataset.indexes[split]))]
