"""Reads, creates and locks a run directory."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import yaml
from filelock import FileLock, Timeout
from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError

from deeplab.checkpoints.manager import CheckpointManager
from deeplab.config import Config, apply_overrides, read_config_values
from deeplab.errors import InputError, format_truncated_list
from deeplab.filesystem import create_directory, read_bytes, translate_write_errors, write_text
from deeplab.parsing import read_text
from deeplab.schemas import ModelMetadata, migrate_config

type MetricsRow = dict[str, float]
METRICS_ROW = TypeAdapter(dict[str, Annotated[int, Field(ge=0, lt=2**63)] | FiniteFloat])


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints = path, CheckpointManager(path)
        self.metadata_file, self.config_file = path / "run.json", path / "config.yaml"
        self.metrics_file, self.records_file = path / "metrics.jsonl", path / "records.txt"

    def exists(self) -> bool:
        """Raise if creating a run here would overwrite other files."""
        if self.metadata_file.exists():
            self.read_metadata()
            return self.config_file.exists() or self.checkpoints.exists()
        paths = self.config_file, self.metrics_file, self.records_file, self.checkpoints.directory
        if conflicts := [path.name for path in paths if path.exists()]:
            raise InputError(
                f"{self.path}: contains {format_truncated_list(conflicts)}, but no run.json. "
                "Give --out a new directory."
            )
        return False

    def write_settings(self, config: Config, metadata: ModelMetadata) -> None:
        values = config.model_dump(mode="json", exclude={"out"})
        texts = {
            self.config_file: yaml.safe_dump(values, sort_keys=False, default_flow_style=None),
            self.metadata_file: metadata.model_dump_json(indent=1),
        }
        # run.json marks a new directory as a run, so it comes first. It also gives the version of
        # config.yaml, so on resuming it comes last.
        for path in texts if self.metadata_file.exists() else reversed(texts):
            write_text(path, texts[path])

    def read_metadata(self) -> ModelMetadata:
        if not self.metadata_file.exists():
            raise InputError(f"{self.path}: is not a run directory or an export. Check the path.")
        return ModelMetadata.parse(read_text(self.metadata_file), self.metadata_file)

    def read_config(self) -> Config:
        values = read_config_values(self.config_file)
        return apply_overrides(migrate_config(values, self.read_metadata().source_version), {})

    def read_records_path(self) -> Path | None:
        if not self.records_file.exists():
            return None
        return Path(os.fsdecode(read_bytes(self.records_file).replace(b"\0", b"")).strip("\r\n"))

    def read_metrics(self) -> list[MetricsRow]:
        """Skip any line that is corrupt, or that a kill truncated."""
        rows = []
        for line in (
            read_bytes(self.metrics_file).splitlines() if self.metrics_file.exists() else ()
        ):
            with contextlib.suppress(ValidationError):
                rows.append(METRICS_ROW.validate_json(line))
        return [row for row in rows if row.get("step", 0) >= 1]

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """The operating system releases the lock when the process ends, even on a kill."""
        create_directory(self.path)
        with translate_write_errors(self.path):
            try:
                lock = FileLock(self.path / ".lock", blocking=False).acquire()
            except Timeout:
                raise InputError(
                    f"{self.path}: another job is using it. Give --out another directory."
                ) from None
        with lock:
            yield


def find_parent_run(weights: str) -> RunDirectory | None:
    """Return the run that the `weights` setting names, by its directory or by a checkpoint."""
    path = Path(weights)
    run = RunDirectory(path if path.is_dir() else path.parent.parent)
    return run if path.is_absolute() and path.exists() and run.metadata_file.is_file() else None
