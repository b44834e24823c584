"""Reads the device's counters at log points. Between them, the host never waits for the device."""

import logging
import math
import time

from deeplab.checkpoints.run_directory import MetricsRow
from deeplab.errors import RunError
from deeplab.execution.step import Step
from deeplab.system import get_cpu_count
from deeplab.training.update import Counters, TrainingBranch

logger = logging.getLogger(__name__)
MAX_INPUT_WAIT_FRACTION = 0.2
SLOW_ROW_COUNT = 3  # consecutive rows; the first ones include filling the buffers and the cache


class StepMonitor:
    def __init__(self, step: Step, branch: TrainingBranch, start_step: int) -> None:
        self.step, self.branch, self.counters = step, branch, Counters(start_step)
        self.train_seconds = self.input_wait_seconds = 0.0
        self.slow_row_count, self.has_warned = 0, False

    def check_finite(self, counters: Counters) -> None:
        if not math.isfinite(counters.loss_sum):
            raise RunError(
                f"The loss is {counters.loss_sum} by step {counters.step:.0f}. No checkpoint was "
                "modified. Start a new run with a lower --set learning_rate, or --set "
                "precision=float32."
            )

    def read_row(self) -> MetricsRow:
        """Return the means over the steps since the previous row, if there were any."""
        start = time.perf_counter()
        previous, counters = self.counters, self.branch.read_counters()
        drain_seconds = time.perf_counter() - start
        self.check_finite(counters)
        if not (step_count := counters.step - previous.step):
            return {}
        seconds, self.train_seconds, self.counters = self.train_seconds + drain_seconds, 0, counters
        images_per_s = step_count * self.branch.objective.config.batch_size / seconds
        wait_seconds = float(self.step.input_wait_seconds) - self.input_wait_seconds
        self.input_wait_seconds += wait_seconds
        # While the device has steps queued, the host's wait for input costs nothing.
        is_device_idle = drain_seconds < seconds / step_count
        self.check_input(wait_seconds / seconds if is_device_idle else 0, images_per_s)
        return {
            "loss": (counters.loss_sum - previous.loss_sum) / step_count,
            "images_per_s": images_per_s,
            "learning_rate": counters.learning_rate,
        }

    def check_input(self, wait_fraction: float, images_per_s: float) -> None:
        self.slow_row_count = (
            self.slow_row_count + 1 if wait_fraction > MAX_INPUT_WAIT_FRACTION else 0
        )
        if self.slow_row_count >= SLOW_ROW_COUNT and not self.has_warned:
            self.has_warned = True
            logger.warning(
                f"the step waits for input {wait_fraction:.0%} of the time: {get_cpu_count()} CPU "
                f"cores supply {images_per_s:.0f} crops/s. Use more cores or a faster disk, or a "
                "higher crops_per_image in a new run."
            )
