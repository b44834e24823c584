"""nnU-Net's 2D layout: imagesTr/CASE_0000.png for each channel, labelsTr/CASE.png, dataset.json."""

import re
from collections import defaultdict

from deeplab.datasets.class_table import ClassTable, create_entries, read_class_table
from deeplab.datasets.readers.shapes import translate_format_errors
from deeplab.datasets.source import DatasetFiles, SourceDataset, get_stem, is_image
from deeplab.parsing import read_json

SPLITS = {"Tr": None, "Ts": "test"}


def read_class_list(files: DatasetFiles, source: SourceDataset) -> ClassTable | None:
    source.used_files = {path for path in files.files if path.name == "dataset.json"}
    if files.config.classes:
        return read_class_table(files.config.classes)
    for path in sorted(source.used_files)[:1]:
        with translate_format_errors(path, "'labels'"):
            labels = read_json(path)["labels"]
            if any(isinstance(value, list) for value in labels.values()):
                raise ValueError("it has regions; pass --classes the value and name of each label")
            # Version 1 maps values to names, and version 2 names to values.
            pairs = (
                labels.items()
                if all(map(str.isdigit, labels))
                else [(v, k) for k, v in labels.items()]
            )
            entries = create_entries([{"id": value, "name": name} for value, name in pairs])
        source.ignored_values = tuple(entry.id for entry in entries if entry.name == "ignore")
        return ClassTable(str(path), [e for e in entries if e.name != "ignore"], is_exact=True)
    return None


def read_dataset(files: DatasetFiles) -> SourceDataset | None:
    masks = [
        p for p in files.annotations if p.parent.name in ("labelsTr", "labelsTs") and is_image(p)
    ]
    if not masks:
        return None
    channels = defaultdict(list)
    for path in files.images:
        channels[path.parent, re.sub(r"_\d{4}$", "", get_stem(path))].append(path)
    source, unpaired = SourceDataset("nnU-Net"), []
    source.class_table = read_class_list(files, source)
    if len(roots := sorted({str(mask.parent.parent) for mask in masks})) > 1:
        source.errors.append(f"{roots[0]}, {roots[1]}: are separate datasets. Pass one of them.")
    for mask in masks:
        suffix = mask.parent.name[-2:]
        if paths := channels[mask.parent.with_name(f"images{suffix}"), get_stem(mask)]:
            source.samples.append(files.create_sample(paths[0], mask, SPLITS[suffix]))
            source.samples[-1].image_paths = tuple(paths)
        else:
            unpaired.append(files.get_name(mask))
    source.add_warning(unpaired, "Masks without an image, left out")
    source.add_warning(files.list_unlabeled_images(source), "Images without a mask, left out")
    return source
