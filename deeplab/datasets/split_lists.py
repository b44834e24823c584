"""Applies the text files that list each split's images, such as splits/train.txt."""

import re
from pathlib import Path

from deeplab.datasets.source import SPLIT_WORDS, DatasetFiles, SourceDataset, is_image
from deeplab.images import SUFFIXES
from deeplab.parsing import read_text

LIST_NAME = re.compile(
    rf"({'|'.join(SPLIT_WORDS)})(?:[-_]?(?:list|ids|files|images|names|set|split))?\.(?:txt|lst)"
)
# A line may continue with the mask's path.
IMAGE_PREFIX = re.compile(rf"(?i).*?(?:{'|'.join(map(re.escape, SUFFIXES))})(?=[\s,;\"]|$)")


def read_image_references(path: Path) -> list[str]:
    lines = (line.strip(' \t,;"\xa0') for line in read_text(path).splitlines())
    return [m[0] if (m := IMAGE_PREFIX.match(line)) else line for line in lines if line]


def add_split_list(source: SourceDataset, files: DatasetFiles, path: Path, split: str) -> None:
    missing, masks = [], {sample.annotation for sample in source.samples}
    for reference in read_image_references(path):
        name = reference if is_image(Path(reference)) else f"{reference}.*"
        if image := files.find_image(name, path, masks):
            source.listed_images.setdefault(split, set()).add(image)
        else:
            missing.append(reference)
    source.add_warning(missing, f"{files.get_name(path)} lists images that are missing")


def apply_split_lists(source: SourceDataset, files: DatasetFiles) -> None:
    """Use the lists that the reader found, or else those that are named after a split."""
    if not source.listed_images:
        annotations = {sample.annotation for sample in source.samples}
        for path in files.files:
            if (match := LIST_NAME.fullmatch(path.name.lower())) and path not in annotations:
                add_split_list(source, files, path, SPLIT_WORDS[match[1]])
    listed, samples, unlisted, overlap = source.listed_images, [], [], []
    for sample in source.samples:
        images = {*sample.image_paths}
        splits = [name for name in ("val", "test", "train") if images & listed.get(name, set())]
        if len(splits) > 1:
            overlap.append(sample.name)
        if images and not splits and (sample.split or "train") in listed:
            unlisted.append(sample.name)
        else:
            sample.split = splits[0] if splits else sample.split
            samples.append(sample)
    source.samples = samples
    source.add_warning(overlap, "Listed in several splits; kept in val, or else in test")
    source.add_warning(unlisted, "In no list, left out")
