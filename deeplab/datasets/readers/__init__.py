"""One reader for each dataset layout.

To add a layout, create one module in this package, and add its name to READERS:

    def read_dataset(files: DatasetFiles) -> SourceDataset | None:
        if not (masks := files.list_annotations(".xyz")):
            return None  # not this layout, so the next reader is tried
        source = SourceDataset("XYZ", class_table=files.find_class_table(masks))
        for mask in masks:
            if image := files.find_image(mask.name, mask):
                draw = partial(draw_mask, mask)  # takes the image's size, returns a PIL image
                source.samples.append(files.create_sample(image, mask, files.get_split(mask), draw))
        return source
"""

from contextlib import suppress
from importlib import import_module

from deeplab.datasets.source import DatasetFiles, Sample, SourceDataset
from deeplab.datasets.split_lists import apply_split_lists
from deeplab.datasets.stacks import expand_stacks
from deeplab.datasets.unused_files import format_no_layout_error, list_unused_annotations
from deeplab.errors import InputError, format_truncated_list

# In order of priority. Mask images precede shapes, since exports often contain both.
SHAPE_READERS = ("coco", "cvat", "label_studio", "supervisely", "yolo", "labelme")
READERS = (
    *("tfrecords", "cityscapes", "voc", "nnunet", "class_directories", "image_mask_pairs"),
    *(*SHAPE_READERS, "labelme_export"),
)


def run_reader(name: str, files: DatasetFiles) -> SourceDataset | None:
    return import_module(f"{__name__}.{name}").read_dataset(files)


def check_unique_annotations(source: SourceDataset) -> None:
    first_samples: dict[tuple[str, str | None], Sample] = {}
    for sample in source.samples:
        if (other := first_samples.setdefault((sample.name, sample.split), sample)) is not sample:
            raise InputError(
                f"{sample.name}: is labelled twice, by {other.mask_name} and {sample.mask_name}. "
                "Remove one annotation, or pass --masks the file or directory that has all the "
                "annotations to use."
            )


def compare_shape_readers(files: DatasetFiles, name: str, source: SourceDataset) -> SourceDataset:
    """Raise if annotations in another format label images that `source` leaves out."""
    if not (list_unused_annotations(files, source) and files.list_unlabeled_images(source)):
        return source
    images = {path for sample in source.samples for path in sample.image_paths}
    masks = {sample.annotation for sample in source.samples}
    for other_name in SHAPE_READERS:
        other = None
        with suppress(InputError):  # its files are then reported as unused
            other = run_reader(other_name, files) if other_name != name else None
        if not other or other.errors:
            continue
        labeled = {path: s for s in other.samples if s.annotation for path in s.image_paths}
        if masks <= labeled.keys():
            return other  # x.png is another image, not the mask of x.jpg
        if extra := sorted({labeled[path].mask_name for path in labeled.keys() - images}):
            raise InputError(
                f"{format_truncated_list(extra)}: {other.layout} labels images that the "
                f"{source.layout} do not. Export all annotations in one format, or use only one "
                "kind: pass --masks its file or directory, or move the other out of the dataset."
            )
    return source


def read_source(files: DatasetFiles) -> SourceDataset:
    for name in ("yolo", *READERS) if files.dataset_yaml else READERS:
        if source := run_reader(name, files):
            break
    else:
        raise InputError(format_no_layout_error(files))
    if source.samples and not source.errors:
        source = compare_shape_readers(files, name, source)
        unused = [*map(files.get_name, list_unused_annotations(files, source))]
        source.add_warning(unused, f"Files that are not part of the {source.layout}, not read")
    if name not in ("tfrecords", "voc"):
        apply_split_lists(source, files)
    if not (source.samples or source.errors):
        raise InputError(
            f"{files.root}: has the layout {source.layout}, but no image has a mask or a region. "
            + ". ".join(source.warnings)
        )
    check_unique_annotations(source)
    expand_stacks(source)
    return source
