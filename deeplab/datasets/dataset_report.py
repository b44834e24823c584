"""Describes a prepared dataset: warnings, a text summary and an HTML report."""

from collections import Counter

import numpy as np

from deeplab.datasets.bands import create_preview
from deeplab.datasets.masks import format_key
from deeplab.datasets.record_dataset import RecordDataset
from deeplab.errors import format_truncated_list
from deeplab.html_rendering import create_thumbnail, render_template
from deeplab.images import IGNORE_INDEX, overlay_mask
from deeplab.schemas import LabelEncoding, SplitMetadata

REPORT_SIGNATURE = b"<h2>Samples with their labels</h2>"  # identifies a report as prepare's output


def list_balance_warnings(class_names: list[str], splits: dict[str, SplitMetadata]) -> list[str]:
    warnings = []
    for name, split in splits.items():
        if missing := [class_names[i] for i, n in enumerate(split.class_pixel_counts) if not n]:
            names = format_truncated_list(missing)
            warnings.append(f"Classes missing from {name} ({len(missing)}): {names}")
    counts = next(iter(splits.values())).class_pixel_counts
    if rare := [class_names[i] for i, n in enumerate(counts) if 0 < 100 * n < max(counts)]:
        warnings.append(
            f"Heavy imbalance: '{class_names[np.argmax(counts)]}' has over 100 times the pixels "
            f"of {format_truncated_list(rare)}"
        )
    return warnings


def compute_pixel_fractions(split: SplitMetadata) -> list[float]:
    """Return one fraction for each class, then that of the ignored pixels."""
    counts = [*split.class_pixel_counts, split.ignored_pixel_count]
    return [count / sum(counts) for count in counts]


def format_mask_values(encoding: LabelEncoding) -> list[str]:
    """Return the mask values of each class, then those of the ignored pixels."""
    rows = []
    for index in (*range(len(encoding.class_names)), IGNORE_INDEX):
        keys = [format_key(k, encoding.mask_mode) for k, i in encoding.values.items() if i == index]
        rows.append(" ".join(keys if len(keys) <= 4 else [*keys[:3], "...", keys[-1]]))
    return rows


def format_dataset_summary(dataset: RecordDataset) -> str:
    metadata, encoding, names = dataset.metadata, dataset.encoding, dataset.encoding.class_names
    counts = ", ".join(f"{split.image_count} {name}" for name, split in metadata.splits.items())
    width = min(max(7, *map(len, names)), 30)
    lines = [f"Read {metadata.layout}: {counts} images, {len(names)} classes."]
    lines.append(f"  {'':3} {'class':{width}}  pixels  mask {encoding.mask_mode}")
    for (index, name), fraction, values in zip(
        [*enumerate(names), (IGNORE_INDEX, "ignored")],
        compute_pixel_fractions(next(iter(metadata.splits.values()))),
        format_mask_values(encoding),
        strict=True,
    ):
        lines.append(f"  {index:3} {name:{width}} {fraction:7.2%}  {values}")
    if bands := encoding.bands:
        sources = " or ".join(map(str, bands.source_counts))
        lines.append(f"Using {bands.count} of {sources} bands, as {bands.dtype}:")
        for number, mean, std in zip(bands.selected_numbers, bands.mean, bands.std, strict=True):
            lines.append(f"  band {number:2}  mean {mean:<11.6g} std {std:.6g}")
    if encoding.pixel_range:
        low, high = encoding.pixel_range
        lines.append(f"High-bit-depth images are scaled from {low:g}..{high:g} to 0..255.")
    return "\n".join(lines + [f"Note: {warning}" for warning in metadata.warnings])


def render_dataset_report(dataset: RecordDataset) -> str:
    samples = []
    for split, rows in dataset.indexes.items():
        for index in range(0, len(rows), -(-len(rows) // 6)):
            name, image, labels = dataset.read_sample(split, index)
            image = create_preview(create_thumbnail(image), dataset.encoding.bands)
            labels = create_thumbnail(labels)
            samples.append((split, name, overlay_mask(image, labels, dataset.encoding.colors)))
    rows = np.concatenate(list(dataset.indexes.values()))
    return render_template(
        "dataset.html",
        metadata=dataset.metadata,
        mask_values=format_mask_values(dataset.encoding),
        fractions={name: compute_pixel_fractions(s) for name, s in dataset.metadata.splits.items()},
        sizes=Counter(rows[["width", "height"]].tolist()),
        samples=samples,
    )
