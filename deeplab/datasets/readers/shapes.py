"""Builds a dataset from labelled shapes, for the readers that parse a tool's export."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from deeplab.datasets.class_table import (
    create_shape_class_table,
    is_background,
    parse_class_name,
    read_class_table,
)
from deeplab.datasets.readers.geometry import assign_classes, create_canvas, resolve_mask_size
from deeplab.datasets.source import DatasetFiles, Size, SourceDataset
from deeplab.errors import InputError

MALFORMED_ERRORS = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    ArithmeticError,
    OSError,
    zlib.error,
)


class Shape(NamedTuple):
    label: str
    kind: str
    draw: Callable[[Image.Image, int], None] | None  # fills a canvas with a value; None if no area


class ImageAnnotation(NamedTuple):
    path: Path
    reference: str  # the image's name in `path`
    image: Path | None
    size: tuple[int | None, int | None]
    shapes: list[Shape]  # from bottom to top
    split: str | None = None


@contextmanager
def translate_format_errors(path: Path, location: str) -> Iterator[None]:
    try:
        yield
    except MALFORMED_ERRORS as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            f"{path}: {location} is invalid ({cause}). Correct it, or export the file again."
        ) from None


def draw_mask(annotation: ImageAnnotation, indices: dict[str, int], size: Size) -> Image.Image:
    shapes = [
        (indices.get(shape.label, 0), shape.draw) for shape in annotation.shapes if shape.draw
    ]
    with translate_format_errors(annotation.path, f"the annotation of {annotation.reference}"):
        width, height = (int(side or 0) for side in annotation.size)
        canvas = create_canvas(resolve_mask_size(width, height, size), len(shapes))
        for number, (_, draw) in enumerate(shapes, 1):
            draw(canvas, number)
    return assign_classes(canvas, [index for index, _ in shapes])


def index_labels(
    source: SourceDataset, files: DatasetFiles, labels: dict[str, Path], listed: Iterable[str] = ()
) -> dict[str, int]:
    """Set the class table, and return each label's class index. `labels` maps to an example."""
    names, origin = [*dict.fromkeys([*listed, *sorted(labels)])], files.root
    if class_list := files.config.classes:
        names, origin = [entry.name for entry in read_class_table(class_list).entries], class_list
    source.class_table = create_shape_class_table(names, origin)
    indices = {entry.name: entry.id for entry in source.class_table.entries}
    source.errors += [
        f"{path}: the label '{label}' is not in {origin}. Add it there."
        for label, path in labels.items()
        if label not in indices and not is_background(label)
    ]
    return indices


def create_shape(
    label: object, kind: str, draw: Callable[[Image.Image, int], None] | None
) -> Shape:
    return Shape(parse_class_name(label) if draw else "", kind, draw)


def create_shape_dataset(
    layout: str, files: DatasetFiles, annotations: list[ImageAnnotation], listed: Iterable[str] = ()
) -> SourceDataset:
    """`listed` has the class names that the export declares, in order."""
    source = SourceDataset(layout, used_files={annotation.path for annotation in annotations})
    shapes = [(annotation, shape) for annotation in annotations for shape in annotation.shapes]
    labels = {shape.label: annotation.path for annotation, shape in shapes if shape.draw}
    indices = index_labels(source, files, labels, listed)
    skipped = [f"{shape.kind} in {a.reference}" for a, shape in shapes if not shape.draw]
    source.add_warning(skipped, "Boxes, lines, points and other shapes without a region, left out")
    for annotation in annotations if labels else ():
        if image := annotation.image:
            split = annotation.split or files.get_split(annotation.path) or files.get_split(image)
            draw = partial(draw_mask, annotation, indices)
            source.samples.append(files.create_sample(image, annotation.path, split, draw))
    missing = [annotation.reference for annotation in annotations if not annotation.image]
    source.add_warning(missing, "Annotations without an image, left out")
    source.add_warning(files.list_unlabeled_images(source), "Images without annotations, left out")
    return source
