"""Synthetic images of shapes, so that the demo needs no download."""

from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image, ImageDraw

from deeplab.filesystem import (
    create_directory,
    get_cache_directory,
    translate_write_errors,
    write_atomically,
)

CLASS_NAMES = ("background", "disc", "square", "triangle")
BASE_COLORS = ((200, 70, 60), (70, 170, 90), (70, 100, 210))


def create_scene(
    random: np.random.Generator, width: int, height: int
) -> tuple[Image.Image, Image.Image]:
    background = random.integers(60, 190, (4, 5, 1)) + random.integers(-20, 20, (4, 5, 3))
    image = Image.fromarray(background.astype(np.uint8)).resize((width, height))
    mask = Image.new("L", image.size)
    for class_index in random.integers(1, 4, 3).tolist():
        radius = min(width, height) * random.uniform(0.2, 0.33)
        circle = (width * random.uniform(0.1, 0.9), height * random.uniform(0.1, 0.9), radius)
        color = tuple((BASE_COLORS[class_index - 1] + random.integers(-45, 45, 3)).tolist())
        side_count, angle = (60, 4, 3)[class_index - 1], random.uniform(0, 360)
        for canvas, fill in ((image, color), (mask, class_index)):
            ImageDraw.Draw(canvas).regular_polygon(circle, side_count, angle, fill)
    noisy = np.asarray(image) + random.normal(0, 8, (height, width, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), mask


def write_shapes(
    directory: Path, counts: dict[str, int], size: tuple[int, int], seed: int = 0
) -> Path:
    random = np.random.default_rng(seed)
    for split, count in counts.items():
        for subdirectory in ("images", "masks"):
            create_directory(directory / subdirectory / split)
        for index in range(count):
            image, mask = create_scene(random, *size)
            image.save(directory / "images" / split / f"{index:04}.jpg", quality=90)
            mask.save(directory / "masks" / split / f"{index:04}.png")
    (directory / "classes.txt").write_text("\n".join(CLASS_NAMES) + "\n")
    return directory


def generate_cached_shapes() -> Path:
    directory = get_cache_directory() / "shapes"
    create_directory(directory.parent)
    with translate_write_errors(directory), FileLock(directory.with_suffix(".lock")):
        if not directory.is_dir():
            with write_atomically(directory) as partial_path:
                write_shapes(partial_path, {"train": 400, "val": 24}, (225, 193))
    return directory


if __name__ == "__main__":
    print(generate_cached_shapes())
