"""Clusters near-identical images, such as consecutive video frames, in O(n log n) time."""

import numpy as np
from PIL import Image

DESCRIPTOR_SIDE = 16
MIN_CORRELATION = 0.95
MIN_SEQUENCE_CORRELATION = 0.8  # for images that are also adjacent by name
WINDOW_SIZE = 3  # each image is compared with this many successors in each ordering
HASH_COUNT = 12


def compute_descriptor(image: np.ndarray) -> np.ndarray:
    """Return a grayscale thumbnail of zero mean and unit norm. Dot products are correlations."""
    row_stride, column_stride = (max(side // (4 * DESCRIPTOR_SIDE), 1) for side in image.shape[:2])
    bands = np.atleast_3d(image)[::row_stride, ::column_stride].astype(np.float32)
    gray = Image.fromarray(bands @ np.ones(bands.shape[2], np.float32))
    vector = np.asarray(gray.resize((DESCRIPTOR_SIDE,) * 2, Image.Resampling.BOX)).ravel()
    vector = vector - vector.mean()
    return (vector / (np.linalg.norm(vector) or 1)).astype(np.float16)


def find_similar_pairs(descriptors: np.ndarray) -> list[tuple[int, int]]:
    """Return pairs of row indices. The rows of `descriptors` are in the order of the file names."""
    descriptors = descriptors.astype(np.float32)
    orderings = [(np.arange(len(descriptors)), MIN_SEQUENCE_CORRELATION)]
    # Sorting by the signs of random projections (SimHash) makes similar images adjacent.
    for planes in np.random.default_rng(0).normal(size=(HASH_COUNT, descriptors.shape[1], 32)):
        hashes = (descriptors @ planes.astype(np.float32) > 0) @ (1 << np.arange(32))
        orderings.append((np.argsort(hashes, kind="stable"), MIN_CORRELATION))
    pairs: set[tuple[int, int]] = set()
    for order, threshold in orderings:
        rows = descriptors[order]
        for step in range(1, WINDOW_SIZE + 1):
            matches = np.flatnonzero(np.vecdot(rows[:-step], rows[step:]) > threshold)
            pairs.update(zip(order[matches].tolist(), order[matches + step].tolist(), strict=True))
    return sorted(pairs)
