"""YOLO polygons: labels/NAME.txt, with a class and relative x y pairs on each line."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from deeplab.datasets.class_table import create_shape_class_table
from deeplab.datasets.readers.geometry import draw_segmentations
from deeplab.datasets.source import YAML_SUFFIXES, DatasetFiles, Size, SourceDataset
from deeplab.datasets.split_lists import LIST_NAME, add_split_list
from deeplab.errors import InputError
from deeplab.parsing import parse_yaml, read_text

MIN_POSE_ROWS = 8  # fewer polygons could resemble keypoints by chance
POSE_ADVICE = "has pose labels (a box and keypoints), not polygons. Export segmentation labels."


def read_polygons(path: Path) -> list[tuple[int, np.ndarray]]:
    polygons = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if not (fields := re.findall(r"[^\s;]+", line)):
            continue
        try:
            if len(fields) == 5:
                raise ValueError("it is a box. Export the labels as segmentation polygons")
            points = np.array(fields[1:], float).reshape(-1, 2)
            if len(points) < 3 or not (abs(points - 0.5) < 1).all() or int(fields[0]) < 0:
                raise ValueError("it needs three or more points, in 0..1")
            polygons.append((int(fields[0]), points))
        except ValueError as error:
            raise InputError(
                f"{path}: line {line_number} is not 'class x y x y ...': {error}."
            ) from None
    return polygons


def is_pose_row(fields: list[str]) -> bool:
    """A pose row has a box's center and size, then keypoints within it, with or without flags."""
    values = np.array(fields[1:], float)
    center, size, keypoints = values[:2], values[2:4], values[4:]
    has_flags = len(keypoints) % 3 == 0 and {*keypoints[2::3]} <= {0, 1, 2}
    points = keypoints.reshape(-1, 3 if has_flags else 2)[:, :2]
    is_inside = (abs(points - center) <= size / 2 + 0.01).all(1) | ~points.any(1)
    return bool(len(points) and is_inside.all() and (abs(center - 0.5) + size / 2 <= 0.51).all())


def check_pose_labels(paths: list[Path]) -> None:
    lines = (line for path in paths for line in read_text(path).splitlines())
    rows = [*islice(filter(None, map(str.split, lines)), 200)]
    with suppress(ValueError):  # read_polygons reports malformed rows
        if (
            len(rows) >= MIN_POSE_ROWS
            and len({*map(len, rows)}) == 1
            and all(map(is_pose_row, rows))
        ):
            raise InputError(f"{paths[0]}: {POSE_ADVICE}")


def read_splits(source: SourceDataset, files: DatasetFiles, path: Path) -> None:
    """Each split names directories or list files. Exports often have stale leading directories."""
    if not isinstance(content := parse_yaml(read_text(path), path), dict):
        return
    if "kpt_shape" in content:
        raise InputError(f"{path}: {POSE_ADVICE}")
    root = files.root if files.dataset_yaml else path.parent
    for split in ("train", "val", "test"):
        if not (entries := content.get(split)) or (
            split != "train" and entries == content.get("train")
        ):
            continue
        for entry in entries if isinstance(entries, list) else [entries]:
            parts = [part for part in re.split(r"[\\/]", str(entry)) if part != ".."]
            paths = (root.joinpath(*parts[start:]) for start in range(len(parts)))
            if (target := next(filter(os.path.exists, paths), None)) and target.is_dir():
                if images := {image for image in files.images if image.is_relative_to(target)}:
                    source.listed_images.setdefault(split, set()).update(images)
            elif target:
                source.used_files.add(target)
                add_split_list(source, files, target, split)


def add_background_images(
    source: SourceDataset, files: DatasetFiles, labels: dict[Path, Path]
) -> None:
    """As in YOLO, an image without a label file has no objects, unless files seem misnamed."""
    label_directories, known = (
        {path.parent for path in labels},
        {*files.class_lists, *source.used_files},
    )
    orphans = [
        files.get_name(path)
        for path in files.list_annotations(".txt")
        if path.parent in label_directories
        and path not in labels
        and path not in known
        and not (
            LIST_NAME.fullmatch(name := path.name.lower()) or name.startswith(("readme", "license"))
        )
    ]
    labeled = {*labels.values()}
    directories = set() if orphans else {image.parent for image in labeled}
    images = [
        image for image in files.images if image.parent in directories and image not in labeled
    ]
    for image in images:
        sample = files.create_sample(image, image, files.get_split(image), partial(Image.new, "L"))
        source.samples.append(replace(sample, annotation=None))
    source.add_warning(orphans, "Label files without an image, left out; check their names")
    source.add_warning(
        [*map(files.get_name, images)], "Images without a label file, read as background"
    )
    source.add_warning(
        files.list_unlabeled_images(source),
        "Images without a label file, left out; an empty one marks an image as background",
    )


def draw_mask(path: Path, indices: dict[int, int], size: Size) -> Image.Image:
    segmentations = []
    for class_id, points in read_polygons(path):
        if class_id not in indices:
            raise InputError(f"{path}: class {class_id} is not in the class list. Add it there.")
        segmentations.append((indices[class_id], [(points * size).ravel().tolist()]))
    return draw_segmentations(segmentations, size)


def read_dataset(files: DatasetFiles) -> SourceDataset | None:
    images = {
        path: image
        for path in files.list_annotations(".txt")
        if (image := files.find_image(path.name, path))
        and files.get_split(path) in (None, files.get_split(image))
    }
    if not images:
        return None
    yaml_paths = (
        [files.dataset_yaml]
        if files.dataset_yaml
        else [
            path
            for path in dict.fromkeys(files.files + files.annotations)
            if path.suffix.lower() in YAML_SUFFIXES
            and re.search(r"(?mi)^[ \t]*\"?names\"?\s*:", read_text(path))
        ]
    )
    source = SourceDataset("YOLO polygons")
    if len(yaml_paths) == 1:
        read_splits(source, files, yaml_paths[0])
    check_pose_labels([*images])
    if class_list := files.find_class_table(images, yaml_paths or None):
        names = {entry.id: entry.name for entry in class_list.entries}
    else:
        class_ids = {class_id for path in images for class_id, _ in read_polygons(path)}
        names = {class_id: str(class_id) for class_id in sorted(class_ids)}
    origin = class_list.origin if class_list else files.root
    table = create_shape_class_table(names.values(), origin)
    indices_by_name = {entry.name: entry.id for entry in table.entries}
    indices = {class_id: indices_by_name[name] for class_id, name in names.items()}
    source.class_table = table
    for path, image in images.items():
        draw = partial(draw_mask, path, indices)
        source.samples.append(files.create_sample(image, path, files.get_split(image), draw))
    add_background_images(source, files, images)
    return source
