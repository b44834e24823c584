"""Describes the annotation files that no sample comes from."""

from collections import defaultdict
from pathlib import Path

from deeplab.datasets.source import DatasetFiles, SourceDataset, get_stem
from deeplab.errors import format_truncated_list

VOLUME_ADVICE = "Save the images and the masks as TIFF stacks."
VECTOR_ADVICE = "Rasterize them to a mask for each image, as gdal_rasterize does."
ARRAY_ADVICE = "Save each as a PNG or TIFF mask, named like its image."
EXPORT_ADVICE = {
    ".json": "Export polygons or masks as COCO, LabelMe, Supervisely or Label Studio JSON "
    "(not JSON-MIN). Boxes alone cannot give masks.",
    ".xml": "Export polygons or masks as 'CVAT for images 1.1' or COCO. PASCAL VOC's XML has only "
    "boxes, which cannot give masks.",
    ".txt": "YOLO polygon labels must be named like their images.",
    ".csv": "Export the labels as COCO JSON or as PNG masks.",
    ".mat": "Name each like its image.",
    ".zip": "Unpack them.",
    **dict.fromkeys((".nii", ".gz", ".nrrd", ".mha", ".dcm", ".h5"), VOLUME_ADVICE),
    **dict.fromkeys((".geojson", ".shp", ".gpkg"), VECTOR_ADVICE),
    **dict.fromkeys((".npy", ".npz", ".roi"), ARRAY_ADVICE),
}


def list_unused_annotations(files: DatasetFiles, source: SourceDataset) -> list[Path]:
    used = {sample.annotation for sample in source.samples} | source.used_files
    used |= {*files.class_lists, files.config.classes}
    return [
        path
        for path in files.list_annotations(*EXPORT_ADVICE.keys() - {".zip", ".csv"})
        if path not in used
        and not path.name.endswith(".aux.xml")  # GDAL's statistics
        and (path.suffix.lower() != ".txt" or get_stem(path) in files.images_by_stem)
    ]


def format_no_layout_error(files: DatasetFiles) -> str:
    names = defaultdict(list)
    for path in files.list_annotations(*EXPORT_ADVICE):
        if path not in files.class_lists and not path.name.lower().startswith(
            ("readme", "license")
        ):
            names[EXPORT_ADVICE[path.suffix.lower()]].append(files.get_name(path))
    if brushes := [p.name for p in files.images if p.match("task-*-annotation-*")]:
        names["These do not name their images. Export the Label Studio project as JSON."] = brushes
    lines = [
        f"{files.root}: found {len(files.images)} images, but no masks or annotations that match "
        "them. Masks are named like images/NAME.jpg and masks/NAME.png; --masks names annotations "
        "that are elsewhere. docs/datasets.md lists the layouts."
    ]
    lines += [f"Not read: {format_truncated_list(names[advice], 3)}. {advice}" for advice in names]
    return "\n  ".join(lines)
