"""Appends to a run's metrics.jsonl and TensorBoard log."""

import json

import numpy as np

from deeplab.checkpoints.run_directory import MetricsRow, RunDirectory
from deeplab.filesystem import translate_write_errors, write_text
from deeplab.tf_compat import tf


class MetricsLog:
    def __init__(self, run: RunDirectory, start_step: int) -> None:
        """Drop the rows after `start_step`, because the run repeats those steps."""
        self.path = run.metrics_file
        rows = [row for row in run.read_metrics() if row["step"] <= start_step]
        write_text(self.path, "".join(json.dumps(row) + "\n" for row in rows))
        self.writer = tf.summary.create_file_writer(str(run.path / "tensorboard"))

    def write_row(self, step: int, seconds: float, row: MetricsRow) -> None:
        with translate_write_errors(self.path), self.path.open("a") as file:
            file.write(json.dumps({"step": step, "seconds": seconds, **row}) + "\n")
        with self.writer.as_default(step):
            for name, value in row.items():
                tf.summary.scalar(name, value)
        self.writer.flush()

    def write_examples(self, step: int, examples: list[np.ndarray]) -> None:
        with self.writer.as_default(step):
            for index, example in enumerate(examples):
                tf.summary.image(f"image, label, prediction/{index}", example[None])
