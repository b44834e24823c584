"""Maps the masks of any dataset to the classes of a trained model."""

from deeplab.config import DatasetConfig
from deeplab.datasets.class_table import BINARY_NAMES, ClassInfo, ClassTable, normalize_class_name
from deeplab.datasets.encoding import create_index_encoding, find_nearest_key, get_class_index
from deeplab.datasets.encoding_detection import (
    add_snapping_warnings,
    detect_label_encoding,
    has_mixed_binary_values,
    resolve_unknown_keys,
    snap_keys,
)
from deeplab.datasets.encoding_rules import VOC_BORDER, MaskEvidence, detect_mask_mode
from deeplab.datasets.label_mapping import LabelMappingRule, map_label, parse_mapping_rules
from deeplab.datasets.masks import pack_color, unpack_color
from deeplab.datasets.scan import DatasetScan
from deeplab.datasets.source import SourceDataset
from deeplab.errors import InputError, format_truncated_list
from deeplab.images import IGNORE_INDEX, get_voc_color
from deeplab.schemas import LabelEncoding, MaskMode


def have_same_classes(first: list[str], second: list[str]) -> bool:
    """The default names of classes without a list match any list of their length."""
    first, second = ([*map(normalize_class_name, names)] for names in (first, second))
    defaults = [str(index) for index in range(len(first))], BINARY_NAMES, ["0", "255"]
    return len(first) == len(second) and (first in (second, *defaults) or second in defaults)


def select_eval_mask_mode(evidence: MaskEvidence, model: LabelEncoding) -> MaskMode:
    """Keep the model's mask mode, unless the masks show that they are stored differently."""
    mode = detect_mask_mode(evidence).mode
    keys = {value.get_key(model.mask_mode) for value in evidence.values}
    is_known = all(get_class_index(model, key) is not None for key in keys)
    if model.mask_mode == "colour":
        if evidence.is_gray:
            # Indices are near-black gray levels, which snapping would merge into one class.
            levels = {value.get_key("grey") for value in evidence.values} - {IGNORE_INDEX}
            are_indices = max(levels, default=0) <= max(32, len(model.class_names))
            return mode if are_indices and not is_known else "colour"
        nearest = {find_nearest_key(key, [*model.values], "colour") for key in keys}
        return "colour" if nearest & model.values.keys() - {0} else mode
    class_indices = {pack_color(color): index for index, color in enumerate(model.colors)}
    for value in evidence.palette if len(class_indices) == len(model.colors) else ():
        # Black and the entries of the default palette say nothing about the class.
        index, color = value.get_key(model.mask_mode), value.get_key("colour")
        is_informative = color not in (0, pack_color(get_voc_color(value.get_key("index"))))
        if is_informative and class_indices.get(color) not in (None, get_class_index(model, index)):
            return "colour"
    is_consistent = mode != "colour" and is_known and not evidence.has_varying_palette()
    return model.mask_mode if is_consistent else mode


def convert_encoding(
    scan: DatasetScan, config: DatasetConfig, model: LabelEncoding, mode: MaskMode
) -> LabelEncoding:
    """Return the model's encoding, or the equivalent for masks that are stored differently."""

    def replace_values(values: dict[int, int]) -> LabelEncoding:
        return model.model_copy(
            update={"mask_mode": mode, "values": values, "ranges": [], "has_soft_edges": False}
        )

    if mode == "colour":
        colors = [pack_color(color) for color in model.colors]
        values = {color: index for index, color in enumerate(colors) if colors.count(color) == 1}
        return model if model.mask_mode == mode else replace_values({VOC_BORDER: 255} | values)
    indices = create_index_encoding(model.class_names, model.colors).values
    encoding = model.model_copy(update={"mask_mode": mode})
    if model.mask_mode == "colour":
        # With merged classes, an index could refer to the class list or to the model.
        encoding = replace_values({} if model.merged else indices)
    if config.map or config.ignore or (model.has_soft_edges and scan.lossy_mask_name):
        return encoding
    snapped, _ = snap_keys(scan, mode, [], [])
    classes = {key: get_class_index(encoding, key) for key in snapped.values()}
    if len(model.class_names) == 2:
        if classes == {0: 0, 255: IGNORE_INDEX}:
            return replace_values({0: 0, 255: 1})
        if classes.get(0) == 0 and has_mixed_binary_values(scan, mode):
            return replace_values({0: 0, 1: 1, 255: 1})
    # Class indices, as predict writes them, unless the model gives one of them another meaning.
    are_indices = all(key in indices and index in (None, key) for key, index in classes.items())
    is_unknown = None in classes.values()
    return replace_values(indices) if are_indices and is_unknown and not model.merged else encoding


def remap_by_value(
    scan: DatasetScan, source: SourceDataset, config: DatasetConfig, encoding: LabelEncoding
) -> LabelEncoding:
    """Extend `encoding` to the mask values of `scan`."""
    mode, names = encoding.mask_mode, encoding.class_names
    entries = [
        ClassInfo(-1, names[index], unpack_color(key))  # the id in the class table is unknown
        if mode == "colour"
        else ClassInfo(key, names[index], None)
        for key, index in encoding.values.items()
        if index != IGNORE_INDEX
    ]
    # The flags of the training run may be repeated, though their classes no longer exist.
    applied = {f"{name}={target}" if target else name for name, target in encoding.merged.items()}
    flags = {
        k: [text for text in getattr(config, k) if text not in applied] for k in ("ignore", "map")
    }
    rules = parse_mapping_rules(config.model_copy(update=flags), entries, mode)
    rules += [LabelMappingRule(k := v.get_key(mode), k, None) for v in scan.nodata_values]
    listed_keys = [*encoding.values] if mode == "colour" or encoding.has_soft_edges else []
    snapped, has_soft_edges = snap_keys(scan, mode, listed_keys, rules)
    values, unknown_keys = dict(encoding.values), set()
    for key, nearest in snapped.items():
        target = map_label(rules, nearest)
        if (index := IGNORE_INDEX if target is None else get_class_index(encoding, target)) is None:
            unknown_keys.add(key)
        else:
            values[key] = index
    origin = f"the model's classes ({format_truncated_list(names)})"
    advice = "Pass --classes FILE with each class's value and name,"
    values |= resolve_unknown_keys(scan, source, unknown_keys, mode, origin, advice)
    add_snapping_warnings(source, snapped, has_soft_edges, mode)
    return encoding.model_copy(update={"values": values, "has_soft_edges": has_soft_edges})


def remap_by_name(
    scan: DatasetScan,
    source: SourceDataset,
    config: DatasetConfig,
    model: LabelEncoding,
    table: ClassTable,
) -> LabelEncoding:
    """Detect the dataset's own encoding, then convert its class indices to the model's."""
    listed = {entry.name for entry in table.entries}
    indices = {normalize_class_name(name): index for index, name in enumerate(model.class_names)}
    # The model's --ignore and --map still apply to the classes that they removed.
    merged = {normalize_class_name(name): target for name, target in model.merged.items()}
    ignored = config.ignore + [name for name in merged if name in listed and not merged[name]]
    inherited = [f"{name}={merged[name]}" for name in merged if name in listed and merged[name]]
    rules, renamed = [], dict[str, int]()
    for rule in config.map + inherited:
        name, _, target = map(normalize_class_name, rule.partition("="))
        if name in listed and target in indices and target not in listed:
            renamed.setdefault(name, indices[target])  # only the model has the target class
        else:
            rules.append(rule)
    indices |= renamed
    config = config.model_copy(update={"ignore": ignored, "map": rules})
    encoding = detect_label_encoding(scan, source, config)
    names = encoding.class_names
    if not {*names} <= {*indices} and have_same_classes(names, model.class_names):
        indices = {name: index for index, name in enumerate(names)}
    if unknown_names := [name for name in names if name not in indices]:
        raise InputError(
            f"{table.origin}: the model has no class {format_truncated_list(unknown_names)}. Pass "
            "--ignore NAME to exclude one, or --map NAME=CLASS to merge it into one of the "
            f"model's: {format_truncated_list(model.class_names, 30)}."
        )
    lookup = {IGNORE_INDEX: IGNORE_INDEX} | {i: indices[name] for i, name in enumerate(names)}
    changes = {
        "class_names": model.class_names,
        "colors": model.colors,
        "values": {key: lookup[index] for key, index in encoding.values.items()},
        "ranges": [(first, last, lookup[index]) for first, last, index in encoding.ranges],
    }
    return encoding.model_copy(update=changes)


def remap_to_model_classes(
    scan: DatasetScan, source: SourceDataset, config: DatasetConfig, model: LabelEncoding
) -> LabelEncoding:
    """Match classes by name if the dataset has its own class table, and otherwise by value."""
    evidence = MaskEvidence(scan.pixel_counts, source.class_table)
    mode = config.encoding or select_eval_mask_mode(evidence, model)
    if table := source.class_table:
        names = {entry.name for entry in table.entries}
        has_model_names = model.class_table_digest or names & {*model.class_names}
        is_converted = (mode == "colour") != (model.mask_mode == "colour")
        can_convert = mode != "colour" or all(entry.color for entry in table.entries)
        is_changed = table.digest != model.class_table_digest or (is_converted and can_convert)
        if table.is_exact or (has_model_names and is_changed):
            return remap_by_name(scan, source, config, model, table)
    encoding = convert_encoding(scan, config, model, mode)
    if encoding.values != model.values:
        source.warnings.append(
            f"The masks are encoded differently from the training masks, and are read by {mode} "
            "as the table shows. --encoding, --ignore and --map override that."
        )
    return remap_by_value(scan, source, config, encoding)
