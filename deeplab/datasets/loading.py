"""Opens the data of a run or an evaluation, from prepared records or through the record cache."""

import logging
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

from deeplab.config import SYNTHETIC_DATASET, DatasetConfig
from deeplab.datasets.class_remapping import have_same_classes
from deeplab.datasets.record_cache import load_cached_dataset, open_unchanged_records
from deeplab.datasets.record_dataset import RecordDataset, is_record_directory
from deeplab.datasets.splits import SplitPolicy
from deeplab.datasets.synthetic import generate_cached_shapes
from deeplab.errors import InputError, format_truncated_list
from deeplab.schemas import LabelEncoding, ModelMetadata

logger = logging.getLogger(__name__)


def is_source_missing(source: str) -> bool:
    return source != SYNTHETIC_DATASET and not Path(source).exists()


def load_dataset(
    source: str,
    config: DatasetConfig,
    policy: SplitPolicy,
    model_encoding: LabelEncoding | None = None,
    run_records: Path | None = None,
    run_encoding: LabelEncoding | None = None,
) -> RecordDataset:
    path = Path(source)
    if source == SYNTHETIC_DATASET:
        path = generate_cached_shapes()
        logger.info(f"These images are generated, so scores do not reflect real data: {path}")
    if not is_record_directory(path):
        return load_cached_dataset(path, config, policy, model_encoding, run_records, run_encoding)
    if names := ", ".join(config.model_dump(exclude_defaults=True)):
        logger.warning(f"{path} is prepared already, so these settings have no effect: {names}.")
    return RecordDataset(path)


def load_training_dataset(
    source: str, config: DatasetConfig, inherited_digests: Set[int] = frozenset()
) -> RecordDataset:
    """Load the data of a new run. An automatic val split avoids `inherited_digests`."""
    return load_dataset(source, config, SplitPolicy("draw", inherited_digests))


def get_image_digests(dataset: RecordDataset, split: str) -> set[int]:
    return set(dataset.indexes[split]["digest"].tolist() if split in dataset.indexes else ())


def matches_v1_run(dataset: RecordDataset, metadata: ModelMetadata, records: Path | None) -> bool:
    """A version 1 run has no content digest, so compare everything else that it stored."""
    fields = {"mask_mode", "values", "pixel_range"}
    matches = [
        get_image_digests(dataset, "train") == metadata.train_digests,
        have_same_classes(dataset.encoding.class_names, metadata.encoding.class_names),
        dataset.encoding.model_dump(include=fields) == metadata.encoding.model_dump(include=fields),
    ]
    with suppress(InputError):  # the records may have been deleted
        stored = RecordDataset(records) if records else dataset
        for name, split in stored.metadata.splits.items():
            # Version 1 could draw a copy of a test image into val.
            if name != "val" or not get_image_digests(stored, name) & get_image_digests(
                stored, "test"
            ):
                matches.append(
                    get_image_digests(stored, name) == get_image_digests(dataset, name)
                    and split.class_pixel_counts == dataset.metadata.splits[name].class_pixel_counts
                )
    return all(matches)


def load_original_records(
    source: str, config: DatasetConfig, metadata: ModelMetadata, records: Path | None
) -> RecordDataset | None:
    """Return the run's own records, if only the reading of `source` has changed since."""
    dataset = (
        open_unchanged_records(Path(source), config, records) if Path(source).exists() else None
    )
    if not dataset or dataset.digest != metadata.data_digest:
        return None
    logger.warning(f"{source} is now read differently, so the run keeps its records: {records}")
    return dataset


def load_resumed_dataset(
    source: str,
    config: DatasetConfig,
    metadata: ModelMetadata,
    run_directory: Path,
    records_directory: Path | None,
) -> RecordDataset:
    """Load the data of an existing run, with the split that it started with."""
    if is_source_missing(source):
        raise InputError(f"{source}: the run's data is missing. Pass its new path as --data.")
    policy = SplitPolicy("restore", metadata.train_digests)
    dataset = load_dataset(source, config, policy, None, records_directory, metadata.encoding)
    if dataset.digest != metadata.data_digest and (
        metadata.data_digest or not matches_v1_run(dataset, metadata, records_directory)
    ):
        if original := load_original_records(source, config, metadata, records_directory):
            return original
        raise InputError(
            f"{run_directory}: was trained on other data, or with other dataset settings. To "
            f"fine-tune it on this data, pass --weights {run_directory} and a new --out."
        )
    return check_compatibility(dataset, metadata.encoding)


def format_bands(encoding: LabelEncoding) -> str:
    """Equal for compatible inputs. Records hold raw values, so the statistics may differ."""
    if not (bands := encoding.bands):
        return "8-bit RGB"
    depth = "8-bit" if bands.dtype == "uint8" else "high-bit-depth"
    return f"{depth} bands {bands.selected_numbers}"


def check_compatibility(dataset: RecordDataset, model_encoding: LabelEncoding) -> RecordDataset:
    actual, expected = dataset.encoding, model_encoding
    if not have_same_classes(actual.class_names, expected.class_names):
        difference = (
            f"other classes ({format_truncated_list(actual.class_names)}) than the model's "
            f"({format_truncated_list(expected.class_names)})"
        )
    elif format_bands(actual) != format_bands(expected):
        difference = f"{format_bands(actual)}, but the model takes {format_bands(expected)}"
    elif actual.pixel_range not in (None, expected.pixel_range):
        difference = f"pixel range {actual.pixel_range}, but the model has {expected.pixel_range}"
    else:
        return dataset
    raise InputError(
        f"{dataset.directory}: was prepared with {difference}. Pass the source directory as "
        "--data, which is then read with the model's classes, bands and pixel range."
    )


def load_run_dataset(
    source: str, config: DatasetConfig, metadata: ModelMetadata, records_directory: Path | None
) -> RecordDataset:
    """Load the run's records, or the current files if `source` has changed."""
    if not is_source_missing(source):
        policy = SplitPolicy("restore", metadata.train_digests)
        dataset = load_dataset(source, config, policy, metadata.encoding, records_directory)
        if not metadata.train_digests <= get_image_digests(dataset, "train"):
            # Training images that are decoded differently would pass as unseen.
            dataset = load_original_records(source, config, metadata, records_directory) or dataset
    elif records_directory and is_record_directory(records_directory):
        dataset = RecordDataset(records_directory)
    else:
        raise InputError(f"{source}: the run's data is missing. Pass its new path as --data.")
    return check_compatibility(dataset, metadata.encoding)


def load_eval_dataset(source: str, config: DatasetConfig, metadata: ModelMetadata) -> RecordDataset:
    """Load any data with the model's classes. Without a val split, val is every unseen image."""
    policy = SplitPolicy("unseen", metadata.seen_digests)
    dataset = load_dataset(source, config, policy, metadata.encoding)
    return check_compatibility(dataset, metadata.encoding)
