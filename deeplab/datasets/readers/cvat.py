"""CVAT for images 1.1: one XML file with polygons, ellipses and run-length masks."""

import re
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
from PIL import Image

from deeplab.datasets.class_table import parse_class_name
from deeplab.datasets.readers import geometry
from deeplab.datasets.readers.shapes import (
    ImageAnnotation,
    create_shape,
    create_shape_dataset,
    translate_format_errors,
)
from deeplab.datasets.source import DatasetFiles, SourceDataset, detect_split, is_image
from deeplab.errors import InputError
from deeplab.filesystem import read_bytes
from deeplab.parsing import read_xml

REGION_TAGS = ("polygon", "ellipse", "mask")


def draw_shape(tag: str, fields: dict[str, str], canvas: Image.Image, value: int) -> None:
    if tag == "polygon":
        points = [point.split(",") for point in fields["points"].split(";")]
        geometry.fill_polygon(canvas, value, np.array(points, float))
    elif tag == "ellipse":
        x, y, *radii = (float(fields[key]) for key in ("cx", "cy", "rx", "ry"))
        geometry.fill_ellipse(canvas, value, (x, y), radii, float(fields.get("rotation", 0)))
    else:
        left, top, width, height = (int(fields[key]) for key in ("left", "top", "width", "height"))
        geometry.check_patch_size((width, height), canvas.size)
        counts = [int(count) for count in fields["rle"].split(",")]
        geometry.check_counts(counts, width * height)
        # The runs are in row-major order, and the first is outside the mask.
        patch = (np.arange(len(counts)) % 2 == 1).repeat(counts).reshape(height, width)
        canvas.paste(value, (left, top), Image.fromarray(patch))


def parse_image(files: DatasetFiles, path: Path, element: Element) -> ImageAnnotation:
    name, split = element.attrib["name"], detect_split([element.get("subset", "")])
    shapes = []
    for child in sorted(element, key=lambda child: int(child.get("z_order", 0))):
        draw = partial(draw_shape, child.tag, child.attrib) if child.tag in REGION_TAGS else None
        shapes.append(create_shape(child.get("label"), child.tag, draw))
    size = int(element.get("width", 0)), int(element.get("height", 0))
    # The frames of a video are named without a suffix, and a project has a directory per subset.
    reference = name if is_image(Path(name)) else f"{name}.*"
    if subset := element.get("subset"):
        reference = f"{subset}/{reference}"
    return ImageAnnotation(path, name, files.find_image(reference, path), size, shapes, split)


def read_dataset(files: DatasetFiles) -> SourceDataset | None:
    annotations, names = [], []
    for path in files.list_annotations(".xml"):
        if not re.search(rb"<annotations[\s>]", read_bytes(path, 4096).replace(b"\0", b"")):
            continue
        root = read_xml(path)
        if root.find("track") is not None:
            raise InputError(f"{path}: has video tracks. Export it as 'CVAT for images 1.1'.")
        with translate_format_errors(path, "a label"):
            for label in root.iterfind("meta/*/labels/label"):
                if label.findtext("type", "any") in ("any", *REGION_TAGS):
                    names.append(parse_class_name(label.findtext("name")))
        for number, element in enumerate(root.iterfind("image"), 1):
            with translate_format_errors(path, f"image {number}"):
                annotations.append(parse_image(files, path, element))
    return create_shape_dataset("CVAT XML", files, annotations, names) if annotations else None
