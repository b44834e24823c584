"""Read, scan, detect the encoding, split and write: from source files to a prepared dataset."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from deeplab.config import DatasetConfig
from deeplab.datasets import dataset_report
from deeplab.datasets.bands import compute_pixel_range, detect_bands, match_model_bands
from deeplab.datasets.class_remapping import have_same_classes, remap_to_model_classes
from deeplab.datasets.class_table import check_class_count
from deeplab.datasets.encoding_detection import detect_label_encoding
from deeplab.datasets.readers import read_source
from deeplab.datasets.record_dataset import (
    METADATA_NAME,
    SHARD_SUFFIX,
    RecordDataset,
    is_record_directory,
    read_dataset_metadata,
)
from deeplab.datasets.record_writer import write_split
from deeplab.datasets.scan import ValidatedSample, scan_dataset
from deeplab.datasets.source import DatasetFiles, SourceDataset
from deeplab.datasets.splits import SplitPolicy, assign_splits
from deeplab.errors import InputError, format_truncated_list, raise_input_errors
from deeplab.filesystem import (
    PARTIAL_PREFIX,
    check_replaceable,
    create_directory,
    read_bytes,
    remove_path,
    translate_write_errors,
)
from deeplab.schemas import DatasetMetadata, LabelEncoding

REPORT_NAME = "report.html"
OUTPUT_NAMES = re.compile(
    rf"(train|val|test)({SHARD_SUFFIX}|-index\.npy)|dataset\.json|report\.html"
)


def group_errors(errors: list[str]) -> list[str]:
    """Keep the first of the errors that differ only in file names and numbers."""
    groups = defaultdict(list)
    for error in dict.fromkeys(errors):
        words = error.partition(": ")[2].split()
        groups[*(word for word in words if not re.search(r"[\d/]|\.\w", word))].append(error)
    messages = []
    for first, *others in groups.values():
        names = format_truncated_list([*dict.fromkeys(e.partition(": ")[0] for e in others)])
        messages.append(first + f" {len(others)} more with this cause: {names}" * bool(others))
    return messages


def add_image_encoding(
    encoding: LabelEncoding,
    members: dict[str, list[ValidatedSample]],
    source: SourceDataset,
    config: DatasetConfig,
    model: LabelEncoding | None,
) -> LabelEncoding:
    """Set `bands` and `pixel_range`: as `model` takes its images, or else as they need."""
    images = [sample.statistics for samples in members.values() for sample in samples]
    if model:
        bands, pixel_range = match_model_bands(images, model), model.pixel_range
    else:
        bands = detect_bands(images, [s.statistics for s in members.get("train", [])], config.bands)
        pixel_range = None if bands else compute_pixel_range(images)
    if not bands:
        scale = "the pixel range" if pixel_range else "their own range, as the model has none"
        names = [image.name for image in images if image.value_range]
        source.add_warning(names, f"High-bit-depth images, reduced to 8-bit RGB by {scale}")
    return encoding.model_copy(update={"bands": bands, "pixel_range": pixel_range})


def write_dataset(
    files: DatasetFiles,
    directory: Path,
    policy: SplitPolicy,
    model_encoding: LabelEncoding | None = None,
    run_encoding: LabelEncoding | None = None,
) -> None:
    """Write the records to a new `directory`. With `model_encoding`, use that model's classes.

    `run_encoding` is that of a resumed run, which keeps its input and its default class names.
    """
    source, config = read_source(files), files.config
    if model_encoding and model_encoding.bands:
        if config.bands not in (None, numbers := model_encoding.bands.numbers):
            raise InputError(f"--bands: the model takes the bands {numbers or 'all'}. Omit it.")
        config = config.model_copy(update={"bands": numbers})
    if model_encoding and policy.method == "restore":
        # These are the run's own settings, which `model_encoding` has applied already.
        config = config.model_copy(update={"ignore": [], "map": []})
    if (table := source.class_table) and not (config.ignore or config.map or model_encoding):
        check_class_count(len(table.entries), table.origin)  # before decoding any image
    scan = scan_dataset(source.samples, config)
    try:
        if scan.samples and model_encoding:
            encoding = remap_to_model_classes(scan, source, config, model_encoding)
        elif scan.samples:
            encoding = detect_label_encoding(scan, source, config)
    except InputError as error:
        scan.errors.append(str(error))
    raise_input_errors(group_errors(source.errors + scan.errors))
    for description in dict(scan.notes):
        source.add_warning([name for note, name in scan.notes if note == description], description)
    members = assign_splits(scan.samples, source, encoding, config.val_fraction, policy)
    encoding = add_image_encoding(encoding, members, source, config, model_encoding or run_encoding)
    if (
        run_encoding
        and not table
        and have_same_classes(encoding.class_names, run_encoding.class_names)
    ):
        encoding.class_names = run_encoding.class_names

    remove_path(directory)  # the partial output of a killed job
    directory.mkdir()
    splits = {
        name: write_split(directory, name, members[name], encoding, config.bands)
        for name in members
    }
    warnings = source.warnings + dataset_report.list_balance_warnings(encoding.class_names, splits)
    metadata = DatasetMetadata(
        layout=source.layout,
        class_names=encoding.class_names,
        band_count=encoding.bands.count if encoding.bands else 3,
        splits=splits,
        encoding=encoding,
        warnings=[text.encode(errors="replace").decode() for text in warnings],  # non-UTF-8 paths
    )
    (directory / METADATA_NAME).write_text(metadata.model_dump_json(indent=1), "utf-8")
    report = dataset_report.render_dataset_report(RecordDataset(directory))
    (directory / REPORT_NAME).write_text(report, "utf-8")


def list_previous_outputs(directory: Path) -> list[Path]:
    """Return the files to replace. Raise if one has an output's name but another origin."""
    paths = [path for path in directory.iterdir() if OUTPUT_NAMES.fullmatch(path.name)]
    indexes = [path for path in paths if path.suffix == ".npy" and path.is_file()]
    splits = tuple(p.name.split("-")[0] for p in indexes if b"'digest'" in read_bytes(p, 256))
    # The indexes identify the other files if dataset.json is missing or corrupt.
    names = {path.name for path in paths if splits and path.name.startswith((*splits, "dataset"))}
    with suppress(InputError):
        stored = read_dataset_metadata(directory).splits
        names = {METADATA_NAME, *(f"{split}-index.npy" for split in stored)}
        names |= {shard for split in stored.values() for shard in split.shards}
    check_replaceable(
        paths,
        lambda path: (
            path.name in names
            or (path.name == REPORT_NAME and dataset_report.REPORT_SIGNATURE in read_bytes(path))
        ),
    )
    return paths


def get_commit_order(path: Path) -> tuple[bool, bool]:
    """Indexes first and dataset.json last: an index without dataset.json means incomplete."""
    return path.suffix == ".json", path.suffix != ".npy"


def prepare_dataset(source: Path, output_directory: Path, config: DatasetConfig) -> RecordDataset:
    if is_record_directory(source):
        raise InputError(f"{source}: is prepared already. Pass it to train or eval as --data.")
    files = DatasetFiles(source, config)
    partial_directory = output_directory / f"{PARTIAL_PREFIX}records"
    create_directory(output_directory)
    with translate_write_errors(output_directory):
        names = [path.name for path in output_directory.iterdir() if path.name[0] != "."]
        if names and not any(map(OUTPUT_NAMES.fullmatch, names)):
            raise InputError(
                f"{output_directory}: contains other files. Set --out to a new or empty directory."
            )
        with FileLock(output_directory / ".prepare.lock"):
            list_previous_outputs(output_directory)  # fail before decoding any image
            try:
                write_dataset(files, partial_directory, SplitPolicy())
                previous_outputs = list_previous_outputs(output_directory)
                for path in sorted(previous_outputs, key=get_commit_order, reverse=True):
                    path.unlink()
                for path in sorted(partial_directory.iterdir(), key=get_commit_order):
                    path.replace(output_directory / path.name)
            finally:
                remove_path(partial_directory)
            return RecordDataset(output_directory)
