"""Probabilities as a .npy file. It is memory-mapped, because it can be larger than memory."""

import os
import struct
from pathlib import Path

import numpy as np

from deeplab.filesystem import read_bytes

# .npy has no metadata field, but its header may have any padding. NumPy would pad this one to 128
# bytes, so the size identifies our files.
HEADER_SIZE = 448
HEADER_PREFIX = b"\x93NUMPY\x01\x00" + struct.pack("<H", HEADER_SIZE - 10) + b"{'descr': '<f4', "


def map_probability_file(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    header = HEADER_PREFIX + f"'fortran_order': False, 'shape': {shape}, }}".encode()
    with path.open("wb") as file:
        file.write(header.ljust(HEADER_SIZE - 1) + b"\n")
        if hasattr(os, "posix_fallocate"):  # a full disk would otherwise raise SIGBUS
            os.posix_fallocate(file.fileno(), 0, HEADER_SIZE + 4 * int(np.prod(shape)))
    return np.memmap(path, "<f4", "r+", HEADER_SIZE, shape)


def is_own_probability_file(path: Path) -> bool:
    return read_bytes(path, len(HEADER_PREFIX)) == HEADER_PREFIX
