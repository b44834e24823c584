"""Everything that the chief writes to the run directory and to the log while it trains."""

import logging
import math
import os
import time

from deeplab.checkpoints.metrics_log import MetricsLog
from deeplab.checkpoints.run_directory import MetricsRow, RunDirectory
from deeplab.config import Config
from deeplab.datasets.record_cache import register_run
from deeplab.datasets.record_dataset import RecordDataset
from deeplab.filesystem import write_atomically
from deeplab.progress import create_progress_bar
from deeplab.schemas import ModelMetadata, TrainingState

logger = logging.getLogger(__name__)
LOG_INTERVAL_SECONDS = 15
BAR_FORMAT = "{percentage:3.0f}%|{bar:20}| {desc}, {remaining} left"


class RunWriter:
    def __init__(
        self,
        run: RunDirectory,
        config: Config,
        metadata: ModelMetadata,
        dataset: RecordDataset,
        start_step: int,
        progress: float,
    ) -> None:
        """Create or update the run directory."""
        self.run, self.last_log_time = run, -math.inf
        run.write_settings(config, metadata)
        with write_atomically(run.records_file) as partial_path:
            partial_path.write_bytes(os.fsencode(dataset.directory))
        register_run(dataset, run.path)
        self.metrics_log = MetricsLog(run, start_step)
        self.progress_bar = create_progress_bar(
            total=1, initial=progress, bar_format=BAR_FORMAT, smoothing=0.1
        )

    def write_row(self, state: TrainingState, row: MetricsRow, progress: float) -> None:
        self.metrics_log.write_row(state.step, state.seconds, row)
        if "loss" in row:
            status = (
                f"step {state.step}: loss {row['loss']:.3f}, {row['images_per_s']:.1f} images/s"
            )
            self.progress_bar.desc = status
            if (
                self.progress_bar.disable
                and time.monotonic() > self.last_log_time + LOG_INTERVAL_SECONDS
            ):
                self.last_log_time = time.monotonic()
                remaining = state.seconds * (1 - progress) / max(progress, 1e-9)
                logger.info(status + (f", {remaining:.0f} s left" if state.seconds > 1 else ""))
        if "val_miou" in row:
            is_best = " (best so far)" if state.best_step == state.step else ""
            logger.info(f"step {state.step}: val mIoU {row['val_miou']:.4f}{is_best}")

    def close(self) -> None:
        self.progress_bar.close()
        self.metrics_log.writer.close()
