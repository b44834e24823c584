"""LabelMe: one JSON file of shapes for each image."""

import base64
import math
from functools import partial
from pathlib import Path
from typing import Annotated

from PIL import Image, ImageDraw
from pydantic import BaseModel, Field, TypeAdapter

from deeplab.datasets.class_table import (
    IGNORE_NAME,
    ClassName,
    create_shape_class_table,
    is_background,
)
from deeplab.datasets.readers.geometry import (
    assign_classes,
    check_patch_size,
    check_points,
    create_canvas,
    resolve_mask_size,
)
from deeplab.datasets.source import (
    DatasetFiles,
    Sample,
    Size,
    SourceDataset,
    get_stem,
    normalize_name,
)
from deeplab.errors import InputError
from deeplab.images import IGNORE_INDEX, open_image
from deeplab.parsing import read_json, validate_content

LINE_WIDTH, POINT_RADIUS = 10, 5  # as in LabelMe's own converter


class Shape(BaseModel):
    label: ClassName
    points: Annotated[list[tuple[float, float]], Field(min_length=1)]
    shape_type: str | None = None
    mask: str | None = None


class LabelMeFile(BaseModel):
    shapes: list[Shape]
    imagePath: str | None = None
    imageData: str | None = None
    imageWidth: int | None = None
    imageHeight: int | None = None


SCHEMA = TypeAdapter(LabelMeFile)


def draw_shape(canvas: Image.Image, shape: Shape, index: int) -> None:
    draw, points = ImageDraw.Draw(canvas), shape.points
    check_points(points, canvas.size)
    xs, ys = zip(*points, strict=True)
    match shape.shape_type or "polygon":
        case "polygon" | "oriented_rectangle":
            draw.polygon(points, index, index)
        case "rectangle":
            draw.rectangle((min(xs), min(ys), max(xs), max(ys)), index)
        case "circle":
            draw.circle(points[0], math.dist(points[0], points[1]), index)
        case "line" | "linestrip":
            draw.line(points, index, LINE_WIDTH)
        case "point" | "points":
            for point in points:
                draw.circle(point, POINT_RADIUS, index)
        case "mask":
            patch = open_image(base64.b64decode(shape.mask or ""), "its mask")
            check_patch_size(patch.size, canvas.size)
            patch = patch.convert("L").point(lambda value: 255 * (value > 0))
            canvas.paste(index, (int(min(xs)), int(min(ys))), patch)
        case shape_type:
            raise ValueError(f"unknown shape_type '{shape_type}'")


def draw_mask(path: Path, indices: dict[str, int], size: Size) -> Image.Image:
    content, location = validate_content(read_json(path), SCHEMA, path), "imageWidth or imageHeight"
    try:
        size = resolve_mask_size(content.imageWidth, content.imageHeight, size)
        canvas = create_canvas(size, len(content.shapes))
        for shape_number, shape in enumerate(content.shapes, 1):
            location = f"shape {shape_number}"
            draw_shape(canvas, shape, shape_number)
    except (LookupError, TypeError, ValueError, InputError) as error:
        raise InputError(f"{path}: {location} is invalid ({error}). Correct it.") from None
    return assign_classes(canvas, [indices[normalize_name(s.label)] for s in content.shapes])


def read_embedded_image(path: Path) -> bytes:
    return base64.b64decode(read_json(path)["imageData"])


def read_dataset(files: DatasetFiles) -> SourceDataset | None:
    source, missing = SourceDataset("LabelMe JSON"), []
    indices: dict[str, int] = {}  # filled in below, after all labels are read
    label_paths: dict[str, Path] = {}  # a file that uses each label
    for path in files.list_annotations(".json"):
        try:
            if not isinstance(content := read_json(path), dict) or "shapes" not in content:
                continue
            content = validate_content(content, SCHEMA, path)
        except InputError as error:
            source.errors.append(str(error))
            continue
        source.used_files.add(path)
        label_paths |= {shape.label: path for shape in content.shapes}
        draw, name = partial(draw_mask, path, indices), files.get_name(path)
        split = files.get_split(path)
        # Users rename both files of a pair, which leaves imagePath stale.
        same_stem = files.images_by_stem.get(get_stem(path), [])
        siblings = [image for image in same_stem if image.parent == path.parent]
        reference = siblings[0].name if len(siblings) == 1 else content.imagePath or path.name
        image = files.find_image(reference, path)
        # The embedded image is more reliable than a file of that name in another directory.
        if image and (siblings or not content.imageData):
            source.samples.append(files.create_sample(image, path, split, draw))
        elif content.imageData:
            read_image = partial(read_embedded_image, path)
            source.samples.append(Sample(name, read_image, name, draw, split, is_drawn=True))
        else:
            missing.append(name)
    if not (source.samples or source.errors or missing):
        return None
    # A class list in any other directory belongs to another export. Labels are matched by name,
    # so the lists need not agree on the order.
    ancestors = {directory for path in label_paths.values() for directory in path.parents}
    class_list = files.find_class_table([], [p for p in files.class_lists if p.parent in ancestors])
    # Labels are typed by hand, so "Dog" and "dog" are one class.
    labels = {normalize_name(label): label for label in sorted({*label_paths} - {IGNORE_NAME})}
    if class_list:
        table = create_shape_class_table([e.name for e in class_list.entries], class_list.origin)
    else:
        table = create_shape_class_table([labels[key] for key in sorted(labels)], files.root)
    source.class_table = table
    indices |= {normalize_name(entry.name): entry.id for entry in table.entries}
    indices[IGNORE_NAME] = IGNORE_INDEX
    for key in sorted(labels.keys() - indices.keys()):
        indices[key], label = 0, labels[key]
        if not is_background(label):
            source.errors.append(
                f"{label_paths[label]}: the label '{label}' is not in {table.origin}. Add it there."
            )
    source.add_warning(files.list_unlabeled_images(source), "Images without annotations, left out")
    source.add_warning(missing, "Annotations without an image, left out")
    return source
