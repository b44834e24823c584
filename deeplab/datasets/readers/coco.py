"""COCO JSON: polygons, RLE and crowds."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from PIL import Image
from pydantic import TypeAdapter

from deeplab.datasets.class_table import (
    ClassName,
    create_shape_class_table,
    is_background,
    normalize_class_name,
)
from deeplab.datasets.readers.geometry import draw_segmentations, resolve_mask_size
from deeplab.datasets.source import DatasetFiles, Size, SourceDataset, detect_split
from deeplab.errors import InputError, format_truncated_list
from deeplab.filesystem import read_bytes
from deeplab.parsing import read_json, validate_content

type Id = int | str  # compared as strings, since some tools mix both types


class ImageInfo(TypedDict):
    id: Id
    file_name: str
    width: NotRequired[int | None]
    height: NotRequired[int | None]


class Category(TypedDict):
    id: Id
    name: ClassName
    supercategory: NotRequired[Any]


class Annotation(TypedDict):
    id: NotRequired[Any]
    image_id: Id
    category_id: Id
    segmentation: NotRequired[Any]  # checked when drawn, since validation would copy every point


class CocoFile(TypedDict):
    images: list[ImageInfo]
    categories: list[Category]
    annotations: list[Annotation]


SCHEMA = TypeAdapter(CocoFile)


def draw_mask(
    path: Path, image: ImageInfo, segmentations: list[tuple[int, Any]], size: Size
) -> Image.Image:
    try:
        size = resolve_mask_size(image.get("width"), image.get("height"), size)
        return draw_segmentations(segmentations, size)
    except Exception as error:  # pycocotools raises plain Exception
        raise InputError(
            f"{path}: an annotation of {image['file_name']} is invalid ({error}). "
            "Correct it, or export the file again."
        ) from None


def read_coco_file(path: Path) -> CocoFile | None:
    """Return None unless `path` is COCO JSON with at least one segmentation."""
    header = read_bytes(path, 4096).replace(b"\0", b"")
    if not re.search(rb'"(images|annotations|categories|licenses|info)"\s*:', header):
        return None
    match content := read_json(path):
        case {"annotations": list(annotations)} if any(
            isinstance(annotation, dict) and annotation.get("segmentation")
            for annotation in annotations
        ):
            coco = validate_content(content, SCHEMA, path)
        case _:
            return None
    entries = {
        "images": [(image["id"], image["file_name"]) for image in coco["images"]],
        "categories": [(category["id"], category["name"]) for category in coco["categories"]],
    }
    for key, pairs in entries.items():
        names = defaultdict(list)
        for item_id, name in pairs:
            names[str(item_id)].append(name)
        if duplicates := [item_id for item_id in names if len(names[item_id]) > 1]:
            raise InputError(
                f"{path}: the id {format_truncated_list(duplicates)} is duplicated in '{key}', as "
                f"for {format_truncated_list(names[duplicates[0]])}. Export the file again with "
                "unique ids."
            )
    return coco


def get_category_names(coco: CocoFile) -> dict[str, str]:
    """Return the name of each category id, with numeric ids in numeric order."""
    names = {str(category["id"]): category["name"] for category in coco["categories"]}
    parents = [str(c.get("supercategory")) for c in coco["categories"] if str(c["id"]) != "0"]
    # Roboflow adds a category 0 that only groups the others.
    is_group = names.get("0") in [*map(normalize_class_name, parents)]
    if is_group and all(str(a["category_id"]) != "0" for a in coco["annotations"]):
        del names["0"]
    ids = sorted(names, key=lambda i: (int(i), "") if re.fullmatch(r"-?\d{1,99}", i) else (0, i))
    return {category_id: names[category_id] for category_id in ids}


def add_samples(
    source: SourceDataset, files: DatasetFiles, path: Path, coco: CocoFile, indices: dict[str, int]
) -> None:
    """Add the images of one file. `indices` maps its category ids to class indices."""
    segmentations, boxes, missing = defaultdict(list), [], []
    for annotation in coco["annotations"]:
        if (index := indices.get(str(annotation["category_id"]))) is None:
            source.errors.append(
                f"{path}: annotation {annotation.get('id')} has category_id "
                f"{annotation['category_id']}, which is not in 'categories'. Add it there."
            )
        elif segmentation := annotation.get("segmentation"):
            segmentations[str(annotation["image_id"])].append((index, segmentation))
        else:
            boxes.append(f"annotation {annotation.get('id')}")
    image_ids: dict[Path, Id] = {}
    for image in coco["images"]:
        shapes = segmentations.pop(str(image["id"]), [])
        if image_path := files.find_image(image["file_name"], path):
            if (first_id := image_ids.setdefault(image_path, image["id"])) != image["id"]:
                source.errors.append(
                    f"{path}: the image ids {first_id} and {image['id']} both name "
                    f"{files.get_name(image_path)}. List each image file once."
                )
                continue
            draw = partial(draw_mask, path, image, shapes)
            split = detect_split(files.get_parts(path)) or files.get_split(image_path)
            source.samples.append(files.create_sample(image_path, path, split, draw))
        else:
            missing.append(image["file_name"])
    orphans = [f"image_id {key}" for key, shapes in segmentations.items() for _ in shapes]
    source.add_warning(orphans, f"{path.name} has annotations of unlisted images, left out")
    source.add_warning(boxes, f"{path.name} has boxes without a segmentation, left out")
    source.add_warning(missing, f"{path.name} lists images that are missing")


def read_dataset(files: DatasetFiles) -> SourceDataset | None:
    contents: dict[Path, CocoFile] = {}
    for path in files.list_annotations(".json"):
        is_subset = contents and path.name.startswith("person_keypoints")  # of instances_*.json
        if not is_subset and (coco := read_coco_file(path)):
            contents[path] = coco
    if not contents:
        return None
    categories = {path: get_category_names(coco) for path, coco in contents.items()}
    class_names = dict.fromkeys(name for names in categories.values() for name in names.values())
    table = create_shape_class_table(class_names, [*contents][-1])
    source = SourceDataset("COCO JSON", class_table=table, used_files={*contents})
    indices = {entry.name: 0 if is_background(entry.name) else entry.id for entry in table.entries}
    for path, coco in contents.items():
        category_indices = {key: indices[name] for key, name in categories[path].items()}
        add_samples(source, files, path, coco, category_indices)
    source.add_warning(files.list_unlabeled_images(source), "Images without annotations, left out")
    return source
