"""`deeplab prepare`"""

import logging
from pathlib import Path
from typing import Any

from deeplab.commands.validation import validate_arguments
from deeplab.config import DatasetConfig, validate_settings
from deeplab.datasets.dataset_report import format_dataset_summary
from deeplab.datasets.prepare import prepare_dataset
from deeplab.filesystem import resolve_path

logger = logging.getLogger(__name__)


@validate_arguments
def prepare(source: str | Path, out: str | Path, **dataset_settings: Any) -> Path:
    """Check a dataset and write it as TFRecords. Settings include masks, classes, ignore, map."""
    config = validate_settings(dataset_settings, DatasetConfig)
    dataset = prepare_dataset(resolve_path(source), resolve_path(out), config)
    logger.info(format_dataset_summary(dataset))
    logger.info(f"Wrote {out}. Check the labels in {Path(out, 'report.html')}")
    return dataset.directory
