"""Cityscapes: leftImg8bit/ and gtFine/, scored on its 19 training classes or on listed ones."""

from pathlib import Path

from deeplab.datasets.class_table import read_class_table
from deeplab.datasets.source import DatasetFiles, SourceDataset, get_stem
from deeplab.filesystem import get_resource_directory

LABEL_SUFFIX, TRAIN_SUFFIX = "_gtfine_labelids", "_gtfine_labeltrainids"
LABEL_ID_COUNT = 34


def create_source(files: DatasetFiles, masks: list[Path], has_train_ids: bool) -> SourceDataset:
    table = read_class_table(get_resource_directory("data") / "cityscapes.csv")
    if has_train_ids:
        table = table._replace(entries=[e._replace(id=i) for i, e in enumerate(table.entries)])
    listed, is_subset = files.find_class_table(masks), True
    # A list of the standard names says nothing about their values.
    if listed and [e.name.lower().replace("_", " ") for e in listed.entries] != [
        e.name for e in table.entries
    ]:
        table = listed
        is_subset = [entry.id for entry in table.entries] != [*range(len(table.entries))]
    source = SourceDataset("Cityscapes", class_table=table._replace(is_exact=True))
    if is_subset and not has_train_ids:
        source.ignored_values = tuple({*range(LABEL_ID_COUNT)} - {e.id for e in table.entries})
    return source


def read_dataset(files: DatasetFiles) -> SourceDataset | None:
    paths = files.list_annotations(".png")
    for suffix in (LABEL_SUFFIX, TRAIN_SUFFIX):
        if masks := [path for path in paths if get_stem(path).endswith(suffix)]:
            break
    else:
        return None
    source, unpaired = create_source(files, masks, suffix == TRAIN_SUFFIX), []
    source.used_files = {*files.list_annotations(".json")}  # the polygons of the same masks
    for mask in masks:
        frame = get_stem(mask).removesuffix(suffix)
        if image := files.find_image(f"{frame}_leftImg8bit.png", mask):
            source.samples.append(files.create_sample(image, mask, files.get_split(mask)))
        else:
            unpaired.append(files.get_name(mask))
    unlabeled = [name for name in files.list_unlabeled_images(source) if "_leftImg8bit." in name]
    source.add_warning(unpaired, "Masks without an image, left out")
    source.add_warning(unlabeled, "Images without a mask, left out")
    return source
