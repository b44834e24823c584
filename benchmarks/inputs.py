"""Synthetic inputs for the benchmarks: the same scenes in each layout that `prepare` reads."""

import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from deeplab.datasets import tfrecord
from deeplab.datasets.synthetic import create_scene, write_shapes
from deeplab.images import encode_png

SMALL_SIZE = 500, 375
LAYOUTS = ("pairs", "colors", "voc", "cityscapes", "coco", "labelme", "yolo", "records")


def create_annotation(
    seed: int, num_classes: int, size: tuple[int, int]
) -> tuple[np.ndarray, list]:
    """Return a mask and its polygons. They do not match the image, as only the cost is measured."""
    random, mask, polygons = np.random.default_rng(seed), Image.new("L", size), []
    for label in random.integers(1, num_classes, 8).tolist():
        angles = np.linspace(0, 6.2, 30)
        points = np.stack([np.cos(angles), np.sin(angles)], 1) * random.uniform(40, 70, (30, 1))
        points += random.uniform(70, np.subtract(SMALL_SIZE, 70))
        polygons.append((label, points * size / SMALL_SIZE))
        ImageDraw.Draw(mask).polygon(polygons[-1][1].ravel().tolist(), label)
    return np.asarray(mask), polygons


def create_image(seed: int, size: tuple[int, int]) -> Image.Image:
    scene_size = [min(side, 1500) for side in size]
    return create_scene(np.random.default_rng(seed), *scene_size)[0].resize(size)


def create_parent_directory(path: Path) -> Path:
    """Return `path`, ready to be written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_class_list(directory: Path, num_classes: int) -> None:
    (directory / "classes.txt").write_text("\n".join(f"class{n}" for n in range(num_classes)))


def generate_dataset(
    root: Path,
    layout: str,
    image_count: int,
    num_classes: int = 21,
    size: tuple[int, int] = SMALL_SIZE,
    extension: str = "jpg",
) -> Path:
    suffix = f"{size[0]}x{size[1]}.{extension}"
    directory = root / f"{layout}-{image_count}-{num_classes}-{suffix.replace('.', '-')}"
    if directory.exists():
        return directory
    coco = {"images": [], "annotations": []}
    coco["categories"] = [{"id": n, "name": f"class{n}"} for n in range(1, num_classes)]
    for index in range(image_count):
        cached_path = create_parent_directory(root / f"scenes/{index}-{suffix}")
        mask, polygons = create_annotation(index, num_classes, size)
        if not cached_path.exists():
            create_image(index, size).save(cached_path, quality=90, compress_level=3)
        image_name, mask_name = {
            "voc": (f"JPEGImages/{index}.jpg", f"SegmentationClass/{index}.png"),
            "cityscapes": (f"left/{index}_leftImg8bit.jpg", f"gtFine/{index}_gtFine_labelIds.png"),
        }.get(layout, (f"images/{index}.{extension}", f"masks/{index}.png"))
        shutil.copy(cached_path, create_parent_directory(directory / image_name))
        if layout in ("pairs", "colors", "voc", "cityscapes"):
            values = np.dstack([mask * 12, mask * 5, 255 - mask]) if layout == "colors" else mask
            Image.fromarray(values).save(create_parent_directory(directory / mask_name))
        elif layout == "labelme":
            shapes = [
                {"label": f"class{label}", "points": points.tolist()} for label, points in polygons
            ]
            (directory / f"images/{index}.json").write_text(json.dumps({"shapes": shapes}))
        elif layout == "yolo":
            rows = [[label, *(points / size).ravel()] for label, points in polygons]
            text = "\n".join(" ".join(map(str, row)) for row in rows)
            create_parent_directory(directory / f"labels/{index}.txt").write_text(text)
        elif layout == "records":
            features = {
                tfrecord.IMAGE_KEY: cached_path.read_bytes(),
                tfrecord.MASK_KEY: encode_png(mask),
            }
            with (directory / "all.tfrecord").open("ab") as file:
                file.write(tfrecord.encode_record(features))
        else:
            coco["images"].append({"id": index, "file_name": f"{index}.jpg"})
            coco["annotations"] += [
                {"image_id": index, "category_id": label, "segmentation": [points.ravel().tolist()]}
                for label, points in polygons
            ]
    if layout == "coco":
        (directory / "instances.json").write_text(json.dumps(coco))
    if layout == "pairs":
        write_class_list(directory, num_classes)
    return directory


def generate_images(directory: Path, sizes: list[tuple[int, int]]) -> Path:
    for index, size in enumerate(sizes):
        if not (path := create_parent_directory(directory / f"{index}.jpg")).exists():
            create_image(index, size).save(path, quality=90)
    return directory


def generate_shapes(directory: Path, image_counts: dict[str, int], size: tuple[int, int]) -> Path:
    """Write the demo's learnable dataset, with the PyTorch baseline's class count."""
    if not directory.exists():
        write_shapes(directory, image_counts, size)
        write_class_list(directory, 21)
    return directory
