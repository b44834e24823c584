"""The input of every reader (DatasetFiles) and its output (SourceDataset)."""

import errno
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import combinations, product
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from PIL import Image

from deeplab import tiff
from deeplab.config import DatasetConfig
from deeplab.datasets.class_table import CLASS_LIST_NAME, ClassTable, read_class_table
from deeplab.datasets.mask_files import open_mask
from deeplab.errors import InputError, format_truncated_list
from deeplab.filesystem import read_bytes
from deeplab.images import SUFFIXES, read_channels
from deeplab.parsing import parse_yaml, read_text
from deeplab.rasters import MAX_BANDS, Channels

type Size = tuple[int, int]  # width, height
type MaskReader = Callable[[Size], Image.Image]
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainannot"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valannot", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing", "testannot"), "test"),
}
EXCLUDED_DIRECTORIES = ("__MACOSX", "__pycache__", "@eaDir")
YAML_SUFFIXES = (".yaml", ".yml")


@dataclass(slots=True)
class Sample:
    name: str
    read_image: Callable[[], bytes]
    mask_name: str
    read_mask: MaskReader  # takes the upright image's size, which drawn masks need
    split: str | None
    is_drawn: bool = False  # annotation tools display the image upright
    image_paths: tuple[Path, ...] = ()  # several if each holds one band
    annotation: Path | None = None
    page: tiff.Page | None = None
    stack_name: str | None = None

    def read_channels(self) -> Channels:
        if len(self.image_paths) < 2:
            file = self.image_paths[0] if self.image_paths else self.read_image()
            return read_channels(file, self.name, self.page)
        parts = [read_channels(path, path) for path in self.image_paths[: MAX_BANDS + 1]]
        if len(parts) > MAX_BANDS or {p.array.shape for p in parts} != {
            (*parts[0].array.shape[:2], 1)
        }:
            raise InputError(
                f"{self.name}: the channel files of a case must be greyscale, equal in size, and "
                f"at most {MAX_BANDS}."
            )
        return parts[0]._replace(array=np.dstack([part.array for part in parts]), original=None)


@dataclass
class SourceDataset:
    layout: str
    samples: list[Sample] = field(default_factory=list)
    class_table: ClassTable | None = None
    ignored_values: tuple[int, ...] = ()  # mask values that the format defines as ignored
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    listed_images: dict[str, set[Path]] = field(default_factory=dict)  # by split
    used_files: set[Path] = field(default_factory=set)  # besides those that the samples name

    def add_warning(self, names: Sequence[object], description: str) -> None:
        if names:
            self.warnings.append(f"{description} ({len(names)}): {format_truncated_list(names)}")


def normalize_name(text: str) -> str:
    """Remove differences of case and Unicode normalization, which vary between file systems."""
    return unicodedata.normalize("NFC", text).casefold()


def get_stem(path: Path) -> str:
    """Some tools URL-encode the names of label files, but not those of the images."""
    return normalize_name(unquote(path.stem))


def split_words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", normalize_name(text))


def detect_split(parts: Sequence[str]) -> str | None:
    """Return the split that the innermost of the path components `parts` names."""
    for part in reversed(parts):
        splits = {SPLIT_WORDS[word] for word in split_words(part) if word in SPLIT_WORDS}
        if len(splits) == 1:
            return splits.pop()
    return None


def list_files(root: Path, ancestors: tuple[Path, ...] = ()) -> list[Path]:
    """List files recursively and sorted, without hidden files, symlink loops, runs and records."""
    if not root.is_dir():
        return [root]
    resolved = root.resolve()
    if any(ancestor.is_relative_to(resolved) for ancestor in ancestors):
        return []
    try:
        entries = sorted(os.scandir(root), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"{root}: {error.strerror}. Make it readable, or move it.") from None
    if ancestors and any(e.name == "run.json" or e.name.endswith("-index.npy") for e in entries):
        return []
    if ancestors and root.is_symlink() and resolved.is_relative_to(ancestors[0]):
        # Two directories that link to each other are each listed under their own path only.
        targets = {Path(entry.path).resolve() for entry in entries if entry.is_symlink()}
        if targets & {*ancestors} - {*resolved.parents}:
            return []
    files = []
    for entry in entries:
        if not entry.name.startswith(".") and entry.name not in EXCLUDED_DIRECTORIES:
            path = Path(entry.path)
            try:
                files += list_files(path, (*ancestors, resolved)) if entry.is_dir() else [path]
            except OSError as error:
                files += [] if error.errno == errno.ELOOP else [path]
    return files


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def read_mask_file(path: Path, _: Size, page: tiff.Page | None = None) -> Image.Image:
    return open_mask(path, page)


def find_yaml_root(path: Path) -> Path:
    """YOLO's `path` key names the dataset's directory, but is often that of another machine."""
    match parse_yaml(read_text(path), path):
        case {"path": str(root)} if os.path.isdir(path.parent / root):
            return (path.parent / root).resolve()
    return path.parent


def strip_punctuation(name: str) -> str:
    """ADE20K ships one class list twice, punctuated differently."""
    return re.sub(r"\W", "", name)


def check_class_list_conflicts(paths: Iterable[Path]) -> None:
    """Raise if two directories' lists give one mask value or color to different classes."""
    tables = {}
    for path in paths:
        with suppress(InputError):  # --classes can replace a file that is not a class list
            tables[path] = read_class_table(path).entries
    for first, second in combinations(tables, 2):
        if first.parent == second.parent or tables[first] == tables[second]:
            continue
        for a, b in product(tables[first], tables[second]):
            is_same_name = strip_punctuation(a.name) == strip_punctuation(b.name)
            if is_same_name != (a.id == b.id) or (
                is_same_name and a.color and b.color and a.color != b.color
            ):
                raise InputError(
                    f"{first}, {second}: assign different mask values or colours to '{a.name}', "
                    "so no one class list fits both directories. Export all annotations with one "
                    "class list, or train on one directory and evaluate on the other, which "
                    "matches classes by name."
                )


class DatasetFiles:
    """The files of a dataset, listed once for all readers."""

    def __init__(self, source_path: Path, config: DatasetConfig) -> None:
        for path in (source_path, config.masks, config.classes):
            if path and not path.exists():
                raise InputError(f"{path}: no such file or directory. Check the path.")
        is_yaml = source_path.suffix.lower() in YAML_SUFFIXES and not source_path.is_dir()
        self.dataset_yaml = source_path if is_yaml else None
        source_path = find_yaml_root(source_path) if is_yaml else source_path
        self.root = source_path if source_path.is_dir() else source_path.parent
        self.config = config
        self.files = self.annotations = list_files(source_path)
        self.annotation_root = self.root
        if masks := config.masks:
            if not masks.is_relative_to(self.root):
                # `masks` is resolved. If the source links to it, its files must compare equal to
                # the listed ones, or they would be read as images too.
                directories = {d for p in {f.parent for f in self.files} for d in (p, *p.parents)}
                aliases = (path for path in sorted(directories) if path.resolve() == masks)
                masks = next(aliases, masks)
            self.annotations, self.annotation_root = list_files(masks), masks.parent

    def list_annotations(self, *suffixes: str) -> list[Path]:
        return [path for path in self.annotations if path.suffix.lower() in suffixes]

    def get_parts(self, path: Path) -> tuple[str, ...]:
        root = self.root if path.is_relative_to(self.root) else self.annotation_root
        return path.relative_to(root, walk_up=True).parts

    def get_name(self, path: Path) -> str:
        return "/".join(self.get_parts(path))

    def get_split(self, path: Path) -> str | None:
        return detect_split(self.get_parts(path)[:-1])

    @cached_property
    def class_lists(self) -> list[Path]:
        paths = dict.fromkeys(self.files + self.annotations)
        return [path for path in paths if CLASS_LIST_NAME.fullmatch(path.name.lower())]

    def find_class_table(
        self, annotations: Iterable[Path], class_lists: list[Path] | None = None
    ) -> ClassTable | None:
        """Read --classes, or else the topmost of `class_lists`, for the values in `annotations`."""
        paths = self.class_lists if class_lists is None else class_lists
        list_directories = {path.parent for path in paths}
        # For each annotation directory, its ancestors that contain a list, innermost first.
        scopes = [
            [d for d in (directory, *directory.parents) if d in list_directories]
            for directory in {path.parent for path in annotations}
        ]
        innermost = {scope[0] for scope in scopes if scope}
        check_class_list_conflicts(path for path in paths if path.parent in innermost)
        if self.config.masks:  # exclude the lists of other exports
            paths = [path for path in paths if any(path.parent in s for s in scopes)] or paths
        if self.config.classes:
            return read_class_table(self.config.classes)
        if not paths:
            return None
        min_depth = min(len(path.parts) for path in paths)
        tables = [read_class_table(path) for path in paths if len(path.parts) == min_depth]
        if len({tuple((e.id, strip_punctuation(e.name)) for e in t.entries) for t in tables}) > 1:
            raise InputError(
                f"{format_truncated_list([table.origin for table in tables])}: list different "
                "classes. Pass --classes the file that describes all of the annotations."
            )
        return max(tables, key=lambda table: table.entries[0].color is not None)

    @cached_property
    def images(self) -> list[Path]:
        return [path for path in self.files if is_image(path)]

    @cached_property
    def images_by_stem(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path in self.images:
            index[get_stem(path)].append(path)
        return index

    @cached_property
    def images_by_directory(self) -> dict[str, dict[str, list[Path]]]:
        """Return {name of the parent directory: {stem: images}}."""
        index: dict[str, dict[str, list[Path]]] = defaultdict(dict)
        for path in self.images:
            index[normalize_name(path.parent.name)].setdefault(get_stem(path), []).append(path)
        return index

    @cached_property
    def image_splits(self) -> set[str | None]:
        return {*map(self.get_split, self.images)}

    def list_unlabeled_images(self, source: SourceDataset) -> list[str]:
        used = {path for s in source.samples for path in (*s.image_paths, s.annotation)}
        return [self.get_name(path) for path in self.images if path not in used]

    def find_image(
        self, reference: str, annotation: Path, excluded: Set[Path | None] = frozenset()
    ) -> Path | None:
        """Find the image that `annotation` calls `reference`, whose directories may be stale."""
        reference_parts = [normalize_name(part) for part in re.split(r"[\\/]", reference)]
        split = detect_split(reference_parts[:-1]) or detect_split(self.get_parts(annotation))

        def compute_similarity(path: Path) -> tuple[int, bool, int]:
            parts = [normalize_name(part) for part in path.parts]
            suffix_length = len(os.path.commonprefix([parts[::-1], reference_parts[::-1]]))
            prefix_length = len(os.path.commonprefix([path.parts, annotation.parts]))
            return suffix_length, self.get_split(path) == split, prefix_length

        # A missing image must not be replaced by one of its name in another directory or split.
        directory = "".join(reference_parts[-2:-1])
        index = self.images_by_directory.get(directory, self.images_by_stem)
        candidates = index.get(get_stem(Path(reference_parts[-1])), [])
        candidates = [path for path in candidates if path not in excluded]
        if split and split in self.image_splits:
            candidates = [path for path in candidates if self.get_split(path) in (split, None)]
        matches = sorted(candidates, key=compute_similarity)
        if len(matches) > 1 and compute_similarity(matches[-1]) == compute_similarity(matches[-2]):
            raise InputError(
                f"{annotation}: '{reference}' could be {matches[-1]} or {matches[-2]}. "
                "Move the image that it does not describe out of the dataset."
            )
        return matches[-1] if matches else None

    def create_sample(
        self, image: Path, annotation: Path, split: str | None, draw_mask: MaskReader | None = None
    ) -> Sample:
        """Without `draw_mask`, `annotation` is a mask image."""
        read_image = partial(read_bytes, image)
        read_mask = draw_mask or partial(read_mask_file, annotation)
        name, mask_name = self.get_name(image), self.get_name(annotation)
        return Sample(
            name, read_image, mask_name, read_mask, split, bool(draw_mask), (image,), annotation
        )
