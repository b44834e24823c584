"""LabelMe's export: a directory for each image, with img.png, label.png and label_names.txt."""

from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from deeplab.datasets.class_table import IGNORE_NAME, is_background, parse_class_name
from deeplab.datasets.mask_files import open_mask
from deeplab.datasets.readers.shapes import index_labels, translate_format_errors
from deeplab.datasets.source import DatasetFiles, Size, SourceDataset
from deeplab.images import IGNORE_INDEX
from deeplab.parsing import read_text


def read_mask(path: Path, class_indices: list[int], _: Size) -> Image.Image:
    """Each directory numbers its labels by itself."""
    values = np.asarray(open_mask(path), np.int32)
    is_ignored = (values == IGNORE_INDEX) | (values < 0)
    if values.ndim != 2 or (values[~is_ignored] >= len(class_indices)).any():
        raise ValueError("its values are not the line numbers of label_names.txt")
    lookup = np.array([*class_indices, IGNORE_INDEX], np.uint8)
    return Image.fromarray(lookup[np.where(is_ignored, -1, values)])


def read_dataset(files: DatasetFiles) -> SourceDataset | None:
    images, names = {*files.images}, dict[Path, list[str]]()
    for path in files.list_annotations(".txt"):
        if path.name == "label_names.txt" and path.with_name("label.png") in images:
            with translate_format_errors(path, "a line"):
                names[path] = [*map(parse_class_name, read_text(path).strip().splitlines())]
    if not names:
        return None
    source = SourceDataset("LabelMe export directories")
    labels = {
        n: path for path in names for n in names[path] if n != IGNORE_NAME and not is_background(n)
    }
    indices = index_labels(source, files, labels) | {IGNORE_NAME: IGNORE_INDEX}
    for path, local_names in names.items():
        mask = path.with_name("label.png")
        read = partial(read_mask, mask, [indices.get(name, 0) for name in local_names])
        split = files.get_split(path.parent)  # the directory itself is named after the image
        source.samples.append(files.create_sample(path.with_name("img.png"), mask, split, read))
    incomplete = [
        p
        for p in files.images
        if p.name == "img.png" and p.with_name("label_names.txt") not in names
    ]
    source.add_warning([*map(files.get_name, incomplete)], "Exports without label files, left out")
    return source
