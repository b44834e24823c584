"""Label Studio's JSON export: a list of tasks with brush, polygon and ellipse regions."""

import re
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from PIL import Image

from deeplab.datasets.readers import geometry
from deeplab.datasets.readers.shapes import (
    ImageAnnotation,
    create_shape,
    create_shape_dataset,
    translate_format_errors,
)
from deeplab.datasets.source import DatasetFiles, SourceDataset, is_image
from deeplab.filesystem import read_bytes
from deeplab.parsing import read_json

UPLOAD_PREFIX = re.compile(r"(?:^|.*/)[0-9a-f]{8}-")


def decode_brush(encoded: list[int], width: int, height: int) -> np.ndarray:
    """Decode the bit stream of @thi.ng/rle-pack, which holds RGBA pixels. Return their alpha."""
    bits, offset = f"{int.from_bytes(bytes(map(int, encoded))):0{8 * len(encoded)}b}", 0

    def read_integer(bit_count: int) -> int:
        nonlocal offset
        if (offset := offset + bit_count) > len(bits):
            raise ValueError("the brush's rle is truncated")
        return int(bits[offset - bit_count : offset], 2)

    length, word_size = read_integer(32), read_integer(5) + 1
    if length != 4 * width * height or word_size != 8:
        raise ValueError(f"the brush's rle is not {width}x{height} RGBA pixels")
    run_sizes, output = [read_integer(4) + 1 for _ in range(4)], bytearray()
    while len(output) < length:
        is_repeated = read_integer(1)
        count = read_integer(run_sizes[read_integer(2)]) + 1
        if is_repeated:
            output += read_integer(8).to_bytes() * count
        else:
            output += read_integer(8 * count).to_bytes(count)
    return np.frombuffer(output, np.uint8, length)[3::4].reshape(height, width)


def draw_region(fields: dict[str, Any], canvas: Image.Image, value: int) -> None:
    scale = np.divide(canvas.size, 100)  # coordinates are percentages
    if "rle" in fields:
        alpha = decode_brush(fields["rle"], *canvas.size)
        # Strokes are anti-aliased, and their opacity varies.
        canvas.paste(value, (0, 0), Image.fromarray(alpha > alpha.max() // 2))
    elif "points" in fields:
        geometry.fill_polygon(canvas, value, np.array(fields["points"], float) * scale)
    else:
        center, radii = scale * [[fields["x"], fields["y"]], [fields["radiusX"], fields["radiusY"]]]
        geometry.fill_ellipse(canvas, value, center, radii, fields.get("rotation", 0))


def parse_task(
    files: DatasetFiles, path: Path, task: dict[str, Any], results: list[dict[str, Any]]
) -> ImageAnnotation:
    urls = [
        unquote(url).replace("?d=", "").partition("?")[0] for url in map(str, task["data"].values())
    ]
    if len(urls := [url for url in urls if is_image(Path(url))]) != 1:
        raise ValueError(f"its data names {len(urls)} image files, not one")
    image = files.find_image(urls[0], path) or files.find_image(
        UPLOAD_PREFIX.sub("", urls[0]), path
    )
    # A region whose labels come from a separate <Labels> tag has several results with one id.
    regions: dict[object, dict[str, Any]] = {}
    for index, result in enumerate(results):
        regions.setdefault(result.get("id", index), {"type": result["type"]}).update(
            result.get("value", {})
        )
    shapes = []
    for fields in regions.values():
        labels = [label for key in fields if key.endswith("labels") for label in fields[key]]
        is_region = fields.keys() & {"rle", "points", "radiusX"}
        if is_region and len(labels) != 1:
            raise ValueError(f"a region has {len(labels)} labels, not one")
        draw = partial(draw_region, fields) if is_region else None
        shapes.append(create_shape(next(iter(labels), None), fields["type"], draw))
    sizes = ((r["original_width"], r["original_height"]) for r in results if "original_width" in r)
    return ImageAnnotation(path, urls[0], image, next(sizes, (None, None)), shapes)


def read_dataset(files: DatasetFiles) -> SourceDataset | None:
    annotations, unfinished, repeated = [], [], []
    for path in files.list_annotations(".json"):
        if not re.match(rb"[\s\x80-\xff]*\[", read_bytes(path, 4096).replace(b"\0", b"")):
            continue
        match tasks := read_json(path):
            case [{"data": dict(), "annotations": list()}, *_]:
                pass
            case _:
                continue
        for number, task in enumerate(tasks, 1):
            with translate_format_errors(path, f"task {number}"):
                name = f"task {task.get('id', number)}"
                if not (done := [a for a in task["annotations"] if not a.get("was_cancelled")]):
                    unfinished.append(name)
                    continue
                repeated += [name] * (len(done) > 1)
                done.sort(key=lambda a: (bool(a.get("ground_truth")), a.get("updated_at") or ""))
                annotations.append(parse_task(files, path, task, done[-1]["result"]))
    if not annotations and not unfinished:
        return None
    source = create_shape_dataset("Label Studio JSON", files, annotations)
    source.add_warning(unfinished, "Tasks that are skipped or not annotated, left out")
    source.add_warning(
        repeated, "Tasks with several annotations; the ground truth or latest is used"
    )
    return source
