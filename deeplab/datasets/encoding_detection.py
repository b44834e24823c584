"""Determines a LabelEncoding from the masks of the whole dataset."""

import logging
from collections import Counter
from collections.abc import Set

import numpy as np

from deeplab.config import DatasetConfig
from deeplab.datasets.class_table import BINARY_NAMES, ClassTable, check_class_count
from deeplab.datasets.encoding import COLOR_TOLERANCE, compute_distances, find_nearest_key
from deeplab.datasets.encoding_rules import (
    VOC_BORDER,
    ClassesByKey,
    MaskEvidence,
    create_unnamed_classes,
    detect_mask_mode,
    match_classes,
)
from deeplab.datasets.instance_id_check import check_instance_ids
from deeplab.datasets.label_mapping import LabelMappingRule, map_label, parse_mapping_rules
from deeplab.datasets.masks import JPEG_NOISE, format_key, pack_color, unpack_color
from deeplab.datasets.scan import MAX_EXAMPLES, DatasetScan
from deeplab.datasets.source import SourceDataset
from deeplab.errors import InputError, format_truncated_list
from deeplab.images import IGNORE_INDEX, Color, get_voc_color
from deeplab.schemas import LabelEncoding, MaskMode

logger = logging.getLogger(__name__)

MAX_STRAY_FRACTION = 1e-5  # of all pixels; more unlisted pixels could be a class
MIN_BLEND_COUNT = 16


def has_mixed_binary_values(scan: DatasetScan, mode: MaskMode) -> bool:
    """Return whether some masks are 0/1 and the others 0/255. No mask then has both 1 and 255."""
    if mode == "colour" or {value.get_key(mode) for value in scan.pixel_counts} != {0, 1, 255}:
        return False
    return not any({1, 255} <= {value.get_key(mode) for value in s.values} for s in scan.samples)


def has_resized_lines(counts: Counter[int], region_keys: set[int]) -> bool:
    """Smooth resizing leaves thin 0/255 lines with many gray levels and no uniform region."""
    blends = counts.keys() - {0, 255}
    if len(blends) < MIN_BLEND_COUNT or min(counts) < 0 or not 64 <= max(counts) <= 255:
        return False
    # A straight line can give a few blends a small region. A class has far more pixels.
    regions, limit = blends & region_keys, 10 * float(np.median([counts[key] for key in blends]))
    if 255 not in region_keys:
        limit = max(limit, sum(counts[key] for key in blends) / 4)
    return 8 * len(regions) <= len(blends) and all(counts[key] < limit for key in regions)


def find_jpeg_class_keys(counts: Counter[int], region_keys: set[int], mode: MaskMode) -> list[int]:
    """Return the values before JPEG compression, or none if their noise overlaps."""
    keys = [key for key, _ in counts.most_common() if key in region_keys]
    class_keys = keys[:1]
    for key in keys:
        if compute_distances([key], class_keys, mode).min() > COLOR_TOLERANCE:
            class_keys.append(key)
    if class_keys == [0] and 255 in counts:
        return [0, 255]  # white lines that are too thin to have a uniform region
    if keys:
        distances = compute_distances(keys, class_keys, mode).min(1)
        if np.average(distances > JPEG_NOISE, weights=[counts[key] for key in keys]) > 0.05:
            return []
    return class_keys


def snap_keys(
    scan: DatasetScan, mode: MaskMode, listed_keys: list[int], rules: list[LabelMappingRule]
) -> tuple[dict[int, int], bool]:
    """Map mask values to the class values near them. Also return whether blends were omitted."""
    counts: Counter[int] = Counter()
    for value, count in scan.pixel_counts.items():
        counts[value.get_key(mode)] += count
    region_keys = {value.get_key(mode) for value in scan.region_values}
    is_lossy = bool(scan.lossy_mask_name)
    if not (listed_keys or is_lossy or rules) and has_resized_lines(counts, region_keys):
        return {0: 0, 255: 255}, True
    class_keys = listed_keys or (
        find_jpeg_class_keys(counts, region_keys, mode) if is_lossy else []
    )
    edge_keys = {k for k in counts.keys() - region_keys - {*class_keys} if map_label(rules, k) == k}
    snapped = {key: find_nearest_key(key, class_keys, mode) for key in counts.keys() - edge_keys}
    levels = sorted({*snapped.values()} & ({*class_keys} or region_keys))
    is_separable = (
        1 < len(levels) < 256
        and np.sort(compute_distances(levels, levels, mode))[:, 1].min() > COLOR_TOLERANCE
    )
    if is_lossy and not is_separable and len({map_label(rules, key) for key in counts}) > 2:
        raise InputError(
            f"{scan.lossy_mask_name}: is a JPEG, and its values are too close to distinguish from "
            "compression noise. Export the masks as PNG."
        )
    has_blends = len(edge_keys) >= max(3, len(levels)) and (is_separable or listed_keys)
    if edge_keys and (is_lossy or has_blends):
        return snapped, True
    return snapped | {key: find_nearest_key(key, class_keys, mode) for key in edge_keys}, False


def add_snapping_warnings(
    source: SourceDataset, snapped: dict[int, int], has_soft_edges: bool, mode: MaskMode
) -> None:
    inexact = [format_key(key, mode) for key, nearest in snapped.items() if key != nearest]
    source.add_warning(inexact, "Values close to a class's value, snapped to it")
    if has_soft_edges:
        source.warnings.append(
            "The masks have soft edges or JPEG noise, snapped to the nearest class."
        )


def resolve_unknown_keys(
    scan: DatasetScan,
    source: SourceDataset,
    unknown_keys: Set[int],
    mode: MaskMode,
    origin: str,
    advice: str,
) -> dict[int, int]:
    """Return the values that ignore a few stray pixels. Any more are an error in `scan`."""
    if not (values := [v for v in scan.pixel_counts if v.get_key(mode) in unknown_keys]):
        return {}
    names = sorted({name for value in values for name in scan.examples[value]})
    is_truncated = any(len(scan.examples[value]) == MAX_EXAMPLES for value in values)
    files = format_truncated_list(names) + " at least" * is_truncated
    keys = format_truncated_list([format_key(key, mode) for key in sorted(unknown_keys)])
    pixel_count = sum(scan.pixel_counts[value] for value in values)
    if pixel_count <= MAX_STRAY_FRACTION * scan.pixel_counts.total():
        source.warnings.append(f"{pixel_count} pixels of the unlisted {keys} are ignored: {files}")
        return dict.fromkeys(unknown_keys, IGNORE_INDEX)
    # Of several unknown values, only the user can tell which is not a class.
    argument = keys if len(unknown_keys) == 1 else "VALUE"
    argument = f"'{argument}'" if mode == "colour" else argument
    scan.errors.append(
        f"{files}: the mask value {keys} is not in {origin}. {advice} --ignore {argument} if it "
        f"marks unlabelled pixels, or --map {argument}=CLASS to merge it into a class."
    )
    return {}


def format_numbering_advice(keys: list[int], table: ClassTable | None) -> str:
    """With N listed names and 1-based masks, ignoring the value N would shift every name."""
    count = len(table.entries) if table else 0
    if not table or table.is_exact or count not in keys or table.entries[-1].id != count - 1:
        return "Add it to the class list if it is a class. Otherwise pass"
    name = table.entries[0].name
    fix = "pass --ignore 0"
    if [key for key in keys if key not in (0, IGNORE_INDEX)] != [*range(1, count + 1)]:
        fix = f"start each line of the list with its value, as in '1 {name}', and {fix}"
    return (
        f"Check which value '{name}' has. If it is 1, and 0 marks unlabelled pixels, {fix}. If it "
        "is 0, add the missing class to the list, or pass"
    )


def check_named_rules(
    config: DatasetConfig, table: ClassTable, classes: ClassesByKey, mode: MaskMode
) -> None:
    """A name in --ignore or --map resolves to its listed value, which must be its mask value."""
    entries = [
        entry._replace(color=unpack_color(key)) if mode == "colour" else entry._replace(id=key)
        for key, entry in classes.items()
    ]
    entries += [entry for entry in table.entries if entry not in classes.values()]
    expected = parse_mapping_rules(config, entries, mode)
    if expected != parse_mapping_rules(config, table.entries, mode):
        form = "name r g b" if mode == "colour" else "value name"
        raise InputError(
            f"{table.origin}: does not give the classes' mask values, which --ignore and --map "
            f"need to find a class. Write each line as '{form}'."
        )


def select_colors(scan: DatasetScan, classes: ClassesByKey, mode: MaskMode) -> list[Color]:
    """Prefer the listed color, then that of an unambiguous mask palette, then PASCAL VOC's."""
    palette = {v.number: unpack_color(v.color) for v in scan.pixel_counts if v.color}
    if mode != "index" or len({*palette.values(), (0, 0, 0)}) <= len(palette):
        palette = {}
    return [
        entry.color or palette.get(key) or get_voc_color(index)
        for index, (key, entry) in enumerate(classes.items())
    ]


def select_mask_mode(
    scan: DatasetScan, table: ClassTable | None, config: DatasetConfig
) -> MaskMode:
    evidence = MaskEvidence(scan.pixel_counts, table)
    if config.encoding == "index" and evidence.has_rgb_pixels():
        raise InputError("--encoding index: the masks have RGB pixels. Pass --encoding colour.")
    if config.encoding:
        return config.encoding
    rule = detect_mask_mode(evidence)
    logger.info(f"Masks are read by {rule.mode}: {rule.reason}.")
    return rule.mode


def detect_label_encoding(
    scan: DatasetScan, source: SourceDataset, config: DatasetConfig
) -> LabelEncoding:
    """Mask values that belong to no class are appended to `scan.errors`."""
    table = source.class_table
    mode, entries = select_mask_mode(scan, table, config), table.entries if table else []
    rules = parse_mapping_rules(config, entries, mode)
    ignored_keys = [*source.ignored_values, *(value.get_key(mode) for value in scan.nodata_values)]
    rules += [LabelMappingRule(key, key, None) for key in ignored_keys]
    is_binary = (
        len(entries) <= 2 and not (table and table.is_exact) and all(e.id < 2 for e in entries)
    )
    is_mixed = is_binary and not rules and has_mixed_binary_values(scan, mode)
    if is_mixed:
        rules.append(LabelMappingRule(255, 255, 1))
        source.warnings.append(
            "Some masks are 0/1 and others 0/255, so 1 and 255 are one class. Pass --ignore 255 "
            "if 255 marks unlabelled pixels."
        )
    if listed_keys := [pack_color(e.color) for e in entries if e.color and mode == "colour"]:
        if VOC_BORDER not in listed_keys and table and table.is_exact:
            rules.append(LabelMappingRule(VOC_BORDER, VOC_BORDER, None))
        listed_keys = list({*listed_keys, *(rule.first for rule in rules)})
    snapped, has_soft_edges = snap_keys(scan, mode, listed_keys, rules)
    mapped = {key: map_label(rules, nearest) for key, nearest in snapped.items()}
    keys = sorted({key for key in mapped.values() if key is not None})

    if table:
        classes = match_classes(keys, mode, table)
        check_named_rules(config, table, classes, mode)
        if source.ignored_values and not keys:
            raise InputError(
                f"{scan.samples[0].source.mask_name}: no mask has a class of {table.origin}. Pass "
                "--classes FILE with the value and the name of each of your classes."
            )
    else:
        if len(keys) > 3 and not has_soft_edges and not config.map:
            check_instance_ids(scan.samples, keys, mode)
        classes = create_unnamed_classes(keys, mode)
        if is_mixed or (mode != "colour" and keys == [0, 255]):
            classes = {
                k: classes[k]._replace(name=n) for k, n in zip(keys, BINARY_NAMES, strict=True)
            }
    targets = {rule.target for rule in rules}
    removed = {k: e for k, e in classes.items() if k not in targets and map_label(rules, k) != k}
    classes = {key: entry for key, entry in classes.items() if key not in removed}
    origin = table.origin if table else scan.samples[0].source.mask_name
    check_class_count(len(classes), origin)
    if len(classes) < 2:
        raise InputError(
            f"{origin}: the dataset has {len(classes)} class, and needs at least 2. Check that the "
            "masks were exported with their labels, and check any --ignore and --map."
        )

    ignored_key = VOC_BORDER if mode == "colour" and not listed_keys else IGNORE_INDEX
    indices = {None: IGNORE_INDEX, ignored_key: IGNORE_INDEX} | {
        k: i for i, k in enumerate(classes)
    }
    implicit_keys = [*classes] if has_soft_edges else [*classes, ignored_key]
    mapped = {key: map_label(rules, key) for key in implicit_keys} | mapped
    unknown_keys = {key for key, target in mapped.items() if target not in indices}
    advice = format_numbering_advice(keys, table if mode != "colour" else None)
    values = {key: indices[target] for key, target in sorted(mapped.items()) if target in indices}
    values |= resolve_unknown_keys(scan, source, unknown_keys, mode, origin, advice)
    add_snapping_warnings(source, snapped, has_soft_edges, mode)
    names: dict[int | None, str] = {key: entry.name for key, entry in classes.items()}
    return LabelEncoding(
        class_names=list(names.values()),
        colors=select_colors(scan, classes, mode),
        mask_mode=mode,
        values=values,
        ranges=[
            (first, last, indices[target]) for first, last, target in rules if target in indices
        ],
        merged={entry.name: names.get(map_label(rules, key)) for key, entry in removed.items()},
        class_table_digest=table.digest if table else None,
        has_soft_edges=has_soft_edges,
    )
