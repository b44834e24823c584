"""Makes a sample of each page of a multi-page TIFF."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from deeplab import tiff
from deeplab.datasets.source import Sample, SourceDataset, read_mask_file
from deeplab.errors import InputError, collect_input_error
from deeplab.rasters import MAX_BANDS


def list_pages(path: Path | None) -> list[tiff.Page]:
    is_tiff = path and path.suffix.lower() in (".tif", ".tiff") and tiff.is_tiff(path)
    return tiff.list_pages(path, path) if path and is_tiff else []


def expand_stack(sample: Sample) -> list[Sample]:
    pages = list_pages(sample.image_paths[0]) if len(sample.image_paths) == 1 else []
    mask_path = None if sample.is_drawn else sample.annotation
    mask_pages = list_pages(mask_path)
    if max(len(pages), len(mask_pages)) < 2:
        return [sample]
    if mask_path and len(pages) == len(mask_pages):
        return [
            replace(
                sample,
                name=f"{sample.name}#{number}",
                mask_name=f"{sample.mask_name}#{number}",
                read_mask=partial(read_mask_file, mask_path, page=mask_page),
                page=page,
                stack_name=sample.name,
            )
            for number, (page, mask_page) in enumerate(zip(pages, mask_pages, strict=True), 1)
        ]
    if len(mask_pages) < 2 and len(pages) <= MAX_BANDS and len(pages[0].offsets) == 1:
        return [replace(sample, page=tiff.merge_pages(pages))]
    raise InputError(
        f"{sample.name}: has {len(pages) or 1} pages, but {sample.mask_name} has "
        f"{len(mask_pages) or 1}. Export a mask page for each image page."
    )


def expand_stacks(source: SourceDataset) -> None:
    samples, source.samples = source.samples, []
    for sample in samples:
        with collect_input_error(source.errors):
            source.samples += expand_stack(sample)
    merged = [sample.name for sample in source.samples if sample.page and not sample.stack_name]
    source.add_warning(merged, "Images with several pages and one mask, so each page is a band")
