"""A Supervisely project: meta.json, and DATASET/ann/NAME.json for each DATASET/img/NAME."""

import base64
import zlib
from functools import partial
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from deeplab.datasets.class_table import parse_class_name
from deeplab.datasets.readers import geometry
from deeplab.datasets.readers.shapes import (
    ImageAnnotation,
    create_shape,
    create_shape_dataset,
    translate_format_errors,
)
from deeplab.datasets.source import DatasetFiles, SourceDataset, normalize_name
from deeplab.images import open_image
from deeplab.parsing import read_json

REGION_TYPES = ("polygon", "bitmap", "alpha_mask")


def draw_object(fields: dict[str, Any], canvas: Image.Image, value: int) -> None:
    if bitmap := fields.get("bitmap"):
        data = base64.b64decode(bitmap["data"])
        if not data.startswith(b"\x89PNG"):
            data = zlib.decompressobj().decompress(data, 2**16 + 20 * canvas.width * canvas.height)
        image = open_image(data, "a bitmap")
        geometry.check_patch_size(image.size, canvas.size)
        image = image.convert("RGBA").getchannel("A") if image.has_transparency_data else image
        left, top = map(int, bitmap["origin"])
        canvas.paste(value, (left, top), Image.fromarray(np.asarray(image.convert("L")) > 0))
        return
    # Vertices are pixel indices, and a polygon includes its outline.
    rings = [fields["points"]["exterior"], *fields["points"].get("interior", [])]
    geometry.check_points(np.concatenate(rings), canvas.size)
    origin, size = geometry.find_bounds(np.array(rings[0], float), canvas.size)
    patch = Image.new("1", size)
    for index, ring in enumerate(rings):
        ImageDraw.Draw(patch).polygon(np.subtract(ring, origin).ravel().tolist(), int(index == 0))
    canvas.paste(value, origin, patch)


def read_dataset(files: DatasetFiles) -> SourceDataset | None:
    if not (paths := [p for p in files.list_annotations(".json") if p.parent.name == "ann"]):
        return None
    images = {normalize_name(str(path)): path for path in files.images}
    annotations, names = [], []
    for path in paths:
        if not isinstance(content := read_json(path), dict) or "objects" not in content:
            continue
        with translate_format_errors(path, "the annotation"):
            shapes = []
            for fields in content["objects"]:
                kind = fields["geometryType"]
                draw = partial(draw_object, fields) if kind in REGION_TYPES else None
                shapes.append(create_shape(fields["classTitle"], kind, draw))
            size = content["size"]["width"], content["size"]["height"]
        image = images.get(normalize_name(str(path.parent.with_name("img") / path.stem)))
        image = image or files.find_image(path.stem, path)
        annotations.append(ImageAnnotation(path, path.stem, image, size, shapes))
    if not annotations:
        return None
    meta_paths = [path for path in files.files if path.name == "meta.json"]
    for path in meta_paths:
        with translate_format_errors(path, "'classes'"):
            classes = [
                c for c in read_json(path)["classes"] if c["shape"] in ("any", *REGION_TYPES)
            ]
            names += [parse_class_name(fields["title"]) for fields in classes]
    source = create_shape_dataset("Supervisely", files, annotations, names)
    source.used_files |= {*meta_paths}
    return source
