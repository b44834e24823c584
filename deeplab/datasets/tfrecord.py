"""The TFRecord container and its Example message, so that reading data needs no TensorFlow."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

from deeplab.errors import InputError

IMAGE_KEY = "image/encoded"
MASK_KEY = "image/segmentation/class/encoded"
NAME_KEY = "image/filename"

type Features = dict[str, bytes | int]

# The part of tensorflow/core/example/example.proto that images need.
SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 label: 3 type: TYPE_BYTES } }
message_type { name: "Ints" field { name: "value" number: 1 label: 3 type: TYPE_INT64 } }
message_type { name: "Feature"
  field { name: "bytes" number: 1 type_name: "Bytes" }
  field { name: "ints" number: 3 type_name: "Ints" } }
message_type { name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type_name: "Feature" } }
message_type { name: "Features" field { name: "feature" number: 1 label: 3 type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""
pool = descriptor_pool.DescriptorPool()
pool.Add(text_format.Parse(SCHEMA, descriptor_pb2.FileDescriptorProto()))
Example = message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def compute_checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def encode_record(features: Features) -> bytes:
    """Serialize an Example, framed by its length and checksums."""
    example = Example()
    for key, value in features.items():
        feature = example.features.feature.add(key=key).value
        (feature.bytes if isinstance(value, bytes) else feature.ints).value.append(value)
    payload = example.SerializeToString()
    length = struct.pack("<Q", len(payload))
    return b"".join((length, compute_checksum(length), payload, compute_checksum(payload)))


def create_corrupt_record_error(path: Path, offset: int) -> InputError:
    return InputError(
        f"{path}: the record at byte {offset} is corrupt, truncated or compressed. "
        "Copy or write the file again, uncompressed."
    )


@contextmanager
def open_record_file(path: Path) -> Iterator[BufferedReader]:
    if not path.is_file():  # opening a FIFO would block
        raise InputError(f"{path}: is missing or is not a regular file. Restore it.")
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Restore it.") from None


def read_length(file: BufferedReader, path: Path, offset: int) -> int:
    file.seek(offset)
    header = file.read(12)
    length = int.from_bytes(header[:8], "little")
    if compute_checksum(header[:8]) != header[8:] or length > os.fstat(file.fileno()).st_size:
        raise create_corrupt_record_error(path, offset)
    return length


def list_offsets(path: Path) -> list[int]:
    offsets = [0]
    with open_record_file(path) as file:
        size = os.fstat(file.fileno()).st_size
        while offsets[-1] < size:
            offsets.append(offsets[-1] + read_length(file, path, offsets[-1]) + 16)
    return offsets[:-1]


def read_record(path: Path, offset: int) -> Features:
    with open_record_file(path) as file:
        payload = file.read(read_length(file, path, offset))
        if compute_checksum(payload) != file.read(4):
            raise create_corrupt_record_error(path, offset)
    try:
        entries = Example.FromString(payload).features.feature
    except message.DecodeError:
        raise create_corrupt_record_error(path, offset) from None
    return {e.key: v[0] for e in entries if (v := e.value.bytes.value or e.value.ints.value)}
