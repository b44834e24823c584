"""Distinguishes instance ids from classes in a dataset without a class table."""

import numpy as np

from deeplab.datasets.scan import ValidatedSample
from deeplab.errors import InputError
from deeplab.images import IGNORE_INDEX
from deeplab.schemas import MaskMode


def compute_connected_fraction(samples: list[ValidatedSample]) -> float:
    """Return the fraction of mask values that form exactly one connected component."""
    from scipy import ndimage

    is_connected = []
    for array in (sample.read_mask().value_indices for sample in samples):
        for index, box in enumerate(ndimage.find_objects(array), 1):
            if box:
                is_connected.append(ndimage.label(array[box] == index, np.ones((3, 3)))[1] == 1)
    return float(np.mean(is_connected or [0]))


def check_instance_ids(samples: list[ValidatedSample], keys: list[int], mode: MaskMode) -> None:
    largest = sorted(samples, key=lambda sample: -sample.value_count)[:8]
    max_count, counts = largest[0].value_count, [sample.value_count for sample in samples]
    # Objects are numbered 1, 2, 3... either within each image or across the dataset.
    is_per_image = max_count >= 4 and len({*counts}) >= 3 and all(s.is_consecutive for s in samples)
    is_global = len(keys) > 16 and sum(counts) - len(counts) < 1.5 * len(keys)
    is_suspect = is_per_image or is_global or max_count > 16
    if max_count > 48 or (is_suspect and compute_connected_fraction(largest) > 0.75):
        # A 255 far above the other values marks ignored pixels, which must not become objects.
        last = 254 if keys[-1] == IGNORE_INDEX and keys[-2] < 128 else max(keys[-1], 255)
        rule = "'#000001-#ffffff=#ffffff'" if mode == "colour" else f"1-{last}=1"
        raise InputError(
            f"{largest[0].source.mask_name}: its {max_count} values look like instance ids, one "
            f"for each object. If the background is 0 or black, --map {rule} merges the objects "
            "into one class. If the values are classes, list them in --classes FILE."
        )
