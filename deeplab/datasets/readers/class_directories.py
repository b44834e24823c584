"""A directory of binary masks for each class: masks/CLASS/NAME.png."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from deeplab.datasets.class_table import normalize_class_name
from deeplab.datasets.mask_files import NOTES_KEY, open_mask
from deeplab.datasets.masks import decode_mask, unpack_color
from deeplab.datasets.readers.image_mask_pairs import add_pairs, detect_role, partition_files
from deeplab.datasets.readers.shapes import index_labels
from deeplab.datasets.source import SPLIT_WORDS, DatasetFiles, Size, SourceDataset, normalize_name
from deeplab.errors import InputError
from deeplab.images import translate_decode_errors


def read_region(path: Path) -> np.ndarray | None:
    """Return where a binary mask is set, or None if it has several classes."""
    with translate_decode_errors(path):
        mask = decode_mask(image := open_mask(path))
    levels = np.zeros(len(mask.counts))
    for index, value in mask.values.items():
        is_color = value.number is None or (value.color is not None and len(mask.values) > 2)
        levels[index] = max(unpack_color(value.color or 0)) if is_color else value.number
    if image.format == "JPEG":
        return (levels > 127)[mask.value_indices]
    regions = mask.find_region_values(is_lossy=False)
    if sum(value in regions and levels[i] > 0 for i, value in mask.values.items()) > 1:
        return None
    return (levels > levels.max() / 2)[mask.value_indices]


def merge_masks(masks: list[tuple[int, Path]], size: Size) -> Image.Image:
    regions = []
    for index, path in masks:
        if (region := read_region(path)) is None or region.shape != size[::-1]:
            raise InputError(
                f"{path}: must be a binary mask of its image's size, {size[0]}x{size[1]}."
            )
        regions.append((index, region))
    labels, has_overlap = np.zeros(size[::-1], np.uint8), False
    for index, region in sorted(regions, key=lambda pair: -np.count_nonzero(pair[1])):
        has_overlap |= bool(labels[region].any())
        labels[region] = index
    mask = Image.fromarray(labels)
    mask.info[NOTES_KEY] = ["Images whose class masks overlap; the smaller is on top"] * has_overlap
    return mask


def read_dataset(files: DatasetFiles) -> SourceDataset | None:
    images, masks = partition_files(files)
    # A directory that the images have too is a scene or a city, not a class.
    shared = {normalize_name(n) for path in images for n in files.get_parts(path)[:-1]} | {
        *SPLIT_WORDS
    }
    classes = defaultdict(list)
    for path in masks:
        parts = [n for n in files.get_parts(path)[:-1] if normalize_name(n) not in shared]
        if len(parts) < 2 or detect_role(parts[-1]):
            return None
        classes[normalize_class_name(parts[-1])].append(path)
    is_numbered = len({re.sub(r"\d+", "", name) for name in classes}) == 1
    is_batched = is_numbered and len({path.name for path in masks}) == len(masks)
    probes = (path for paths in classes.values() for path in paths[:: len(paths) // 4 + 1])
    if len(classes) < 2 or is_batched or any(read_region(path) is None for path in probes):
        return None
    source = SourceDataset("a mask directory for each class", used_files={*masks})
    indices = index_labels(source, files, {name: paths[0] for name, paths in classes.items()})
    pairs, splits = defaultdict(list), {}
    for name, paths in classes.items():
        add_pairs(part := SourceDataset(name), files, images, paths)
        source.errors += part.errors
        for sample in part.samples:
            pairs[sample.image_paths[0]].append(
                (indices.get(name, 0), sample.annotation or paths[0])
            )
            splits[sample.image_paths[0]] = sample.split
    for image, pair in pairs.items():
        source.samples.append(
            files.create_sample(image, pair[0][1], splits[image], partial(merge_masks, pair))
        )
    unpaired = {*masks} - {path for pair in pairs.values() for _, path in pair}
    source.add_warning(sorted(map(files.get_name, unpaired)), "Masks without an image, left out")
    source.add_warning(
        [files.get_name(p) for p in images if p not in pairs], "Images without a mask, left out"
    )
    return source if source.samples or source.errors else None
