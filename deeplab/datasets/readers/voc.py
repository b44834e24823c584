"""PASCAL VOC with or without SBD, and the exports of CVAT and LabelMe that copy its layout."""

from collections import defaultdict
from pathlib import Path

from deeplab.datasets.class_table import read_class_table
from deeplab.datasets.source import (
    DatasetFiles,
    SourceDataset,
    detect_split,
    is_image,
    normalize_name,
)
from deeplab.datasets.split_lists import read_image_references
from deeplab.filesystem import get_resource_directory

# In order of priority, for an image with several masks. VOC's own masks mark the borders.
MASK_DIRECTORIES = ("segmentationclasspng", "segmentationclass", "segmentationclassaug", "cls")


def read_split_lists(paths: list[Path]) -> dict[str | None, dict[str, str]]:
    """Return {split: {normalized stem: stem}}."""
    split_lists: dict[str | None, dict[str, str]] = defaultdict(dict)
    for path in paths:
        names = map(Path, read_image_references(path))
        stems = [name.stem if is_image(name) else name.name for name in names]
        split_lists[detect_split([path.stem])] |= {normalize_name(stem): stem for stem in stems}
    return split_lists


def get_directory_name(path: Path) -> str:
    return normalize_name(path.parent.name)


def read_dataset(files: DatasetFiles) -> SourceDataset | None:
    mask_paths = [
        path
        for directory in reversed(MASK_DIRECTORIES)
        for path in files.list_annotations(".mat" if directory == "cls" else ".png")
        if get_directory_name(path) == directory
    ]
    image_paths = [p for p in files.images if get_directory_name(p) in ("jpegimages", "img")]
    if not mask_paths or not image_paths:
        return None
    # CVAT can export one VOC tree for each split, so a stem is unique only within a split.
    masks = {(files.get_split(path), normalize_name(path.stem)): path for path in mask_paths}
    images = {(files.get_split(path), normalize_name(path.stem)): path for path in image_paths}
    text_files = [path for path in files.files if path.suffix.lower() == ".txt"]
    sbd_roots = {path.parent.parent for path in mask_paths if path.suffix.lower() == ".mat"}
    voc_lists = [path for path in text_files if get_directory_name(path) == "segmentation"]
    sbd_lists = [p for p in text_files if p.parent in sbd_roots and p.stem in ("train", "val")]
    lists = read_split_lists(voc_lists or sbd_lists)

    source = SourceDataset("PASCAL VOC", class_table=files.find_class_table(masks.values()))
    # VOC's XML files have boxes, and the masks that another supersedes are not read.
    source.used_files = {*mask_paths, *files.list_annotations(".xml")}
    unpaired, unlisted = [], []
    for (directory_split, stem), path in masks.items():
        split = next((name for name in ("val", "test", "train") if stem in lists[name]), None)
        is_sbd = get_directory_name(path) in MASK_DIRECTORIES[2:]
        split = split or directory_split or ("train" if is_sbd and lists["val"] else None)
        if (directory_split, stem) not in images:
            unpaired.append(files.get_name(path))
        elif not split and lists["train"] and stem not in lists[None]:
            unlisted.append(files.get_name(path))
        else:
            source.samples.append(files.create_sample(images[directory_split, stem], path, split))
    overlap = [name for stem, name in lists["train"].items() if stem in lists["val"]]
    stems = {stem for _, stem in masks}
    missing = {name for names in lists.values() for key, name in names.items() if key not in stems}
    source.add_warning(sorted(overlap), "The train and val lists overlap; left out of training")
    source.add_warning(sorted(missing), "Listed, but the files are missing")
    source.add_warning(unpaired, "Masks without an image, left out")
    source.add_warning(unlisted, "In no list, left out")
    # Other datasets use this layout too, and must not get VOC's class names.
    has_voc_stems = all(stem[:2] == "20" and stem[4:5] == "_" for stem in stems)
    if not source.class_table and (sbd_roots or has_voc_stems):
        table = read_class_table(get_resource_directory("data") / "voc.csv")
        source.class_table = table._replace(is_exact=True)
    return source
