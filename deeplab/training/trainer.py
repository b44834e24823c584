"""The training loop: train, validate, log and save, until the budget ends or a signal arrives."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from deeplab.checkpoints.checkpoint_file import Checkpoint
from deeplab.checkpoints.run_directory import MetricsRow
from deeplab.errors import InputError, RunError
from deeplab.evaluation.evaluator import Evaluator
from deeplab.evaluation.metrics import compute_labeled_miou, compute_miou, format_collapse_warning
from deeplab.execution.step import IteratorHandle, Step
from deeplab.schemas import TrainingState
from deeplab.tf_compat import tf
from deeplab.training.plan import ScheduleConfig
from deeplab.training.run_writer import RunWriter
from deeplab.training.signals import STOP_SIGNALS, defer_signals
from deeplab.training.step_monitor import StepMonitor
from deeplab.training.update import TrainingBranch

logger = logging.getLogger(__name__)
# Steps are queued in bursts. Between two bursts, the workers share the clock and any signal.
BURST_SECONDS, MAX_BURST_STEPS = 0.5, 32
EXAMPLE_COUNT = 4


def get_position(schedule: ScheduleConfig, state: TrainingState) -> float:
    """Return how far the run is, in the unit of `schedule.length`."""
    return state.seconds if schedule.is_timed else state.step


@dataclass
class Trainer:
    schedule: ScheduleConfig
    step: Step
    branch: TrainingBranch
    iterators: list[IteratorHandle]
    evaluator: Evaluator
    state: TrainingState
    # Called after the first step, so that a run that cannot start leaves no files. Only the chief
    # gets a writer.
    open_writer: Callable[[float], RunWriter | None]

    writer: RunWriter | None = None
    signals: list[int] = field(default_factory=list)
    stop_signal: int = 0
    clock_origin: float | None = None  # the clock starts after the first step, which traces
    step_seconds: float = math.inf

    def __post_init__(self) -> None:
        self.monitor = StepMonitor(self.step, self.branch, self.state.step)
        self.first_step, self.saved_state = self.state.step + 1, self.state.model_copy()

    def run(self) -> None:
        with defer_signals() as self.signals:
            try:
                while self.has_work() and not self.stop_signal:
                    self.run_iteration()
            except tf.errors.OpError as error:
                # Memory can run out midway through an update. Other errors, such as deleted
                # records or a lost worker, come before any variable changes.
                if self.state.validation_due or not isinstance(
                    error, tf.errors.ResourceExhaustedError
                ):
                    self.save_after_error()
                raise
            except OSError, InputError, RunError, MemoryError:
                self.save_after_error()
                raise
            finally:
                if self.writer:
                    self.writer.close()

    def run_iteration(self) -> None:
        schedule, state, row = self.schedule, self.state, {}
        if not state.validation_due:
            self.train_burst()
        should_save = (
            self.stop_signal
            or state.validation_due
            or state.step % schedule.checkpoint_steps == 0
            or state.seconds - self.saved_state.seconds >= 60 * schedule.checkpoint_minutes
        )
        if should_save or state.step % schedule.log_every == 0 or state.step == self.first_step:
            row = self.monitor.read_row()
            self.writer = self.writer or self.open_writer(self.progress)
        if state.validation_due and not self.stop_signal:
            row |= self.validate()
        if row and self.writer:
            self.writer.write_row(state, row, self.progress)
        if self.writer:
            self.writer.progress_bar.update(self.progress - self.writer.progress_bar.n)
        if should_save:
            self.save()

    @property
    def progress(self) -> float:
        return min(get_position(self.schedule, self.state) / self.schedule.length, 1)

    def count_scheduled_validations(self) -> int:
        position = min(get_position(self.schedule, self.state), self.schedule.length)
        return int(position * self.schedule.validations / self.schedule.length + 1e-9)

    def has_work(self) -> bool:
        is_improving = self.state.validations_since_best < self.schedule.patience
        return self.state.validation_due or (self.progress < 1 and is_improving)

    def train_burst(self) -> None:
        """Queue steps up to the next log point, checkpoint or validation, without waiting."""
        schedule, state, validation_count = (
            self.schedule,
            self.state,
            self.count_scheduled_validations(),
        )
        # A timed run extrapolates its progress from the speed of the previous burst.
        step_length = min(self.step_seconds, schedule.length) if schedule.is_timed else 1
        next_validation = (validation_count + 1) * schedule.length / schedule.validations
        step_count = min(
            math.ceil((next_validation - get_position(schedule, state)) / step_length),
            -state.step % schedule.log_every or schedule.log_every,
            -state.step % schedule.checkpoint_steps or schedule.checkpoint_steps,
            int(BURST_SECONDS / self.step_seconds),
            MAX_BURST_STEPS,
        )
        if schedule.is_timed or self.clock_origin is None:
            slope = step_length / schedule.length
            offset = self.progress - slope * state.step if schedule.is_timed else 0
            self.branch.schedule.assign([offset, slope])
        start = time.perf_counter()
        for _ in range(step_count := max(step_count, 1)):
            self.step.train(self.iterators)
            state.step += 1
        self.monitor.train_seconds += (seconds := time.perf_counter() - start)
        self.clock_origin = self.clock_origin or time.perf_counter() - state.seconds
        self.synchronize_workers(seconds / step_count)
        state.validation_due = self.count_scheduled_validations() > validation_count

    def synchronize_workers(self, step_seconds: float) -> None:
        """All-reduce the chief's clock and speed, and every worker's signal flags."""
        cluster = self.step.cluster
        seconds = (
            time.perf_counter() - self.clock_origin if self.clock_origin else self.state.seconds
        )
        times = [seconds, step_seconds] if cluster.rank == 0 else [0, 0]
        flags = [signal_number in self.signals for signal_number in STOP_SIGNALS]
        self.state.seconds, self.step_seconds, *counts = cluster.sum_over_workers(
            times + flags
        ).tolist()
        self.stop_signal = next(
            (n for n, count in zip(STOP_SIGNALS, counts, strict=True) if count), 0
        )

    def validate(self) -> MetricsRow:
        state, encoding = self.state, self.evaluator.dataset.encoding
        examples: list[np.ndarray] = []
        matrix = tf.zeros([len(encoding.class_names)] * 2, tf.float64)
        for batch in self.evaluator.score_batches():
            if self.signals:
                break
            matrix += tf.reduce_sum(tf.cast(batch.confusion_matrices, tf.float64), 0)
            for position in range(min(len(batch.indices), EXAMPLE_COUNT - len(examples))):
                examples.append(np.hstack(batch.render_example(position, encoding)))
        if self.step.cluster.sum_over_workers(bool(self.signals)):
            self.synchronize_workers(self.step_seconds)
            return {}  # validation_due stays set, so a resumed run validates first
        matrix = self.step.cluster.sum_over_workers(matrix)
        if warning := format_collapse_warning(matrix, encoding.class_names):
            logger.warning(warning)
        if self.writer:
            self.writer.metrics_log.write_examples(state.step, examples)
        score = compute_labeled_miou(matrix)
        state.validation_due = False
        state.validations_since_best += 1
        if state.best_miou is None or score > state.best_miou:
            state.best_miou, state.best_step, state.validations_since_best = score, state.step, 0
        row = {"val_miou": compute_miou(matrix)}
        return row if matrix.sum(1).all() else row | {"val_labeled_miou": score}

    def save(self) -> None:
        if self.writer:
            checkpoint = Checkpoint(self.branch.read_arrays(), self.state)
            self.writer.run.checkpoints.save(checkpoint, self.branch.objective.specs)
        self.saved_state = self.state.model_copy()

    def save_after_error(self) -> None:
        """Keep the steps since the last checkpoint, if the device's state is still valid."""
        with contextlib.suppress(tf.errors.OpError, InputError, RunError):
            counters = self.branch.read_counters()
            if self.saved_state.step < counters.step == self.state.step:
                self.monitor.check_finite(counters)
                self.save()
                if self.writer:
                    logger.info(f"Saved at step {self.state.step}.")
