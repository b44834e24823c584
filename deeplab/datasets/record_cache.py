"""The cache of records that train and eval prepare from source files.

An entry is named after its content, so equal records are stored once. It has a marker file for
each input that produced it, and one for each run that uses it.
"""

import fcntl
import hashlib
import json
import logging
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from filelock import FileLock

from deeplab.config import DatasetConfig
from deeplab.datasets.prepare import write_dataset
from deeplab.datasets.record_dataset import METADATA_NAME, RecordDataset
from deeplab.datasets.source import DatasetFiles
from deeplab.datasets.splits import SplitPolicy
from deeplab.errors import InputError
from deeplab.filesystem import (
    PARTIAL_PREFIX,
    create_directory,
    get_cache_directory,
    get_resource_directory,
    read_bytes,
    remove_path,
    translate_write_errors,
    write_text,
)
from deeplab.parsing import read_json
from deeplab.schemas import LabelEncoding

logger = logging.getLogger(__name__)

MAX_CACHE_BYTES = 20 * 2**30
PACKAGE_DIRECTORY = Path(__file__).parent.parent
READER_SOURCES = (
    "datasets/**/*.py",
    "images.py",
    "rasters.py",
    "tiff.py",
    "parsing.py",
    "schemas.py",
)


def compute_key(*parts: object) -> str:
    return hashlib.sha1(ascii(parts).encode()).hexdigest()[:16]


@cache
def compute_reader_version() -> str:
    """Hash the code and the class lists that determine the records."""
    paths = [path for pattern in READER_SOURCES for path in PACKAGE_DIRECTORY.glob(pattern)]
    paths += get_resource_directory("data").glob("*.csv")
    return compute_key([path.read_bytes() for path in sorted(paths)])


def list_file_statuses(files: DatasetFiles) -> list[tuple[str, int, int, int]]:
    """Return (path, size, mtime, ctime). Only ctime reveals a copy by `cp -p`."""
    statuses = []
    for path in dict.fromkeys(
        [*files.files, *files.annotations, files.config.classes, files.dataset_yaml]
    ):
        # A log that grows next to the data must not invalidate the records.
        if path and path.suffix not in (".log", ".out", ".html"):
            with suppress(OSError):
                status = path.stat()
                statuses.append((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return statuses


def compute_fingerprint(files: DatasetFiles) -> str:
    """Changes with any source file, setting or reader."""
    settings = files.config.model_dump(), str(files.dataset_yaml)
    return compute_key(compute_reader_version(), settings, list_file_statuses(files))


def open_unchanged_records(
    source: Path, config: DatasetConfig, directory: Path | None
) -> RecordDataset | None:
    """Open a run's records if other reading code made them from these files and settings."""
    files = DatasetFiles(source, config)
    statuses = list_file_statuses(files)
    # A deleted file changes its directory.
    parents = {files.root, *(Path(status[0]).parent for status in statuses)}
    change_time = max([s[3] for s in statuses] + [path.stat().st_ctime_ns for path in parents])
    for marker in directory.glob(".input-*") if directory else ():
        with suppress(InputError, ValueError, TypeError):
            stored_source, settings = read_json(marker)
            is_same = (stored_source, DatasetConfig(**settings)) == (str(source), config)
            if is_same and change_time < marker.stat().st_mtime_ns:
                return open_entry(marker.parent, marker.name)
    return None


def get_cache_root() -> Path:
    return get_cache_directory() / "records"


def open_entry(directory: Path, marker_pattern: str) -> RecordDataset | None:
    """Open `directory` if it has a matching marker, and record the use for eviction."""
    if not (any(directory.glob(marker_pattern)) and (directory / METADATA_NAME).exists()):
        return None
    with suppress(OSError):
        os.utime(directory)
    return RecordDataset(directory, is_cached=True)


def load_cached_dataset(
    source: Path,
    config: DatasetConfig,
    policy: SplitPolicy,
    model_encoding: LabelEncoding | None = None,
    run_records: Path | None = None,
    run_encoding: LabelEncoding | None = None,
) -> RecordDataset:
    """Return the records of `source`, or `run_records` if they were made from the same files."""
    files, root = DatasetFiles(source, config), get_cache_root()
    prefix = f".input-{compute_fingerprint(files)}-"
    encoding_json = [e and e.model_dump_json() for e in (model_encoding, run_encoding)]
    marker = prefix + compute_key(policy.method, sorted(policy.digests), encoding_json)
    partial_directory = root / f"{PARTIAL_PREFIX}{compute_key(str(source))}"
    create_directory(root)
    with translate_write_errors(root), FileLock(f"{partial_directory}.lock"):
        with FileLock(root / ".lock"):
            if run_records and (dataset := open_entry(run_records, f"{prefix}*")):
                return dataset
            for path in root.glob(f"*/{marker}"):
                if dataset := open_entry(path.parent, marker):
                    return dataset
        try:
            write_dataset(files, partial_directory, policy, model_encoding, run_encoding)
            content_key = compute_key(read_bytes(partial_directory / METADATA_NAME))
            directory = root / f"{files.root.name[:50]}-{content_key}"
            with FileLock(root / ".lock"):
                if not (directory / METADATA_NAME).exists():
                    remove_path(directory)
                    partial_directory.rename(directory)
                inputs = [str(source), config.model_dump(mode="json")]
                write_text(directory / marker, json.dumps(inputs))
                dataset = RecordDataset(directory, is_cached=True)
                evict_entries(root, keep=directory)
                return dataset
        finally:
            remove_path(partial_directory)


def register_run(dataset: RecordDataset, run_directory: Path) -> None:
    """Protect cached records from eviction while the run exists and cannot prepare them again."""
    root, marker = get_cache_root(), f".run-{compute_key(str(run_directory))}"
    if dataset.directory.parent == root:
        write_text(dataset.directory / marker, json.dumps([str(run_directory), dataset.is_cached]))
        for path in root.glob(f"*/{marker}"):
            if path.parent != dataset.directory:
                path.unlink(missing_ok=True)


def is_reproducible(marker: Path) -> bool:
    source, settings = read_json(marker)
    with suppress(InputError):
        return (
            compute_fingerprint(DatasetFiles(Path(source), DatasetConfig(**settings)))
            in marker.name
        )
    return False


def evict_entry(directory: Path) -> bool:
    """Delete `directory`, unless an existing run uses it and cannot prepare it again."""
    with (directory / METADATA_NAME).open("rb+") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        runs = [read_json(path) for path in directory.glob(".run-*")]
        uses_source = [
            is_cached for run_directory, is_cached in runs if os.path.exists(run_directory)
        ]
        is_evictable = not uses_source or (
            all(uses_source) and any(map(is_reproducible, directory.glob(".input-*")))
        )
        if is_evictable:
            (
                directory / METADATA_NAME
            ).unlink()  # first, so that a partial deletion is a cache miss
    if is_evictable:
        remove_path(directory)
    return is_evictable


def evict_entries(root: Path, keep: Path) -> None:
    """Delete the least recently used entries until the rest fit in MAX_CACHE_BYTES."""
    # A directory without markers is from format version 1, whose runs are unknown. It is kept.
    directories = {path.parent for path in root.glob("*/.input-*")}
    sizes = {d: sum(path.stat().st_size for path in d.glob("[!.]*")) for d in directories}
    for directory in sorted(directories - {keep}, key=os.path.getmtime):
        if sum(sizes.values()) <= MAX_CACHE_BYTES:
            break
        # The lock fails while a job reads the entry. A corrupt marker also keeps the entry.
        with suppress(OSError, InputError, ValueError, TypeError):
            if evict_entry(directory):
                del sizes[directory]
                logger.info(f"Evicted {directory} from the record cache.")
