"""Images and mask files, paired by name. This covers ADE20K and Roboflow's mask export too."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

from deeplab.datasets.class_table import ClassInfo, ClassTable
from deeplab.datasets.source import (
    SPLIT_WORDS,
    DatasetFiles,
    SourceDataset,
    get_stem,
    is_image,
    normalize_name,
    split_words,
)
from deeplab.errors import format_truncated_list

IMAGE_WORDS = "images?|imgs?|jpegimages|pngimages|photos?|pictures?|inputs?|originals?|rgb|sat"
BAND_WORDS = "rgb_?n?ir|rgbn|rgbi|irrg|[nc]ir|ms|msi|mul|pan|sar|s[12]|bands|\\d+bands?"
MASK_WORDS = (
    "masks?|labels?|lbl|annotations?|anns?|(?:train|val|test)?annot|gts?|(?:ground_?)?truths?"
    "|segs?|segmentations?|segmaps?|trimaps?|targets?|manual|pedmasks|segmentationclass"
)


def compile_affix(words: str, suffixes: str) -> re.Pattern[str]:
    """Match `words` at either end of a stem, and `suffixes` at its end."""
    return re.compile(
        rf"^(?:{words})(?:[-_. ]|(?=\d))|(?:[-_. ]|(?<=\d))(?:{words}|{suffixes})\d?$"
    )


MASK_AFFIX = compile_affix(MASK_WORDS, "l|m|p")
ANY_AFFIX = compile_affix(f"{MASK_WORDS}|{IMAGE_WORDS}", f"l|m|p|training|test|{BAND_WORDS}")


def detect_role(*directory_names: str) -> str | None:
    """Return "mask" or "image", from the innermost directory name that indicates either."""
    for name in reversed(directory_names):
        for role, pattern in (("mask", MASK_WORDS), ("image", IMAGE_WORDS)):
            if any(re.fullmatch(pattern, word) for word in split_words(name)):
                return role
    return None


def strip_affixes(path: Path) -> str:
    stem = get_stem(Path(path.stem) if is_image(Path(path.stem)) else path)  # x.jpg.png
    return ANY_AFFIX.sub("", stem)


def partition_files(files: DatasetFiles) -> tuple[list[Path], list[Path]]:
    """Return (images, masks): by --masks, by directory, by stem, or by x.png next to x.jpg."""
    paths = [path for path in files.annotations if is_image(path)]
    if files.config.masks and (others := sorted({*files.images} - {*paths})):
        images = [path for path in others if detect_role(*files.get_parts(path)[:-1]) != "mask"]
        return images or others, paths
    roles = {path: detect_role(*files.get_parts(path)[:-1]) for path in paths}
    if "mask" in roles.values() and len({*roles.values()}) > 1:
        masks = {path for path in paths if roles[path] == "mask"}
    else:
        counts = Counter((path.parent, get_stem(path)) for path in files.images)
        masks = {path for path in paths if MASK_AFFIX.search(get_stem(path))} or {
            p for p in paths if p.suffix.lower() == ".png" and counts[p.parent, get_stem(p)] > 1
        }
    return [path for path in paths if path not in masks], sorted(masks)


def format_ambiguity_error(files: DatasetFiles, paths: list[Path]) -> str:
    return (
        f"{format_truncated_list([*map(files.get_name, paths)])}: can be paired in more than one "
        "way. Remove the extra files, or pass --masks the directory that has all the masks to use."
    )


def add_pairs(
    source: SourceDataset, files: DatasetFiles, images: list[Path], masks: list[Path]
) -> None:
    """Pair on the most specific (scope, stem) key first, then on less specific ones."""

    def get_directory_scope(path: Path) -> object:
        names = map(normalize_name, files.get_parts(path)[:-1])
        return files.get_split(path), *(
            n for n in names if not (n in SPLIT_WORDS or detect_role(n))
        )

    scopes: list[Callable[[Path], object]] = [get_directory_scope, files.get_split]
    if not any(map(files.get_split, masks)) or not any(map(files.get_split, images)):
        scopes.append(lambda _: None)
    stem_functions = (get_stem, get_stem), (get_stem, strip_affixes), (strip_affixes, strip_affixes)
    paired_masks: dict[object, Path] = {}
    for get_scope in scopes:
        for get_image_stem, get_mask_stem in stem_functions:
            groups: dict[object, tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
            for image in images:
                groups[get_scope(image), get_image_stem(image)][0].append(image)
            for mask in masks:
                groups[get_scope(mask), get_mask_stem(mask)][1].append(mask)
            images, masks = [], []
            for group_images, group_masks in groups.values():
                if len(group_images) == len(group_masks) == 1:
                    image, mask = group_images[0], group_masks[0]
                    split = files.get_split(image) or files.get_split(mask)
                    source.samples.append(files.create_sample(image, mask, split))
                    paired_masks[get_scope(image), strip_affixes(image)] = mask
                elif group_images and group_masks:
                    source.errors.append(format_ambiguity_error(files, group_images + group_masks))
                else:
                    images += group_images
                    masks += group_masks
    for mask in masks:
        keys = [(get_scope(mask), strip_affixes(mask)) for get_scope in scopes]
        if conflicts := [paired_masks[key] for key in keys if key in paired_masks]:
            source.errors.append(format_ambiguity_error(files, [conflicts[0], mask]))
    source.add_warning(sorted(map(files.get_name, images)), "Images without a mask, left out")
    source.add_warning(sorted(map(files.get_name, masks)), "Masks without an image, left out")


def read_dataset(files: DatasetFiles) -> SourceDataset | None:
    images, masks = partition_files(files)
    source = SourceDataset("image and mask files")
    if files.config.masks and len(images) == len(masks) == 1:
        source.samples.append(files.create_sample(images[0], masks[0], None))
    elif masks:
        add_pairs(source, files, images, masks)
    if not source.samples and not source.errors and (masks := files.list_annotations(".mat")):
        add_pairs(source := SourceDataset("image and MAT files"), files, images, masks)
    if not source.samples and not source.errors:
        return None
    source.used_files = {*masks}
    source.class_table = files.find_class_table(masks)
    if all(re.fullmatch(r"ADE_[a-z]+_\d{8}", path.stem) for path in masks):
        source.layout, source.ignored_values = "ADE20K", (0,)
        entries = [ClassInfo(value, str(value)) for value in range(1, 151)]
        source.class_table = source.class_table or ClassTable("ADE20K", entries, is_exact=True)
    return source
